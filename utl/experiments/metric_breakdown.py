"""The metrics of a run, and their breakdown by outlier set, by class and by openness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from utl import metrics
from utl.experiments.predictions import Predictions
from utl.metrics import UNKNOWN

OPENNESS_STEPS = 10
OPENNESS_PERMUTATIONS = 20  # random orders in which unknown classes are added to the test set

MetricValues = dict[str, float]


class GroundTruth(NamedTuple):
    """The ground truth of the test images beyond their labels."""

    class_ids: Sequence[str]  # per image: its class id, or the name of its outlier set
    class_names: Mapping[str, str]  # by class id
    outlier_indices: Mapping[str, Sequence[int]]  # by outlier set


def compute_metrics(
    predictions: Predictions, rule: str, mask: np.ndarray | slice = slice(None)
) -> MetricValues:
    """Return every metric in percent under the score `rule`, for the images in `mask` [images]."""
    labels, predicted_labels, scores = _select_images(predictions, rule, mask)
    known_scores = scores[labels != UNKNOWN]
    unknown_scores = scores[labels == UNKNOWN]
    return metrics.compute_metrics(labels, predicted_labels, scores) | {
        "aupr": 100 * metrics.aupr(known_scores, unknown_scores),
        # As in OpenOOD 1.5: known images rejected at the threshold that rejects 95% of unknowns.
        "fpr95_unknown_positive": 100 * metrics.fpr95(-unknown_scores, -known_scores),
    }


def compute_metric_breakdown(
    predictions: Predictions, primary_rule: str, ground_truth: GroundTruth | None
) -> dict[str, Any]:
    """Return the metric fields of results.json.

    `by_score` compares the dataset's known classes with its unknown classes. If all classes are
    known, it is the mean over the outlier sets.
    """
    rules = list(predictions.scores)
    is_known = np.asarray(predictions.labels) != UNKNOWN
    outlier_indices = ground_truth.outlier_indices if ground_truth else {}
    is_in_dataset = np.ones_like(is_known)
    by_outlier_set: dict[str, dict[str, MetricValues]] = {rule: {} for rule in rules}
    for set_name, indices in outlier_indices.items():
        is_in_dataset[list(indices)] = False
        mask = is_known.copy()
        mask[list(indices)] = True
        for rule in rules:
            by_outlier_set[rule][set_name] = compute_metrics(
                predictions.get_for_outlier_set(set_name), rule, mask
            )

    unknown_count = int((is_in_dataset & ~is_known).sum())
    breakdown: dict[str, Any] = {"unknown_images": unknown_count}
    if outlier_indices:
        breakdown["by_outlier_set"] = by_outlier_set
        breakdown["outlier_mean"] = {
            rule: _average_metrics(list(by_outlier_set[rule].values())) for rule in rules
        }
    if outlier_indices and not unknown_count:
        by_score = breakdown["outlier_mean"]
    else:
        by_score = {rule: compute_metrics(predictions, rule, is_in_dataset) for rule in rules}
    if ground_truth:
        breakdown |= _compute_class_metrics(predictions, primary_rule, ground_truth, is_in_dataset)
    return {"by_score": by_score, **breakdown}


def _select_images(
    predictions: Predictions, rule: str, mask: np.ndarray | slice
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the true labels, the predicted labels and the scores of the images in `mask`."""
    return (
        np.asarray(predictions.labels)[mask],
        np.asarray(predictions.predicted_labels)[mask],
        np.asarray(predictions.scores[rule])[mask],
    )


def _average_metrics(samples: Sequence[MetricValues]) -> MetricValues:
    return {name: fmean(values[name] for values in samples) for name in samples[0]}


def _compute_class_metrics(
    predictions: Predictions, rule: str, ground_truth: GroundTruth, mask: np.ndarray
) -> dict[str, Any]:
    """Return `by_class` and `by_openness`, at the threshold with a true-positive rate of 95%."""
    labels, predicted_labels, scores = _select_images(predictions, rule, mask)
    is_accepted = scores >= metrics.find_tpr95_threshold(scores[labels != UNKNOWN])
    class_ids, first_indices, class_indices = np.unique(
        np.asarray(ground_truth.class_ids)[mask], return_index=True, return_inverse=True
    )
    class_labels = labels[first_indices]
    reject_column = max(labels.max(), predicted_labels.max()) + 1
    counts = np.zeros((len(class_ids), reject_column + 1), dtype=int)  # [true class, prediction]
    np.add.at(counts, (class_indices, np.where(is_accepted, predicted_labels, reject_column)), 1)
    correct_counts = np.bincount(class_indices, weights=predicted_labels == labels)

    by_class = {}
    for index, class_id in enumerate(class_ids.tolist()):
        image_count = int(counts[index].sum())
        accepted_counts = counts[index, :reject_column]
        entry = {
            "name": ground_truth.class_names.get(class_id, class_id),
            "label": int(class_labels[index]),
            "images": image_count,
            "accepted": 100 * int(accepted_counts.sum()) / image_count,
        }
        if entry["label"] != UNKNOWN:
            entry["accuracy"] = 100 * float(correct_counts[index]) / image_count
        elif accepted_counts.any():  # the most frequent prediction, and its count
            entry["taken_for"] = int(accepted_counts.argmax())
            entry["taken"] = int(accepted_counts.max())
        by_class[class_id] = entry
    return {"by_class": by_class, "by_openness": _compute_openness_curve(counts, class_labels)}


def _compute_openness_curve(counts: np.ndarray, class_labels: np.ndarray) -> list[MetricValues]:
    """Return macro-F1 over the known classes and "unknown", by the number of unknown classes.

    `counts` is [true classes, known classes + 1], with rejections in the last column.
    """
    is_known = class_labels != UNKNOWN
    unknown_rows = counts[~is_known]
    if not len(unknown_rows):
        return []
    confusion = np.zeros((counts.shape[1], counts.shape[1]))
    np.add.at(confusion, class_labels[is_known], counts[is_known])
    steps = np.linspace(1, len(unknown_rows), OPENNESS_STEPS)
    class_counts = np.unique(steps.round().astype(int)).tolist()
    rng = np.random.RandomState(0)
    f1_scores = np.zeros((OPENNESS_PERMUTATIONS, len(class_counts)))
    for permutation in range(OPENNESS_PERMUTATIONS):
        cumulative_rows = unknown_rows[rng.permutation(len(unknown_rows))].cumsum(axis=0)
        for step, class_count in enumerate(class_counts):
            confusion[-1] = cumulative_rows[class_count - 1]
            f1_scores[permutation, step] = metrics.compute_macro_f1(confusion)
    return [
        {
            "unknown_classes": class_count,
            "openness": 100 * metrics.compute_openness(int(is_known.sum()), class_count),
            "macro_f1": 100 * float(f1_score),
        }
        for class_count, f1_score in zip(class_counts, f1_scores.mean(axis=0), strict=True)
    ]
