"""The thresholds of the page's slider, each with its operating point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from utl.classifier.model import Model
from utl.classifier.threshold import describe_rate
from utl.common.errors import UTLError
from utl.web.queues import get_known_scores

STEP_COUNT = 100
LOWER_MARGIN_STDS = 2  # the range extends this far below the lowest score of a known image
MIN_KEEP = 0.01


def compute_threshold_curve(model: Model, scores: Sequence[float]) -> list[dict[str, Any]]:
    """Describe evenly spaced thresholds, of which the closest is replaced by the model's."""
    current_threshold = model.metadata.threshold
    reference_scores = [current_threshold, *get_known_scores(model, scores)]
    margin = LOWER_MARGIN_STDS * (float(np.std(reference_scores)) or 1)
    thresholds = np.linspace(min(reference_scores) - margin, max(reference_scores), STEP_COUNT + 1)
    thresholds[np.abs(thresholds - current_threshold).argmin()] = current_threshold
    return describe_thresholds(model, scores, thresholds.tolist())


def describe_thresholds(
    model: Model, scores: Sequence[float], thresholds: Sequence[float]
) -> list[dict[str, Any]]:
    """Return each threshold with the number of `scores` below it.

    If the model stores out-of-fold scores, it also has the true-positive rate ("kept") and the
    false-positive rate ("accepted"), with their intervals.
    """
    sorted_scores = np.sort(scores)
    known = model.out_of_fold_scores.get_known_quantiles() if model.out_of_fold_scores else None
    rejects = model.out_of_fold_scores.get_reject_quantiles() if model.out_of_fold_scores else None
    steps = []
    for threshold in thresholds:
        step = {"threshold": threshold, "unknown": int(sorted_scores.searchsorted(threshold))}
        if known:
            step |= describe_rate("kept", known.get_rate(threshold), known.effective_size)
        if rejects:
            step |= describe_rate(
                "accepted", 1 - rejects.get_rate(-threshold), rejects.effective_size
            )
        steps.append(step)
    return steps


def find_threshold(model: Model, kept: float | None, accepted: float | None) -> float:
    """Return the threshold nearest to the percentage `kept`, or else to `accepted`."""
    scores = model.out_of_fold_scores
    if scores and kept is not None:
        return scores.find_threshold_for_tpr(kept / 100).threshold
    if scores and accepted is not None and (rejects := scores.get_reject_quantiles()):
        return -rejects.find_threshold(1 - accepted / 100)[0]
    raise UTLError("Expected a threshold, or a rate for which the model has out-of-fold scores.")


def apply_threshold(model: Model, threshold: float) -> Model:
    """Return `model` with `threshold`, and with the resulting `keep` as the target of a refit."""
    model = model.with_threshold(threshold)
    if model.metadata.keep is None:
        return model
    options = {
        **model.metadata.options,
        "keep": max(model.metadata.keep, MIN_KEEP),
        "false_accept": None,
    }
    return replace(model, metadata=replace(model.metadata, options=options))
