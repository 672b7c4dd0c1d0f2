"""Metrics of a model on labelled images that it was not fitted on."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from utl import metrics
from utl.classifier.evaluation.ground_truth import read_test_samples
from utl.classifier.fitting.scoring import prepare_test_samples, score_test_samples
from utl.classifier.model import Label, LabelIssue, Model
from utl.classifier.samples import SampleTable
from utl.classifier.threshold import describe_rate
from utl.common.escaping import to_printable
from utl.images.image_ref import ImageRef

METRIC_TITLES = {
    **metrics.METRIC_TITLES,
    "known_kept": "Known kept",
    "unknown_rejected": "Unknown rejected",
}
RELIABILITY_BIN_COUNT = 10

logger = logging.getLogger(__name__)


class Reliability(NamedTuple):
    """A reliability diagram, with one entry per non-empty bin of the top probability."""

    image_counts: np.ndarray
    confidence: np.ndarray  # mean top probability, in percent
    accuracy: np.ndarray  # in percent

    @classmethod
    def from_predictions(
        cls, confidences: Sequence[float], is_correct: Sequence[bool]
    ) -> Reliability:
        bins = (np.asarray(confidences) * RELIABILITY_BIN_COUNT).astype(int)
        bins = np.minimum(bins, RELIABILITY_BIN_COUNT - 1)
        _, bin_indices, image_counts = np.unique(bins, return_inverse=True, return_counts=True)
        confidence = 100 * np.bincount(bin_indices, confidences) / image_counts
        accuracy = 100 * np.bincount(bin_indices, is_correct) / image_counts
        return cls(image_counts, confidence, accuracy)

    @property
    def error(self) -> float:
        """The expected calibration error, in percentage points."""
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.image_counts))


@dataclass(frozen=True)
class Evaluation:
    samples: SampleTable  # scored, with the known samples first
    class_labels: Sequence[Label]
    threshold: float
    excluded_images: list[ImageRef]  # training and calibration images, duplicates and groups
    pool_image_count: int  # scored images that were in the model's unlabelled pool

    @property
    def is_correct(self) -> Tensor:
        return self.samples.predicted_labels == self.samples.labels

    @property
    def is_accepted(self) -> Tensor:
        return self.samples.scores >= self.threshold

    def find_errors(self) -> list[LabelIssue]:
        """Return the wrong predictions by kind, the most severe of each kind first."""
        samples = self.samples
        ascending = samples.scores.argsort(stable=True)
        descending = ascending.flip(0)
        is_misclassified = samples.is_known & self.is_accepted & ~self.is_correct
        errors = []
        for kind, mask, order in (
            ("Unknown, but accepted", ~samples.is_known & self.is_accepted, descending),
            ("Known, but misclassified", is_misclassified, descending),
            ("Known, but rejected", samples.is_known & ~self.is_accepted, ascending),
        ):
            for row in order[mask[order]].tolist():
                nearest = self.class_labels[int(samples.predicted_labels[row])]
                description = f"{nearest}, {samples.scores[row]:.3g}"
                image = samples.images[row]
                label = samples.directories[row]
                errors.append(LabelIssue(kind, image, label, description, samples.features[row]))
        return errors

    def compute_metrics(self) -> dict[str, float | None]:
        """Return the metrics in percent. One is None if it lacks known or unknown samples."""
        is_known = self.samples.is_known
        results: dict[str, float | None] = dict.fromkeys(METRIC_TITLES)
        results["accuracy"] = _compute_percentage(self.is_correct[is_known])
        results["known_kept"] = _compute_percentage(self.is_accepted[is_known])
        results["unknown_rejected"] = _compute_percentage(~self.is_accepted[~is_known])
        if is_known.any() and not is_known.all():
            samples = self.samples
            results.update(
                metrics.compute_metrics(
                    samples.labels.tolist(),
                    samples.predicted_labels.tolist(),
                    samples.scores.tolist(),
                )
            )
        return results

    def compute_directory_metrics(self) -> list[dict[str, Any]]:
        """Return the accuracy and the acceptance rate of each test directory or label."""
        rows_by_directory = defaultdict[str, list[int]](list)
        for row, directory in enumerate(self.samples.directories):
            rows_by_directory[directory].append(row)
        is_known = self.samples.is_known
        is_correct = self.is_correct
        is_accepted = self.is_accepted
        groups = self.samples.groups
        results = []
        for directory, row_list in rows_by_directory.items():
            rows = torch.tensor(row_list)
            known_rows = rows[is_known[rows]]
            label = int(self.samples.labels[rows[0]])
            results.append(
                {
                    "folder": directory,
                    "label": None if label == metrics.UNKNOWN else self.class_labels[label],
                    "images": len(rows),
                    **_describe_outcomes("accuracy", is_correct[known_rows], groups[known_rows]),
                    **_describe_outcomes("accepted", is_accepted[rows], groups[rows]),
                }
            )
        return results

    def count_predictions(self) -> dict[str, Counter[Label | None]]:
        """Return the count of each predicted label per test directory. None means unknown."""
        counts = defaultdict[str, Counter[Label | None]](Counter)
        for directory, class_index, is_accepted in zip(
            self.samples.directories,
            self.samples.predicted_labels.tolist(),
            self.is_accepted.tolist(),
            strict=True,
        ):
            counts[directory][self.class_labels[class_index] if is_accepted else None] += 1
        return dict(counts)

    def compute_reliability(self) -> Reliability | None:
        """Return the diagram of the known samples, or None without any or without probabilities."""
        is_known = self.samples.is_known
        if not is_known.any() or not len(self.samples.confidences):
            return None
        confidences = self.samples.confidences[is_known].tolist()
        return Reliability.from_predictions(confidences, self.is_correct[is_known].tolist())

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `utl evaluate --format json`."""
        reliability = self.compute_reliability()
        return {
            **self.compute_metrics(),
            "calibration_error": None if reliability is None else reliability.error,
            "threshold": self.threshold,
            "classes": self.compute_directory_metrics(),
            "left_out": [image.display_name for image in self.excluded_images],
            "seen_unlabelled": self.pool_image_count,
        }


