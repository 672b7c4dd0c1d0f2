"""Selection of the rejection threshold, and the acceptance rates at a threshold.

Known images are the positives: the true-positive rate (TPR) is `--keep`, and the false-positive
rate (FPR) on reject images is `--false-accept`.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from utl.metrics import UNKNOWN

DEFAULT_KEEP = 0.95
FULL_WEIGHT_CLASS_SIZE = 20  # a class's weight is capped at this or at the median class size
MISLABELLED_REJECT_PRIOR = 0.2  # prior probability that a reject image is of a known class
CONFIDENCE_LEVEL = 0.95
NORMAL_IQR = 1.349  # interquartile range of the standard normal distribution

logger = logging.getLogger(__name__)


def compute_sample_weights(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return weights [samples] that sum to 1. A group counts once, and large classes are capped."""
    _, first_indices, group_ids, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    class_sizes = np.bincount(labels[first_indices])
    max_size = max(FULL_WEIGHT_CLASS_SIZE, float(np.median(class_sizes[class_sizes > 0])))
    weights = 1 / (group_sizes[group_ids] * np.maximum(class_sizes, max_size)[labels])
    return weights / weights.sum()


def compute_interval(rate: float, sample_count: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of `rate` in `sample_count` independent samples."""
    from scipy.special import betaincinv

    successes = rate * sample_count
    failures = (1 - rate) * sample_count
    tail = (1 - CONFIDENCE_LEVEL) / 2
    low = betaincinv(successes, failures + 1, tail) if successes > 1e-9 else 0.0
    high = betaincinv(successes + 1, failures, 1 - tail) if failures > 1e-9 else 1.0
    return float(low), float(high)


def describe_rate(key: str, rate: float | None, sample_count: float = 0) -> dict[str, Any]:
    """Return `rate` as `key` and its confidence interval as `key_interval`, in percent."""
    if rate is None:
        return {key: None, f"{key}_interval": None}
    bounds = [100 * bound for bound in compute_interval(rate, sample_count)]
    return {key: 100 * rate, f"{key}_interval": bounds}


def describe_group_rate(key: str, outcomes: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Return `describe_rate` of the mean of `outcomes`, with each group as one sample."""
    if not len(outcomes) or np.isnan(outcomes).any():
        return describe_rate(key, None)
    _, group_ids, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_means = np.bincount(group_ids, outcomes) / group_sizes
    return describe_rate(key, float(group_means.mean()), len(group_sizes))


class WeightedQuantiles:
    """Conformal estimate of the probability that a new score reaches a threshold.

    A new score falls below the k-th lowest of n scores with probability k / (n + 1), so n scores
    support a rate of at most n / (n + 1). With weights, n is Kish's effective sample size.
    """

    def __init__(self, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        weights = compute_sample_weights(labels, groups)
        order = scores.argsort()
        self.effective_size = float(1 / np.square(np.bincount(groups, weights)).sum())
        self.max_rate = self.effective_size / (self.effective_size + 1)
        self._sorted_scores = scores[order]
        self._cdf = weights[order].cumsum() * self.max_rate

    def find_threshold(self, rate: float) -> tuple[float, float]:
        """Return the threshold for `rate`, and the rate reached, which is at most `max_rate`."""
        if rate > self.max_rate + 1e-9:
            return float(self._sorted_scores[0]), self.max_rate
        return float(np.interp(1 - rate, self._cdf, self._sorted_scores)), rate

    def get_rate(self, threshold: float) -> float:
        """Return the probability that a new score is at least `threshold`."""
        if threshold <= self._sorted_scores[0]:
            return self.max_rate
        return float(1 - np.interp(threshold, self._sorted_scores, self._cdf, right=1))


class OperatingPoint(NamedTuple):
    """A threshold and its estimated acceptance rates."""

    threshold: float
    tpr: float
    fpr: float | None  # None without scored reject images


class OutOfFoldScores(NamedTuple):
    """Scores of samples that the scoring model was not trained on. Each field is [samples]."""

    scores: Tensor
    labels: Tensor  # UNKNOWN for a reject image
    groups: Tensor
    is_correct: Tensor  # NaN for a calibration image without a label

    def get_known_quantiles(self) -> WeightedQuantiles:
        """Return the quantiles of the known samples, whose rate is the TPR."""
        mask = self.labels != UNKNOWN
        return WeightedQuantiles(
            self.scores[mask].numpy(), self.labels[mask].numpy(), self.groups[mask].numpy()
        )

    def get_reject_quantiles(self, exclude: np.ndarray | bool = False) -> WeightedQuantiles | None:
        """Return the quantiles of the reject images' negated scores, whose rate is 1 - FPR."""
        mask = (self.labels == UNKNOWN).numpy() & ~np.asarray(exclude)
        if not mask.any():
            return None
        scores = self.scores[mask].numpy()
        return WeightedQuantiles(-scores, np.zeros(len(scores), int), self.groups[mask].numpy())

    def get_operating_point(self, threshold: float) -> OperatingPoint:
        reject_quantiles = self.get_reject_quantiles()
        fpr = None if reject_quantiles is None else 1 - reject_quantiles.get_rate(-threshold)
        return OperatingPoint(threshold, self.get_known_quantiles().get_rate(threshold), fpr)

    def find_threshold_for_tpr(self, target_tpr: float) -> OperatingPoint:
        threshold, tpr = self.get_known_quantiles().find_threshold(target_tpr)
        return self.get_operating_point(threshold)._replace(tpr=tpr)

    def find_threshold_for_fpr(self, target_fpr: float) -> OperatingPoint:
        """Raise the threshold of `DEFAULT_KEEP` until the FPR is `target_fpr`. Never lower it."""
        default_point = self.find_threshold_for_tpr(DEFAULT_KEEP)
        reject_quantiles = self.get_reject_quantiles(exclude=self.find_mislabelled_rejects())
        if reject_quantiles is None:
            return default_point
        negated_score, _ = reject_quantiles.find_threshold(1 - target_fpr)
        # A score equal to the threshold is accepted, so the threshold must exceed this score.
        threshold = float(np.nextafter(-negated_score, np.inf))
        if threshold <= default_point.threshold:
            return default_point
        return self.get_operating_point(threshold)

    def find_mislabelled_rejects(self) -> np.ndarray:
        """Return the mask of accepted reject images that are more probably known than not.

        Both score distributions are modelled as normal. Without this filter, one known image among
        the reject images would raise the threshold to its own score.
        """
        scores = self.scores.numpy()
        is_reject = (self.labels == UNKNOWN).numpy()
        if not is_reject.any():
            return is_reject
        known_mean, known_std = _estimate_mean_and_std(scores[~is_reject])
        reject_mean, reject_std = _estimate_mean_and_std(scores[is_reject])
        reject_std = max(reject_std, known_std)
        known_log_density = np.log(MISLABELLED_REJECT_PRIOR / known_std)
        known_log_density -= ((scores - known_mean) / known_std) ** 2 / 2
        reject_log_density = np.log((1 - MISLABELLED_REJECT_PRIOR) / reject_std)
        reject_log_density -= ((scores - reject_mean) / reject_std) ** 2 / 2
        is_accepted = scores >= self.find_threshold_for_tpr(DEFAULT_KEEP).threshold
        is_probably_known = (known_log_density > reject_log_density) | (scores >= known_mean)
        return is_reject & is_accepted & is_probably_known

    def compute_class_metrics(
        self, class_sizes: Sequence[int], threshold: float
    ) -> list[dict[str, Any]]:
        """Return each class's size, accuracy and TPR. A class without scores has no rates."""
        class_metrics = []
        for label, class_size in enumerate(class_sizes):
            mask = self.labels == label
            groups = self.groups[mask].numpy()
            accuracy = describe_group_rate("accuracy", self.is_correct[mask].numpy(), groups)
            tpr = describe_group_rate("kept", self.scores[mask].numpy() >= threshold, groups)
            class_metrics.append({"images": class_size} | accuracy | tpr)
        return class_metrics


def select_operating_point(
    scores: OutOfFoldScores, target_tpr: float | None, target_fpr: float | None
) -> OperatingPoint:
    """Return the operating point for either target, and warn if there are too few samples."""
    target_tpr = target_tpr or DEFAULT_KEEP
    operating_point = scores.find_threshold_for_tpr(target_tpr)
    if operating_point.tpr < target_tpr:
        logger.warning(
            "Too few distinct images for --keep %g. The threshold is set for %.3f, the highest "
            "rate that they support. Add images.",
            target_tpr,
            operating_point.tpr,
        )
    reject_quantiles = scores.get_reject_quantiles()
    if target_fpr is None or reject_quantiles is None:
        return operating_point
    min_fpr = 1 - reject_quantiles.max_rate
    if target_fpr < min_fpr - 1e-9:
        logger.warning(
            "Too few distinct reject images for --false-accept %g. The lowest rate that they "
            "support is %.3f. Add reject images.",
            target_fpr,
            min_fpr,
        )
    return scores.find_threshold_for_fpr(target_fpr)


def _estimate_mean_and_std(scores: np.ndarray) -> tuple[float, float]:
    """Estimate both from the quartiles, which are robust to outliers."""
    lower_quartile, median, upper_quartile = np.quantile(scores, [0.25, 0.5, 0.75])
    return float(median), max(float(upper_quartile - lower_quartile) / NORMAL_IQR, 1e-12)
