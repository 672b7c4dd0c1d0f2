"""Files that each release stored still load, and give the outputs that the release gave."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.conftest import assert_cli_error, find_single_file, invoke_cli, read_all_results
from tests.release.commands import (
    TRAINER_CONFIGS,
    build_dassl_trainer,
    get_method_source,
    get_model_commands,
)
from tests.release.conftest import FIXTURES, run_command
from tests.release.inputs import CLASSES, TIMM_BACKBONE
from utl import OpenSetClassifier
from utl.cache.feature_extractor import FeatureExtractor
from utl.encoders.backbone import Backbone
from utl.images.file_discovery import list_images

VERSIONS = ("0.2.1", "0.3.0", "0.4.0")
EXPECTED_OUTPUTS = {
    FIXTURES / version / "models" / f"{model_name}.utl": outputs
    for version in VERSIONS
    for model_name, outputs in json.loads(
        (FIXTURES / version / "models" / "answers.json").read_text()
    ).items()
}
METRICS = ("accuracy", "auroc", "oscr", "fpr95")
MODELS_0_4_0 = FIXTURES / "0.4.0" / "models"

pytestmark = pytest.mark.usefixtures("working_directory")
parametrize_versions = pytest.mark.parametrize("version", VERSIONS)
parametrize_models = pytest.mark.parametrize(
    "model_file", EXPECTED_OUTPUTS, ids=lambda path: f"{path.parents[1].name}-{path.stem}"
)


def get_backbone_name(model_file, clip_files):
    """Return the model's --backbone. A stored model needs no declared architecture."""
    if "timm-pair" in model_file.stem:
        return f"{clip_files[0]}+{TIMM_BACKBONE}"
    if "timm" in model_file.stem:
        return TIMM_BACKBONE
    if "pair" in model_file.stem:
        return f"{clip_files[0]}+{clip_files[1]}"
    return str(clip_files[0])


def run_on_images(command, model_file, clip_files, *options, images="images/test"):
    """Return the parsed JSON output of `utl predict` or `utl evaluate`."""
    backbone = get_backbone_name(model_file, clip_files)
    options = ["--backbone", backbone, "--device", "cpu", "--format", "json", *options]
    if method_source := get_method_source(model_file.stem):
        options += ["--method", method_source]
    return json.loads(run_command(command, model_file, images, *options))


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_json(directory, file_name):
    return json.loads(find_single_file(directory, file_name).read_text())


def assert_table_has_result(table, result):
    """Assert that a row of the CSV `table` has the method and the four METRICS of `result`."""
    for row in csv.reader(table.splitlines()):
        values = [float(cell) for cell in row if cell.replace(".", "", 1).isdecimal()]
        has_metrics = all(pytest.approx(result[metric], abs=0.051) in values for metric in METRICS)
        if has_metrics and result["method"] in " ".join(row).split():
            return
    pytest.fail(f"No row has the metrics of {result['method']}:\n{table}")


@parametrize_models
def test_model_predictions_and_metrics_match_the_release(model_file, clip_files):
    expected_rows = EXPECTED_OUTPUTS[model_file]["predict"]
    top_option = ["--top", 2] if "top" in expected_rows[0] else []
    rows = run_on_images("predict", model_file, clip_files, *top_option)
    for row, expected_row in zip(rows, expected_rows, strict=True):
        expected = expected_row | {"path": row["path"]}
        expected["score"] = pytest.approx(expected["score"], rel=1e-3, abs=1e-3)
        if top_option:
            expected["top"] = [pytest.approx(entry, abs=1e-3) for entry in expected["top"]]
        assert row == expected
    metrics = run_on_images("evaluate", model_file, clip_files)
    expected_metrics = EXPECTED_OUTPUTS[model_file]["evaluate"]
    for key in expected_metrics.keys() - {"classes"}:
        assert_json_close(metrics[key], expected_metrics[key])


