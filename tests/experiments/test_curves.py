"""The curves and histograms of `utl compare` use the same scores as its tables."""

import json

import numpy as np
import pytest
from scipy.integrate import trapezoid

from tests.conftest import assert_cli_error, invoke_cli
from tests.experiments.synthetic_results import make_result
from utl import metrics
from utl.experiments.tables.curves import FPR_GRID, average_curves, read_scores
from utl.experiments.tables.groups import group_runs


def test_curve_interpolates_linearly_through_a_tie():
    x, y = metrics.compute_roc_curve([3, 2], [2, 1])
    assert (x.tolist(), y.tolist()) == ([0, 0, 0.5, 1], [0, 0.5, 1, 1])
    assert metrics.compute_roc_curve([3, 2], [2, 1], [False, True])[1].tolist() == [0, 0, 0.5, 0.5]


@pytest.mark.parametrize("seed", range(5))
def test_curve_areas_equal_auroc_and_oscr(seed):
    rng = np.random.RandomState(seed)
    known = rng.randint(2, 9, 30)
    unknown = rng.randint(7, size=20)
    is_correct = rng.rand(30) > 0.3
    x, y = metrics.compute_roc_curve(known, unknown)
    assert trapezoid(y, x) == pytest.approx(metrics.auroc(known, unknown))
    x, y = metrics.compute_roc_curve(known, unknown, is_correct)
    assert trapezoid(y, x) == pytest.approx(metrics.oscr(known, is_correct, unknown))


def make_scored_result(unknown, **changes):
    scores = {"labels": [0, -1], "predictions": [0, 0], "scores": {"msp": [1, unknown]}}
    return make_result(scores=scores, **changes)


def test_splits_have_equal_weight_in_a_mean_curve():
    (group,) = group_runs(
        [make_scored_result(0), make_scored_result(0, seed=2), make_scored_result(2, split=1)]
    )
    assert trapezoid(average_curves(group)["unknown classes", "ROC"], FPR_GRID) == pytest.approx(
        0.5, 0.01
    )


def test_outlier_set_uses_its_stream_scores_even_if_a_class_has_its_name():
    stream = {"predictions": [1, 0, 0], "scores": {"msp": [7, 8, 9]}}
    scores = {"labels": [0, -1, -1], "classes": ["a", "b", "b"], "by_set": {"b": stream}}
    scores |= {"predictions": [0, 0, 0], "scores": {"msp": [1, 2, 3]}}
    by_class = {"a": {"images": 1}, "b": {"images": 1}}
    image_scores = read_scores(make_result(scores=scores, by_class=by_class, by_outlier_set={}))
    assert [(name, *(part.item() for part in parts)) for name, *parts in image_scores] == [
        ("unknown classes", 1, True, 2),
        ("b", 7, False, 9),
    ]


def test_compare_plots_measured_and_imported_runs(run_bench, tmp_path):
    run_bench("--method", "clip")
    invoke_cli("export", "digits", 4, "-o", tmp_path / "lists.json")
    test = json.loads((tmp_path / "lists.json").read_text())["test"]
    images = [{"path": image["path"], "prediction": 0, "score": image["label"]} for image in test]
    scores_file = tmp_path / "theirs.json"
    metadata = {"format_version": 1, "method": "$external$", "lists": "lists.json"}
    scores_file.write_text(json.dumps(metadata | {"images": images}))
    curves = tmp_path / "curves.svg"
    histograms = tmp_path / "histograms.svg"
    command = "compare", tmp_path / "output", "--scores", scores_file, "--score", "mls"
    assert invoke_cli(*command, "--curves", curves, "--histograms", histograms).exit_code == 0
    for path, phrase in [(curves, "digits: OSCR"), (histograms, "known classes")]:
        assert all(text in path.read_text() for text in (phrase, "clip", "$external$", "MLS"))
    assert_cli_error(invoke_cli(*command, "--curves", tmp_path / "curves.txt"), ".png")
    next((tmp_path / "output").rglob("scores.json")).unlink()
    assert_cli_error(invoke_cli(*command, "--curves", curves), "scores.json")
