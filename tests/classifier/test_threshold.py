import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from utl.classifier.evaluation.evaluator import Reliability
from utl.classifier.fitting.calibration import fit_logit_factor
from utl.classifier.threshold import (
    OutOfFoldScores,
    WeightedQuantiles,
    compute_interval,
    compute_sample_weights,
    describe_group_rate,
)


def test_the_threshold_is_the_conformal_quantile():
    scores, labels, groups = np.arange(1.0, 40), np.zeros(39, int), np.arange(39)
    quantiles = WeightedQuantiles(scores, labels, groups)
    assert quantiles.find_threshold(0.95) == pytest.approx((2, 0.95))
    assert quantiles.find_threshold(0.99) == pytest.approx((1, 39 / 40))
    assert [quantiles.get_rate(cut) for cut in (0, 10, 99)] == pytest.approx([39 / 40, 30 / 40, 0])
    assert WeightedQuantiles(scores, labels, groups // 13).find_threshold(0.95) == pytest.approx(
        (1, 3 / 4)
    )


def make_scores(known, rejects):
    labels = torch.tensor([0] * len(known) + [-1] * len(rejects))
    scores = torch.cat([torch.as_tensor(known), torch.as_tensor(rejects)]).double()
    return OutOfFoldScores(scores, labels, torch.arange(len(labels)), labels == 0)


def test_the_false_accept_threshold_lies_just_above_a_reject_image():
    out_of_fold = make_scores(torch.arange(11.0, 30), torch.arange(1.0, 20))
    assert out_of_fold.find_threshold_for_fpr(0.1) == pytest.approx((18, 12 / 20, 0.1))
    assert out_of_fold.find_threshold_for_fpr(0.01) == pytest.approx((19, 11 / 20, 0.05))
    assert out_of_fold.find_threshold_for_fpr(0.01).threshold > 19
    assert out_of_fold.find_threshold_for_tpr(0.9) == pytest.approx((12, 0.9, 8 / 20))


def test_easy_reject_images_do_not_lower_the_threshold():
    out_of_fold = make_scores(torch.arange(31.0, 50), torch.arange(1.0, 20))
    assert (
        out_of_fold.find_threshold_for_fpr(0.05)
        == out_of_fold.find_threshold_for_fpr(0.5)
        == pytest.approx((31, 0.95, 0.05))
    )


def test_known_images_among_the_rejects_set_no_threshold_and_count_in_the_rate():
    out_of_fold = make_scores(torch.arange(31.0, 70), [*range(-12, 12), 40, 50, 60])
    assert out_of_fold.scores[out_of_fold.find_mislabelled_rejects()].tolist() == [40, 50, 60]
    operating_point = out_of_fold.find_threshold_for_fpr(0.05)
    assert operating_point[:2] == pytest.approx((32, 0.95)) and operating_point.fpr > 3 / 28


def test_class_weight_is_its_image_count_up_to_the_cap():
    labels = np.repeat([0, 1, 2, 3, 4], [2, 30, 30, 30, 300])
    shares = np.bincount(labels, compute_sample_weights(labels, np.arange(len(labels))))
    assert shares * 122 == pytest.approx([2, 30, 30, 30, 30])
    scores = np.where(labels == 0, -50.0, 10 + np.arange(len(labels)) % 7)
    assert WeightedQuantiles(scores, labels, np.arange(len(labels))).find_threshold(0.95)[0] == 10


def test_duplicates_count_once():
    weights = compute_sample_weights(np.array([0, 1, 1, 1]), np.array([7, 3, 3, 4]))
    assert weights * 6 == pytest.approx([2, 1, 1, 2])
    kept = describe_group_rate("kept", np.array([True, True, True, False]), np.array([3, 3, 3, 4]))
    assert kept == {"kept": 50, "kept_interval": pytest.approx([1.258, 98.742], abs=1e-3)}


@pytest.mark.parametrize("hits", [0, 1, 9, 12])
def test_intervals_are_the_exact_binomial_ones(hits):
    assert compute_interval(hits / 12, 12) == pytest.approx(
        tuple(binomtest(hits, 12).proportion_ci())
    )


@pytest.mark.parametrize("scale", [0.01, 30])
def test_calibration_undoes_any_scale_of_the_logits(scale):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]
    factor = fit_logit_factor(scale * logits, labels, torch.arange(4000))
    assert factor * scale == pytest.approx(1, abs=0.06)


def test_temperature_scaling_smooths_eight_correct_predictions_to_90_percent():
    labels = torch.arange(8) % 2
    factor = fit_logit_factor(torch.eye(2)[labels], labels, torch.arange(8))
    assert 1 / (1 + np.exp(-factor)) == pytest.approx(0.9, abs=1e-3)


def test_calibration_error_weights_each_bin_by_its_sample_count():
    reliability = Reliability.from_predictions([1.0, 0.9, 0.95, 0.55], [True, True, False, True])
    assert reliability.error == pytest.approx((3 * (95 - 200 / 3) + 45) / 4)