def assert_json_close(actual, expected):
    """Compare JSON values recursively, with a tolerance of 0.01. `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, expected_value in expected.items():
            assert_json_close(actual[key], expected_value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_close(actual_item, expected_item)
    else:
        assert actual == pytest.approx(expected, abs=0.01)


@parametrize_models
def test_model_predictions_match_in_python_and_after_saving(model_file, clip_files):
    expected_rows = EXPECTED_OUTPUTS[model_file]["predict"]
    paths = [Path("images", *Path(row["path"]).parts[1:]) for row in expected_rows]
    backbone = get_backbone_name(model_file, clip_files)
    method = get_method_source(model_file.stem)
    for path in (model_file, "saved.utl"):
        classifier = OpenSetClassifier.load(path, backbone=backbone, device="cpu", method=method)
        assert list(classifier.predict(paths)) == [row["label"] for row in expected_rows]
        classifier.save("saved.utl")


def test_timm_model_loads_its_backbone_by_the_stored_name():
    model_file = MODELS_0_4_0 / "utl+-timm.utl"
    rows = json.loads(run_command("predict", model_file, "images/test", "--format", "json"))
    expected_rows = EXPECTED_OUTPUTS[model_file]["predict"]
    assert [row["label"] for row in rows] == [row["label"] for row in expected_rows]


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_evaluate_excludes_the_training_images_of_a_stored_model(version, clip_files):
    training_image = shutil.copy("images/train/apple/0.ppm", "images/test/apple")
    metrics = run_on_images("evaluate", FIXTURES / version / "models" / "utl+.utl", clip_files)
    assert list(map(Path, metrics["left_out"])) == [Path(training_image)]


@pytest.mark.parametrize(
    "model_name", ["utl+", "utl+-rejects", "utl+-calibrated", "utl+-reviewed-1", "utl+-timm"]
)
def test_predict_adapts_a_stored_model(model_name, clip_files):
    model_file = MODELS_0_4_0 / f"{model_name}.utl"
    rows = run_on_images("predict", model_file, clip_files, "--adapt", images="unlabelled")
    assert len(rows) == 48
    known_rows = [row for row in rows if Path(row["path"]).parent.name in CLASSES]
    correct_count = sum(row["label"] == Path(row["path"]).parent.name for row in known_rows)
    assert correct_count > len(known_rows) / 2


def test_fit_reads_the_labels_of_a_review_list(clip_backbone):
    shutil.copy(FIXTURES / "0.4.0" / "review.csv", ".")
    arguments = get_model_commands(clip_backbone, TIMM_BACKBONE)["utl+-review-list"]
    run_command(*arguments, "-o", "model.utl")
    tensors = load_file("model.utl")
    expected_tensors = load_file(MODELS_0_4_0 / "utl+-review-list.utl")
    for tensor_name in ("seen.keys", "seen.labels", "seen.picked"):
        assert torch.equal(tensors[tensor_name], expected_tensors[tensor_name])


@parametrize_versions
@pytest.mark.parametrize("directory_name", ["runs", "dassl"])
def test_compare_prints_the_stored_metrics(version, directory_name):
    directory = FIXTURES / version / directory_name
    table = run_command("compare", directory, "--format", "csv")
    results = read_all_results(directory)
    assert len(results) == 2
    for result in results:
        assert_table_has_result(table, result)


@pytest.mark.parametrize("directory_name", ["runs", "dassl"])
def test_explain_loads_a_stored_run(directory_name, clip_backbone):
    results_files = (FIXTURES / "0.4.0" / directory_name).rglob("results.json")
    (run_directory,) = (
        path.parent for path in results_files if json.loads(path.read_text())["method"] == "utl"
    )
    output = run_command("explain", run_directory, "--backbone", clip_backbone, "--top", 2)
    assert "unknown" in output.lower()


@parametrize_versions
def test_new_runs_and_episodes_keep_the_stored_files(version, clip_backbone):
    output_directory = shutil.copytree(FIXTURES / version / "runs", Path("output"))
    shutil.copytree(FIXTURES / version / "episodes", output_directory, dirs_exist_ok=True)
    stored_files = read_all_files(output_directory)
    options = ["--method", "prototypes", "--backbone", clip_backbone, "--output", output_directory]
    run_command("bench", "digits", 4, "--split", 0, *options)
    run_command("episodes", "digits", 1, "--episodes", 2, *options)
    assert stored_files.items() < read_all_files(output_directory).items()
    table = run_command("compare", output_directory, "--format", "csv")
    assert_table_has_result(table, read_all_results(FIXTURES / version / "runs")[0])


def test_task_fingerprints_match_every_release(clip_backbone):
    """Results are paired by these fingerprints, so old runs can be compared with new ones."""
    options = ["--method", "prototypes", "--backbone", clip_backbone]
    run_command("bench", "digits", 4, "--split", 0, "--output", "runs", *options)
    run_command("episodes", "digits", 1, "--episodes", 2, "--output", "episodes", *options)
    result = read_json(Path("runs"), "results.json")
    episodes = read_json(Path("episodes"), "episodes.json")["episodes"]
    for version in VERSIONS:
        expected = read_all_results(FIXTURES / version / "runs")[0]
        assert result["fingerprint"] == expected["fingerprint"]
        assert result["collection"] == expected["collection"]
    for version in VERSIONS[1:]:  # 0.2.1 has other keys for the same episodes
        stored = read_json(FIXTURES / version / "episodes", "episodes.json")
        assert list(episodes) == list(stored["episodes"])


def test_imported_scores_give_the_stored_metrics(tmp_path):
    scores_file = FIXTURES / "0.2.1" / "exchange" / "scores.json"
    table = run_command("compare", tmp_path, "--scores", scores_file, "--format", "csv")
    assert_table_has_result(table, json.loads(scores_file.with_name("answers.json").read_text()))


def test_bench_uses_a_stored_basis_file(clip_backbone):
    basis_file = FIXTURES / "0.2.1" / "basis.safetensors"
    options = ["--split", 0, "--backbone", clip_backbone, "--output", "runs"]
    keys = ["TRAINER.UTL.BASIS_FILE", basis_file, "TRAINER.UTL.WORD_LENGTH", 4]
    run_command("bench", "digits", 4, *options, *keys, "OPTIM.MAX_EPOCH", 3)
    tensors = load_file(find_single_file(Path("runs"), "model.safetensors"))
    assert torch.equal(tensors["basis"], load_file(basis_file)["basis"])


@parametrize_versions
def test_feature_store_serves_features_without_encoding(version, clip_backbone, cache_directory):
    shutil.copytree(FIXTURES / version / "cache", cache_directory)
    stored_files = read_all_files(cache_directory / "features")
    images = list_images(Path("images"))
    feature_extractor = FeatureExtractor(Backbone.load(clip_backbone, "cpu"))
    cached_features = feature_extractor.get_cached_features(images)
    torch.testing.assert_close(
        cached_features, feature_extractor.encode_uncached(images), atol=1e-5, rtol=0
    )
    assert read_all_files(cache_directory / "features") == stored_files


@parametrize_versions
@pytest.mark.parametrize("trainer_name", TRAINER_CONFIGS)
def test_dassl_checkpoint_reproduces_the_scores_of_its_run(version, trainer_name, clip_backbone):
    pytest.importorskip("dassl", reason="Dassl is not installed; see docs/dassl.md")
    run_directory = FIXTURES / version / "dassl" / trainer_name
    output_directory = Path("output")
    trainer = build_dassl_trainer(trainer_name, clip_backbone, output_directory)
    trainer.load_model(str(run_directory))
    trainer.test()
    actual = read_json(output_directory, "scores.json")
    expected = read_json(run_directory, "scores.json")
    assert actual["labels"] == expected["labels"]
    assert actual["predictions"] == expected["predictions"]
    score_rule = read_json(run_directory, "results.json")["score"]
    assert read_json(output_directory, "results.json")["score"] == score_rule
    expected_scores = pytest.approx(expected["scores"][score_rule], rel=1e-3, abs=1e-3)
    assert actual["scores"][score_rule] == expected_scores


def test_evaluate_excludes_the_calibration_images_of_a_stored_model(clip_files):
    calibration_image = shutil.copy("calibration/apple/40.ppm", "images/test/apple")
    metrics = run_on_images("evaluate", MODELS_0_4_0 / "utl+-calibrated.utl", clip_files)
    assert list(map(Path, metrics["left_out"])) == [Path(calibration_image)]


@parametrize_versions
def test_calibrate_takes_a_stored_model_and_records_its_images(version, clip_files):
    options = ["--backbone", clip_files[0], "--keep", 0.8, "-o", "calibrated.utl"]
    run_command("calibrate", FIXTURES / version / "models" / "utl+.utl", "calibration", *options)
    calibration_image = shutil.copy("calibration/apple/40.ppm", "images/test/apple")
    metrics = run_on_images("evaluate", Path("calibrated.utl"), clip_files)
    assert list(map(Path, metrics["left_out"])) == [Path(calibration_image)]


@pytest.mark.parametrize("version", VERSIONS[:2])
def test_update_reports_that_an_old_model_has_no_features(version, clip_files):
    options = ["--backbone", clip_files[0], "--remove", "apple", "-o", "updated.utl"]
    result = invoke_cli("update", FIXTURES / version / "models" / "utl+.utl", *options)
    assert_cli_error(result, "features", "utl fit")


@pytest.mark.parametrize(
    "model_name",
    ["utl+", "utl+-rejects", "utl+-unlabelled", "utl+-calibrated", "utl+-reviewed-1"],
)
def test_update_of_a_stored_model_keeps_its_samples(model_name, clip_files):
    model_file = MODELS_0_4_0 / f"{model_name}.utl"
    shutil.copytree("rejects/4", "added/pear tree")
    for path in Path("added/pear tree").iterdir():
        path.write_bytes(path.read_bytes() + b"\n")  # no longer identical to a reject image
    shutil.rmtree("images/train")
    run_command("update", model_file, "added", "--backbone", clip_files[0], "-o", "updated.utl")
    stored, updated = load_file(model_file), load_file("updated.utl")
    assert len(updated["seen.labels"]) == len(stored["seen.labels"]) + 3
    assert ("penalty.rejects" in updated) == ("penalty.rejects" in stored)
    assert ("calibration.features" in updated) == ("seen.calibration" in stored)
    assert torch.equal(updated["seen.unlabelled"], stored["seen.unlabelled"])
    assert len(updated["seen.unlabelled_features"]) == len(stored["seen.unlabelled_features"])
    rows = run_on_images("predict", Path("updated.utl"), clip_files, images="added")
    assert [row["nearest"] for row in rows] == ["pear tree"] * 3
