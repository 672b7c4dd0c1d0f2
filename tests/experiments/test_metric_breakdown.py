"""Outlier sets, results by class and openness, from predictions to tables."""

import json

import numpy as np
import pytest
from sklearn.metrics import f1_score

from tests import synthetic_datasets
from tests.conftest import assert_cli_error, find_single_file, invoke_cli, read_all_results
from tests.experiments.synthetic_results import parse_measured_rows
from utl import metrics
from utl.experiments.metric_breakdown import GroundTruth, compute_metric_breakdown
from utl.experiments.predictions import Predictions

# (true class, label, prediction, score)
IMAGES = [
    *[("cat", 0, 0, 9), ("cat", 0, 1, 5), ("dog", 1, 1, 8), ("dog", 1, 1, 7)],
    *[("wolf", -1, 1, 6), ("wolf", -1, 1, 5), ("car", -1, 0, 1), ("car", -1, 0, 2)],
    *[("sky", -1, 0, 0), ("fur", -1, 0, 7.5), ("fur", -1, 0, 3)],
]


def compute_breakdown(images):
    classes, labels, predictions, scores = map(list, zip(*images, strict=True))
    sets = {name: [i for i, c in enumerate(classes) if c == name] for name in ("sky", "fur")}
    ground_truth = GroundTruth(classes, {"wolf": "grey wolf"}, sets)
    return compute_metric_breakdown(
        Predictions(labels, predictions, {"custom": scores}), "custom", ground_truth
    )


def test_outlier_sets_are_scored_separately_from_the_primary_metrics():
    breakdown = compute_breakdown(IMAGES)
    assert breakdown["by_score"]["custom"]["auroc"] == pytest.approx(100 * 14.5 / 16)
    sets, mean = breakdown["by_outlier_set"]["custom"], breakdown["outlier_mean"]["custom"]
    assert [(values["auroc"], values["fpr95"]) for values in (sets["sky"], sets["fur"], mean)] == [
        (100, 0),
        (75, 50),
        (87.5, 25),  # the mean over the sets, not over their images
    ]


def test_primary_metrics_are_the_outlier_mean_if_all_classes_are_known():
    breakdown = compute_breakdown(IMAGES[:4] + IMAGES[8:])
    primary_metrics = breakdown["by_score"]["custom"]
    assert (primary_metrics["auroc"], primary_metrics["accuracy"]) == (87.5, 75)
    assert breakdown["by_openness"] == []


def test_class_metrics_use_the_fpr95_threshold():
    by_class = compute_breakdown(IMAGES)["by_class"]
    assert set(by_class) == {"cat", "dog", "wolf", "car"}
    assert (by_class["cat"]["accuracy"], by_class["cat"]["accepted"]) == (50, 100)
    wolf, car = by_class["wolf"], by_class["car"]
    assert (wolf["name"], wolf["accepted"], wolf["taken_for"]) == ("grey wolf", 100, 1)
    assert (car["accepted"], "taken_for" in car) == (0, False)


def test_macro_f1_matches_scikit_learn_and_averages_over_class_subsets():
    def compute_reference_f1(images):
        predictions = [prediction if score >= 5 else -1 for _, _, prediction, score in images]
        return 100 * f1_score([image[1] for image in images], predictions, average="macro")

    one, both = compute_breakdown(IMAGES)["by_openness"]
    assert both["macro_f1"] == pytest.approx(compute_reference_f1(IMAGES[:8]))
    assert both["openness"] == pytest.approx(100 * (1 - 0.5**0.5))
    assert (
        compute_reference_f1(IMAGES[:6])
        < one["macro_f1"]
        < compute_reference_f1(IMAGES[:4] + IMAGES[6:8])
    )


@pytest.fixture
def outlier_arguments(tmp_path):
    """Write five classes with identical file names and two outlier sets. Return CLI arguments."""
    for number, name in enumerate(["ant", "bee", "cow", "doe", "eel", "sky", "fur"]):
        parts = [f"animals/{part}/{name}" for part in ("train", "test")] if number < 5 else [name]
        for part_index, part in enumerate(parts):
            for index in range(3):
                pixels = synthetic_datasets.make_noise(number, part_index, index)
                synthetic_datasets.save_image(tmp_path / part / f"img_{index}.png", pixels)
    return [
        "--method",
        "prototypes",
        "--outliers",
        tmp_path / "sky",
        "--outliers",
        tmp_path / "fur",
    ]