def evaluate_model(
    model: Model,
    source: Path,
    columns: Sequence[str] = (),
    unknown_names: Sequence[str] = (),
    copies: str | None = None,
    skip_broken: bool = False,
) -> Evaluation:
    """Evaluate on the directory or manifest `source`. An image of no known class is unknown."""
    metadata = model.metadata
    exact = (copies or metadata.options.get("copies")) == "exact"
    samples = read_test_samples(source, metadata, columns, unknown_names)
    unknown_list = ", ".join(dict.fromkeys(samples.select_rows(~samples.is_known).directories))
    logger.info("Unknown classes: %s", to_printable(unknown_list or "none, so AUROC is undefined"))
    samples, excluded = prepare_test_samples(model, samples, str(source), exact, skip_broken)
    samples = score_test_samples(model, samples)
    samples = samples.select_rows((~samples.is_known).long().argsort(stable=True))
    pool_image_count = (
        model.training_index.count_pool_images(samples.images) if model.training_index else 0
    )
    if pool_image_count:
        logger.warning(
            "%d test images were in the model's unlabelled pool. The metrics are transductive, "
            "and may not generalize to new images.",
            pool_image_count,
        )
    return Evaluation(samples, metadata.labels, metadata.threshold, excluded, pool_image_count)


def _compute_percentage(outcomes: Tensor) -> float | None:
    return 100 * float(outcomes.numpy().mean()) if len(outcomes) else None


def _describe_outcomes(key: str, outcomes: Tensor, groups: Tensor) -> dict[str, Any]:
    """Return the mean of `outcomes`, with an interval for Kish's effective size of `groups`."""
    if not len(outcomes):
        return describe_rate(key, None)
    group_sizes = groups.unique(return_counts=True)[1]
    effective_size = len(outcomes) ** 2 / int(group_sizes.square().sum())
    return describe_rate(key, float(outcomes.numpy().mean()), effective_size)
