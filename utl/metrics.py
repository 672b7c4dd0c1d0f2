"""Open-set metrics, each in 0..1 and exact under ties. Scores are higher for known images."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from utl.common.errors import UTLError

UNKNOWN = -1
METRIC_TITLES = {"accuracy": "Accuracy", "auroc": "AUROC", "oscr": "OSCR", "fpr95": "FPR95"}
METRICS = tuple(METRIC_TITLES)


def auroc(known_scores: ArrayLike, unknown_scores: ArrayLike) -> float:
    """Return P(known score > unknown score), where a tie counts as 1/2."""
    return float(_compute_pairwise_wins(known_scores, unknown_scores).mean())


def oscr(known_scores: ArrayLike, correct: ArrayLike, unknown_scores: ArrayLike) -> float:
    """Return the area under the correct classification rate against the false positive rate.

    This equals AUROC with each misclassified known image counted as 0.
    """
    win_rates = _compute_pairwise_wins(known_scores, unknown_scores)
    is_correct = np.asarray(correct, dtype=bool)
    if is_correct.shape != win_rates.shape:
        raise UTLError(f"Expected {len(win_rates)} values in `correct`, got {is_correct.size}.")
    return float((win_rates * is_correct).mean())


def compute_roc_curve(
    known_scores: ArrayLike, unknown_scores: ArrayLike, correct: ArrayLike = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive rates at each threshold, in descending order.

    This is the ROC curve. With the mask `correct`, only those known images count as true
    positives, which gives the OSCR curve. The areas under the two are `auroc` and `oscr`.
    """
    known = _validate_scores(known_scores, "known")
    unknown = _validate_scores(unknown_scores, "unknown")
    thresholds = np.unique(np.r_[known, unknown])[::-1]
    correct_scores = np.sort(known[np.broadcast_to(np.asarray(correct, dtype=bool), known.shape)])
    true_positives = len(correct_scores) - np.searchsorted(correct_scores, thresholds)
    false_positives = len(unknown) - np.searchsorted(np.sort(unknown), thresholds)
    return np.r_[0, false_positives] / len(unknown), np.r_[0, true_positives] / len(known)


def find_tpr95_threshold(known_scores: ArrayLike) -> float:
    """Return the highest threshold t for which at least 95% of `known_scores` are >= t."""
    known = np.sort(_validate_scores(known_scores, "known"))
    return float(known[len(known) // 20])


def fpr95(known_scores: ArrayLike, unknown_scores: ArrayLike) -> float:
    """Return the false positive rate at the highest threshold with a true positive rate of 95%.

    Known images are the positives. For unknown ones as positives, use `fpr95(-unknown, -known)`.
    """
    threshold = find_tpr95_threshold(known_scores)
    return float((_validate_scores(unknown_scores, "unknown") >= threshold).mean())


def aupr(known_scores: ArrayLike, unknown_scores: ArrayLike) -> float:
    """Return the average precision with known images as the positives (AUPR-In).

    This is the mean, over the known images, of the precision at that image's score.
    """
    known = np.sort(_validate_scores(known_scores, "known"))
    unknown = np.sort(_validate_scores(unknown_scores, "unknown"))
    true_positives = len(known) - np.searchsorted(known, known, side="left")
    false_positives = len(unknown) - np.searchsorted(unknown, known, side="left")
    return float((true_positives / (true_positives + false_positives)).mean())


def compute_macro_f1(confusion: ArrayLike) -> float:
    """Return the mean F1 of the classes that occur in `confusion` [target, prediction]."""
    counts = np.asarray(confusion, dtype=np.float64)
    totals = counts.sum(axis=0) + counts.sum(axis=1)
    return float((2 * counts.diagonal()[totals > 0] / totals[totals > 0]).mean())


def compute_openness(known_count: int, unknown_count: int) -> float:
    """Return 1 - sqrt(training classes / test classes), which is 0 for a closed set."""
    return 1 - (known_count / (known_count + unknown_count)) ** 0.5


def compute_metrics(
    labels: ArrayLike, predictions: ArrayLike, scores: ArrayLike
) -> dict[str, float]:
    """Return accuracy, AUROC, OSCR and FPR95 in percent. All arguments have one entry per image."""
    is_known = np.asarray(labels) != UNKNOWN
    correct = (np.asarray(predictions) == np.asarray(labels))[is_known]
    known_scores = np.asarray(scores)[is_known]
    unknown_scores = np.asarray(scores)[~is_known]
    auroc_value = auroc(known_scores, unknown_scores)
    return {
        "accuracy": 100 * float(correct.mean()),
        "auroc": 100 * auroc_value,
        "oscr": 100 * oscr(known_scores, correct, unknown_scores),
        "fpr95": 100 * fpr95(known_scores, unknown_scores),
    }


def _compute_pairwise_wins(known_scores: ArrayLike, unknown_scores: ArrayLike) -> np.ndarray:
    """Return for each known score the fraction of unknown scores below it, with ties as 1/2."""
    known = _validate_scores(known_scores, "known")
    unknown = np.sort(_validate_scores(unknown_scores, "unknown"))
    below = np.searchsorted(unknown, known, side="left")
    below_or_tied = np.searchsorted(unknown, known, side="right")
    return (below + below_or_tied) / (2 * len(unknown))


def _validate_scores(scores: ArrayLike, kind: str) -> np.ndarray:
    values = np.asarray(scores, dtype=np.float64)
    if values.ndim != 1 or not values.size:
        raise UTLError(
            f"Expected one score per {kind} image and at least one image, got shape {values.shape}."
        )
    if np.isnan(values).any():
        raise UTLError(f"Some scores of {kind} images are NaN. Check the model's outputs.")
    return values