def test_outlier_sets_appear_in_results_logs_and_tables(run_bench, tmp_path, outlier_arguments):
    printed = run_bench(*outlier_arguments, dataset=tmp_path / "animals", shots=2).stdout
    (result,), output = read_all_results(tmp_path / "output"), tmp_path / "output"
    scores = json.loads(find_single_file(output, "scores.json").read_text())
    assert len(set(scores["images"])) == 21
    assert [name.split("/")[-2] for name in scores["images"]] == scores["classes"]

    classes, values = np.array(scores["classes"]), np.array(scores["scores"][result["score"]])
    known = values[np.array(scores["labels"]) >= 0]
    aurocs = [100 * metrics.auroc(known, values[classes == name]) for name in ("sky", "fur")]
    row = parse_measured_rows(invoke_cli("compare", output, "--format", "csv").stdout)[0]
    table_values = [float(row[f"{name} AUROC"]) for name in ("sky", "fur", "Mean outlier")]
    assert table_values == pytest.approx([*aurocs, np.mean(aurocs)], abs=1e-3)
    assert "fur FPR95" in printed
    assert f"* auroc_on_sky: {aurocs[0]:.2f}%" in find_single_file(output, "log.txt").read_text()

    by_class = parse_measured_rows(
        invoke_cli("compare", output, "--by-class", "--format", "csv").stdout
    )
    assert [row["Role"] for row in by_class] == ["known"] * 3 + ["unknown"] * 2
    assert float(by_class[3]["Accepted"]) >= float(by_class[4]["Accepted"])
    invoke_cli("compare", output, "--plot", tmp_path / "open.svg", "--x", "openness")
    assert "macro-F1" in (tmp_path / "open.svg").read_text()


def test_all_classes_known_requires_outliers(run_bench, tmp_path, outlier_arguments):
    options = {"dataset": tmp_path / "animals", "shots": 2, "splits": ()}
    assert_cli_error(
        run_bench(*outlier_arguments[:2], "DATASET.NUM_KNOWN", -1, **options), "--outliers"
    )
    run_bench(*outlier_arguments, "DATASET.NUM_KNOWN", 5, **options)
    (result,) = read_all_results(tmp_path / "output")
    assert len(result["classes"]) == 5
    row = parse_measured_rows(invoke_cli("compare", tmp_path / "output", "--format", "csv").stdout)[
        0
    ]
    assert float(row["Mean outlier AUROC"]) == pytest.approx(result["auroc"], abs=1e-3)
    assert "OSCR" not in row


def test_encode_and_export_build_the_same_task_as_bench(
    run_bench, weights_file, tmp_path, outlier_arguments
):
    (tmp_path / "names.csv").write_text("ant,red ant\nbee,bee\ncow,cow\ndoe,doe\neel,eel\n")
    data = [*outlier_arguments[2:], "--names", tmp_path / "names.csv", "DATASET.NUM_KNOWN", 4]
    directory = tmp_path / "animals"
    encoded = invoke_cli(
        "encode", directory, "--shots", 2, "--split", 0, "--backbone", weights_file, *data
    )
    assert "29 images" in encoded.stdout
    invoke_cli("export", directory, 2, "-o", tmp_path / "lists.json", *data)
    run_bench(*outlier_arguments[:2], *data, dataset=directory, shots=2)
    lists, (result,) = json.loads((tmp_path / "lists.json").read_text()), read_all_results(tmp_path)
    assert lists["fingerprint"] == result["fingerprint"]
    assert [image.get("outlier_set") for image in lists["test"][-4:]] == ["fur", *["sky"] * 3]
    assert_cli_error(
        invoke_cli("encode", directory, "OPTIM.LR", 1), "DATASET.NUM_KNOWN", "OPTIM.LR 1"
    )
