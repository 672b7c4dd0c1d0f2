import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from utl import UTLError, metrics
from utl.experiments.metric_breakdown import compute_metrics
from utl.experiments.predictions import Predictions
from utl.scores import compute_msp, decide


def test_hand_computed_values_with_a_tie():
    known, unknown = [3, 2, 1], [2, 0]  # the knowns outscore 2, 1.5 and 1 of the two unknowns
    assert metrics.auroc(known, unknown) == pytest.approx(4.5 / 6)
    assert metrics.oscr(known, [True, False, True], unknown) == pytest.approx(3 / 6)
    assert metrics.fpr95(known, unknown) == 0.5


def test_all_tied_scores_give_one_half():
    assert metrics.auroc([1] * 4, [1] * 3) == 0.5
    assert metrics.fpr95([1] * 4, [1] * 3) == 1


def test_oscr_equals_accuracy_when_separation_is_perfect():
    assert metrics.oscr(range(10, 20), [True] * 10, range(10)) == 1
    assert metrics.oscr(range(10, 20), [True] * 7 + [False] * 3, range(10)) == pytest.approx(0.7)


@pytest.mark.parametrize("seed", range(25))
def test_metrics_equal_the_curves_on_heavily_tied_scores(seed):
    rng = np.random.default_rng(seed)
    known, unknown = (rng.integers(low, 9, rng.integers(1, 90)) for low in (2, 0))
    correct = rng.random(len(known)) < 0.8
    is_known, scores = [1] * len(known) + [0] * len(unknown), [*known, *unknown]
    assert metrics.auroc(known, unknown) == pytest.approx(roc_auc_score(is_known, scores))

    fpr, tpr, thresholds = roc_curve(is_known, scores, drop_intermediate=False)
    assert metrics.fpr95(known, unknown) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])

    # OpenOOD 1.5 takes the unknown images as the positives.
    unknown_fpr, unknown_tpr, _ = roc_curve(
        np.logical_not(is_known), np.negative(scores), drop_intermediate=False
    )
    predictions = Predictions([t - 1 for t in is_known], [0] * len(is_known), {"custom": scores})
    fpr95 = compute_metrics(predictions, "custom")["fpr95_unknown_positive"]
    assert fpr95 == pytest.approx(100 * unknown_fpr[np.argmax(unknown_tpr >= 0.95)])

    correct_rates = np.array([(correct & (known >= threshold)).mean() for threshold in thresholds])
    area = (np.diff(fpr) * (correct_rates[1:] + correct_rates[:-1]) / 2).sum()
    assert metrics.oscr(known, correct, unknown) == pytest.approx(area)


def test_accuracy_counts_known_images_only():
    actual = metrics.compute_metrics([0, 1, -1, -1], [0, 0, 0, 1], [4, 3, 2, 1])
    assert actual == {"accuracy": 50, "auroc": 100, "oscr": 50, "fpr95": 0}


@pytest.mark.parametrize(("known", "unknown"), [([], [1]), ([1], []), ([np.nan], [1])])
def test_empty_or_nan_scores_are_rejected(known, unknown):
    with pytest.raises(UTLError):
        metrics.auroc(known, unknown)


def test_scores_take_the_best_known_entry_of_the_open_logits():
    open_logits = torch.tensor([[1.0, 2.0, 5.0]]).log()
    decision = decide(torch.tensor([[9.0, 0.0]]), open_logits)
    assert decision.logits.argmax() == 0
    assert decision.scores["msp"].exp().item() == pytest.approx(2 / 8)
    assert decision.scores["mls"].exp().item() == pytest.approx(2)


def test_msp_does_not_saturate_into_ties():
    scores = compute_msp(torch.tensor([[60.0, 0], [70, 0], [190, 0]]), class_count=2)
    assert scores[0] < scores[1] < scores[2] < 0


@pytest.mark.parametrize("seed", range(5))
def test_aupr_equals_scikit_learns_average_precision_under_ties(seed):
    known, unknown = np.random.default_rng(seed).integers(0, 8, (2, 30))
    expected = average_precision_score([1] * 30 + [0] * 20, [*known, *unknown[:20]])
    assert metrics.aupr(known, unknown[:20]) == pytest.approx(expected)


def test_macro_f1_and_openness_by_hand():
    # F1 is 4/5 for the first class and 2/3 for the second. The third never occurs.
    assert metrics.compute_macro_f1([[2, 1, 0], [0, 1, 0], [0, 0, 0]]) == pytest.approx(
        (4 / 5 + 2 / 3) / 2
    )
    assert (metrics.compute_openness(4, 0), metrics.compute_openness(4, 12)) == (0, 0.5)
