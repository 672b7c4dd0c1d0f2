"""`utl fit`, `predict` and `evaluate`, on files as people have them."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.classifier.synthetic_images import (
    CLASSES,
    make_class_array,
    run_evaluate,
    run_predict,
    write_classes,
)
from tests.conftest import PROJECT_ROOT, assert_cli_error, invoke_cli
from tests.synthetic_datasets import make_noise, save_image
from utl.classifier.model import Model
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef


def test_predict_needs_neither_training_images_nor_cache(
    fit, train_directory, model, tmp_path, cache_directory
):
    table = fit().stdout
    assert all(f"{name}  " in table for name in CLASSES)
    assert "should keep 95.0%" in table
    shutil.rmtree(train_directory)
    shutil.rmtree(cache_directory)
    rows = run_predict(model, write_classes(tmp_path / "new", [*CLASSES, "龍"], 20, 3))
    assert [row["nearest"] for row in rows[:9]] == np.repeat(CLASSES, 3).tolist()
    assert [row["label"] for row in rows[9:]] == [None] * 3
    assert {path.name for path in cache_directory.glob("*")} <= {"weights"}


def test_predict_loads_neither_the_tokenizer_nor_the_training_code(fit, train_directory, model):
    fit()
    program = (
        "import sys; from utl.cli.main import main\n"
        "main(sys.argv[1:], standalone_mode=False)\n"
        "print({'open_clip', 'sklearn', 'scipy', 'matplotlib', 'utl.methods'} & set(sys.modules))"
    )
    command = [
        sys.executable,
        "-c",
        program,
        "predict",
        model,
        train_directory / "unknown" / "0.png",
    ]
    assert subprocess.check_output(command, text=True).endswith("set()\n")


def test_csv_escapes_formulas_and_distinguishes_class_unknown_from_rejection(
    fit, train_directory, model
):
    fit()
    for threshold, labels in [(-1e9, {"'=red <b>", "unknown", "青い_鳥"}), (1e9, {"(unknown)"})]:
        text = invoke_cli(
            "predict", model, train_directory, "--format", "csv", "--threshold", threshold
        ).stdout
        assert {row["label"] for row in csv.DictReader(text.splitlines())} == labels


def test_hidden_files_duplicates_symlinks_and_nesting_do_not_change_the_model(
    fit, train_directory, model, tmp_path
):
    fit()
    clean, red = run_predict(model, write_query_image(tmp_path)), train_directory / CLASSES[0]
    for junk in (
        ".DS_Store",
        "Thumbs.db",
        "unknown/._0.png",
        "unknown/Thumbs.db",
        "__MACOSX/a.png",
    ):
        (train_directory / junk).parent.mkdir(exist_ok=True)
        (train_directory / junk).write_text("junk")
    (red / "a b").mkdir()
    (red / "1.png").rename(red / "a b" / "ONE.PNG")
    shutil.copy(red / "2.png", red / "2 copy.png")
    (tmp_path / "elsewhere").mkdir()
    (red / "3.png").rename(tmp_path / "elsewhere" / "3.png")
    for name, target in {
        "linked": tmp_path / "elsewhere",
        "loop": red,
        "up": train_directory,
    }.items():
        (red / name).symlink_to(target)
    assert "Skipping" not in fit().stderr
    assert run_predict(model, write_query_image(tmp_path)) == clean
    (red / "raw.cr2").write_text("raw")
    assert "raw.cr2" in fit().stderr


def write_query_image(directory):
    save_image(directory / "one.png", make_class_array(0, 50))
    return directory / "one.png"


@pytest.mark.parametrize("suffix", ["JPG", "webp", "avif", "tif", "bmp", "gif"])
def test_every_format_applies_the_exif_orientation(tmp_path, suffix):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = 255
    stored, exif = Image.fromarray(upright), Image.Exif()
    if suffix in ("JPG", "webp", "avif", "tif"):
        stored, exif[0x0112] = stored.rotate(90, expand=True), 6
    stored.save(path := tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert [image.name for image in list_images(tmp_path)] == [str(path)]
    assert np.abs(np.asarray(ImageRef(str(path)).open(), float) - upright).mean() < 4


def test_a_heic_image_is_upright():
    pixels = np.asarray(ImageRef(str(PROJECT_ROOT / "tests" / "images" / "rotated.heic")).open())
    assert pixels.shape == (64, 48, 3)
    assert pixels[32, [8, 40]].ravel() == pytest.approx([30, 30, 200, 200, 30, 30], abs=8)


def test_a_broken_or_huge_file_is_reported_and_the_rest_are_predicted(
    fit, train_directory, model, monkeypatch
):
    fit()
    (train_directory / "unknown" / "0.png").write_text("truncated")
    save_image(train_directory / "unknown" / "1.png", make_noise(1, size=50))
    monkeypatch.setattr("utl.images.image_ref.MAX_PIXELS", 2000)
    outcome = invoke_cli(
        "predict", model, train_directory, train_directory / "gone.jpg", "--format", "json"
    )
    assert (outcome.exit_code, len(json.loads(outcome.stdout))) == (1, 22)
    assert all(part in outcome.stderr for part in ("0.png", "2,000", "gone.jpg"))


def test_failed_fit_reports_all_errors_and_preserves_the_model_file(fit, train_directory, model):
    fit()
    before = model.read_bytes()
    duplicate = shutil.copy(
        train_directory / "unknown" / "0.png", train_directory / CLASSES[0] / "duplicate.png"
    )
    assert_cli_error(fit(), "duplicate.png", "unknown/0.png")
    duplicate.write_text("truncated")
    assert_cli_error(fit(), "duplicate.png", "--skip-broken")
    (train_directory / "unknown" / "1.png").write_text("cut too")
    assert_cli_error(fit(), "duplicate.png", "unknown/1.png")
    (train_directory / "empty").mkdir()
    assert_cli_error(fit(), "empty")
    assert_cli_error(fit("--keep", 95), "--keep", "95")
    assert_cli_error(fit("--method", "cocoop"), "cocoop")
    assert model.read_bytes() == before


def test_small_sample_lowers_the_target_tpr(fit, tmp_path):
    outcome = fit(directory=write_classes(tmp_path / "few", "ab", count=3))
    assert "--keep 0.95" in outcome.stderr
    assert "should keep 85.7%" in outcome.stdout
    save_image(tmp_path / "few" / "c" / "only.png", make_class_array(2, 0))
    assert "1 distinct" in fit(directory=tmp_path / "few").stdout
    assert_cli_error(fit(directory=write_classes(tmp_path / "ones", "ab", count=1)), "2 distinct")


def test_other_weights_and_other_files_are_rejected(
    fit, train_directory, model, weights_file, other_weights_file, tmp_path
):
    fit()
    assert_cli_error(
        invoke_cli("predict", model, train_directory, "--backbone", other_weights_file),
        "--backbone",
    )
    assert_cli_error(invoke_cli("predict", weights_file, train_directory), str(weights_file))
    assert_cli_error(invoke_cli("fit", train_directory, "-o", weights_file), str(weights_file))
    assert_cli_error(
        invoke_cli("evaluate", model, train_directory, "--report", model), "--report", str(model)
    )


def test_evaluate_matches_predict_and_writes_a_self_contained_report(fit, model, tmp_path):
    fit()
    test = write_classes(tmp_path / "test", ["=RED <b>", "unknown", "青い 鳥", "<script>"], 20, 4)
    scores = {row["path"]: row["score"] for row in run_predict(model, test)}
    known = sorted(score for path, score in scores.items() if "<script>" not in path)
    words = ["--report", tmp_path / "r.html", "--threshold", (known[2] + known[3]) / 2]
    figures = json.loads(invoke_cli("evaluate", model, test, "--format", "json", *words).stdout)
    assert [figures[k] for k in ("accuracy", "auroc", "known_kept", "unknown_rejected")] == [
        100,
        100,
        75,
        100,
    ]
    page = (tmp_path / "r.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;" in page, "http:" in page) == (False, True, False)
    assert (page.count("data:image/png"), page.count("data:image/jpeg")) == (4, 3 * 4)
    shutil.rmtree(test / "<script>")
    assert (
        json.loads(invoke_cli("evaluate", model, test, "--format", "json", *words).stdout)["auroc"]
        is None
    )
    assert "100.0%" in invoke_cli("evaluate", model, test).stdout


def test_names_label_the_predictions_and_directories_still_match(fit, model, tmp_path):
    directory = write_classes(tmp_path / "numbered", ["001", "002"])
    (tmp_path / "names.csv").write_text("1,red kite\n2,green frog\n")
    fit("--names", tmp_path / "names.csv", directory=directory)
    assert run_predict(model, directory / "002")[0]["nearest"] == "green frog"
    test = write_classes(tmp_path / "test", ["001", "green_frog"], 20, 2)
    assert run_evaluate(model, test)["accuracy"] == 100


def test_top_adds_probabilities_and_changes_nothing_else(fit, train_directory, model):
    fit()
    baseline_rows, rows = (
        run_predict(model, train_directory),
        run_predict(model, train_directory, "--top", 9),
    )
    for row, before in zip(rows, baseline_rows, strict=True):
        top = row.pop("top")
        probabilities = [entry["probability"] for entry in top]
        assert (row, top[0]["label"], len(top)) == (before, row["nearest"], 3)
        assert (sum(probabilities), probabilities) == (
            pytest.approx(1),
            sorted(probabilities, reverse=True),
        )
    text = invoke_cli("predict", model, train_directory, "--format", "csv", "--top", 1).stdout
    assert text.startswith("path,label,nearest,score,top1,probability1\n")


@pytest.mark.parametrize(("form", "lines"), [("csv", 1), ("table", 2), ("json", None)])
def test_the_rows_before_an_interruption_are_written(
    fit, train_directory, model, monkeypatch, form, lines
):
    fit("--method", "prototypes")
    predict_features, calls = Model.predict_features, []

    def interrupt_second_call(*arguments):
        calls.append(arguments)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return predict_features(*arguments)

    monkeypatch.setattr(Model, predict_features.__name__, interrupt_second_call)
    outcome = invoke_cli("predict", model, train_directory, "--format", form)
    rows = outcome.stdout.splitlines()[lines:] if lines else json.loads(outcome.stdout)
    assert (outcome.exit_code, len(rows)) == (1, len(calls[0][1]))


def test_predict_detects_images_by_content_and_counts_other_files(fit, train_directory, model):
    fit("--method", "prototypes")
    directory = train_directory / "unknown"
    (directory / "0.png").rename(directory / "frame_0001")
    (directory / "notes.txt").write_text("no image")
    outcome = invoke_cli("predict", model, directory, "--format", "json")
    assert (len(json.loads(outcome.stdout)), "notes.txt" in outcome.stderr) == (8, True)


def test_an_output_that_cannot_be_written_is_rejected_before_any_work(
    fit, train_directory, model, cache_directory
):
    assert_cli_error(fit("-o", train_directory / "unknown" / "0.png" / "model"), "0.png")
    assert not cache_directory.exists()


def test_a_damaged_model_is_rejected(fit, train_directory, model):
    fit("--method", "prototypes")
    model.write_bytes(model.read_bytes()[:-512] + bytes(512))
    assert_cli_error(invoke_cli("predict", model, train_directory), str(model))


def test_custom_method_needs_the_method_option_and_is_not_imported_on_load(
    train_directory, weights_file, tmp_path
):
    page = (PROJECT_ROOT / "docs" / "own-method.md").read_text()
    source = tmp_path / "my_offsets.py"
    source.write_text(page.split("```python\n")[1].split("```")[0])
    model, options = tmp_path / "model", ["--method", source, "--backbone", weights_file]
    invoke_cli("fit", train_directory, "-o", model, *options, "OPTIM.MAX_EPOCH", 1)
    assert len(run_predict(model, train_directory, "--method", source)) == 24
    assert_cli_error(invoke_cli("predict", model, train_directory), "'offsets'", "--method")
    assert_cli_error(
        invoke_cli("predict", model, train_directory, "--method", "coop"), "coop", "offsets"
    )
