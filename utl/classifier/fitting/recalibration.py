"""`utl calibrate`: set the threshold of a fitted model from new known images."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from utl.classifier.fitting.config import FitOptions
from utl.classifier.fitting.held_out_classes import estimate_false_accept
from utl.classifier.fitting.scoring import (
    find_test_groups,
    prepare_test_samples,
    score_test_samples,
)
from utl.classifier.model import Label, Model
from utl.classifier.samples import NO_LABEL, SampleTable, split_groups_by_class
from utl.classifier.threshold import (
    DEFAULT_KEEP,
    OperatingPoint,
    OutOfFoldScores,
    select_operating_point,
)
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import UTLError, format_list
from utl.common.escaping import to_printable
from utl.metrics import UNKNOWN

logger = logging.getLogger(__name__)


class RecalibrationResult(NamedTuple):
    model: Model
    # (path, nearest class, score) of the known images up to the first accepted one, lowest first.
    threshold_images: list[tuple[str, Label, float]]
    has_rejects: bool  # whether the calibration samples include reject images
    # The estimate of `estimate_false_accept`, which replaces missing reject images.
    held_out_false_accept: float | None


def recalibrate_model(
    model: Model,
    samples: SampleTable,
    keep: float | None = None,
    false_accept: float | None = None,
    skip_broken: bool = False,
) -> RecalibrationResult:
    """Set the threshold from the known and reject `samples` that are not training images.

    Without `keep` and `false_accept`, the model's options apply.
    """
    if keep is not None or false_accept is not None:
        FitOptions(keep, false_accept)  # validates both
        model = _set_targets(model, keep, false_accept)
    samples, _ = prepare_test_samples(
        model,
        samples,
        "the calibration set",
        _is_exact(model),
        skip_broken,
        exclude_calibration=False,
    )
    scored = score_test_samples(model, samples)
    scores = _collect_scores(model, scored)
    _check_sample_counts(model, scores, NO_LABEL in scored.labels)
    if false_accept is not None and scores.get_reject_quantiles() is None:
        raise UTLError("--false-accept needs reject images. Pass them with --reject.")
    model = _apply_scores(model, scores, scored)
    has_rejects = not scored.is_known.all()
    estimate = None if has_rejects else estimate_false_accept(model, scored)
    return RecalibrationResult(model, _find_threshold_images(model, scored), has_rejects, estimate)


def repeat_calibration(model: Model, previous_model: Model) -> Model:
    """Calibrate the newly fitted `model` on the samples that calibrated `previous_model`, if any.

    Samples of a removed class, and those that became training samples, are dropped. A class with
    too few samples, such as a new one, also contributes its out-of-fold scores.
    """
    calibration = previous_model.training_index and previous_model.training_index.calibration
    if calibration is None:
        return model
    options = previous_model.metadata.options
    model = _set_targets(model, options.get("keep"), options.get("false_accept"))
    assert model.training_index is not None and model.out_of_fold_scores is not None
    samples = _map_classes(calibration.to_samples(), previous_model, model)
    if len(samples):
        samples = samples.select_rows(
            ~model.training_index.match_samples(samples, _is_exact(model))
        )
    if not samples.is_known.any():
        logger.warning("No calibration image is left, so the training images set the threshold.")
        return replace(model, training_index=replace(model.training_index, calibration=None))
    samples = replace(samples, groups=find_test_groups(samples, _is_exact(model)))
    scored = score_test_samples(model, samples)
    scores = _collect_scores(model, scored)
    if missing_classes := list(_find_missing_classes(model, scores)):
        names = [to_printable(model.metadata.labels[index]) for index in missing_classes]
        summary = "These classes lack calibration images, so their training images are used:"
        logger.warning("%s", format_list(names, summary))
        is_missing = torch.isin(model.out_of_fold_scores.labels, torch.tensor(missing_classes))
        scores = _append_scores(scores, model.out_of_fold_scores, is_missing)
    return _apply_scores(model, scores, scored)


def _set_targets(model: Model, keep: float | None, false_accept: float | None) -> Model:
    options = {**model.metadata.options, "keep": keep, "false_accept": false_accept}
    return replace(model, metadata=replace(model.metadata, options=options))


def _is_exact(model: Model) -> bool:
    return model.metadata.options.get("copies") == "exact"


def _get_target_tpr(model: Model) -> float:
    return float(model.metadata.options.get("keep") or DEFAULT_KEEP)


def _count_required_samples(target_tpr: float) -> int:
    """Return the smallest n for which n / (n + 1) is at least `target_tpr`."""
    return math.ceil(target_tpr / (1 - target_tpr) - 1e-9)


def _map_classes(samples: SampleTable, previous_model: Model, model: Model) -> SampleTable:
    """Return the `samples` whose class `model` still has, with its class indices as labels."""
    index_by_directory = {name: i for i, name in enumerate(model.metadata.class_directories)}
    old_directories = previous_model.metadata.class_directories
    class_map = torch.tensor([index_by_directory.get(name, UNKNOWN) for name in old_directories])
    old_classes = score_test_samples(previous_model, samples).assumed_labels
    classes = class_map[old_classes.clamp_min(0)]
    is_kept = ~samples.is_known | (classes != UNKNOWN)
    labels = classes.where(samples.labels >= 0, samples.labels)
    return replace(samples, labels=labels).select_rows(is_kept)


def _find_missing_classes(model: Model, scores: OutOfFoldScores) -> dict[int, tuple[int, int]]:
    """Map each class with too few distinct samples to its count and to the required count.

    The lowest of a class's k scores rejects 1 / (k + 1) of that class. With C classes and a TPR
    that needs n samples, k = (n + 1) // 2C keeps that below 2 (1 - TPR) of all images. No class is
    missing if n classes are present, because they are a large enough sample of the classes.
    """
    class_count = len(model.metadata.labels)
    total_count = _count_required_samples(_get_target_tpr(model))
    required_count = max(1, (total_count + 1) // (2 * class_count))
    counts = _count_groups(scores, class_count)
    if (counts > 0).sum() >= max(2, total_count):
        return {}
    return {
        class_index: (count, required_count)
        for class_index, count in enumerate(counts.tolist())
        if count < required_count
    }


def _count_groups(scores: OutOfFoldScores, class_count: int) -> Tensor:
    """Return the number of distinct samples [classes]."""
    pairs = torch.stack([scores.labels, scores.groups], dim=1)[scores.labels != UNKNOWN]
    return pairs.unique(dim=0)[:, 0].bincount(minlength=class_count)


def _check_sample_counts(model: Model, scores: OutOfFoldScores, is_unlabelled: bool) -> None:
    labels = model.metadata.labels
    target_tpr = _get_target_tpr(model)
    required_count = _count_required_samples(target_tpr)
    sample_count = int(_count_groups(scores, len(labels)).sum())
    missing_lines = [
        f"{to_printable(labels[class_index])}: needs {required}, got {count}"
        for class_index, (count, required) in _find_missing_classes(model, scores).items()
    ]
    messages = []
    if sample_count < required_count:
        messages.append(
            f"--keep {target_tpr:g} needs {required_count} distinct images that the model was not "
            f"fitted on, got {sample_count}. Add images, or lower --keep."
        )
    if missing_lines and len(labels) > 1:
        hint = ", or label them if the model misclassifies them" if is_unlabelled else ""
        summary = f"The threshold applies to all classes, and these lack images. Add some{hint}:"
        messages.append(format_list(missing_lines, summary))
    if messages:
        raise UTLError("\n".join(messages))


def _collect_scores(model: Model, scored: SampleTable) -> OutOfFoldScores:
    """Return the scores of `scored`. If it has no reject images, the model's follow."""
    is_correct = (scored.predicted_labels == scored.labels).float()
    is_correct = is_correct.masked_fill(scored.labels == NO_LABEL, torch.nan)
    labels = scored.assumed_labels
    groups = split_groups_by_class(scored.groups, labels + 1, len(model.metadata.labels) + 1)
    scores = OutOfFoldScores(scored.scores, labels, groups, is_correct)
    old_scores = model.out_of_fold_scores
    if old_scores is None or not scored.is_known.all():
        return scores
    return _append_scores(scores, old_scores, old_scores.labels == UNKNOWN)


def _append_scores(
    scores: OutOfFoldScores, other: OutOfFoldScores, mask: Tensor
) -> OutOfFoldScores:
    """Return `scores`, followed by the rows of `other` in `mask`, which keep distinct groups."""
    other = other._replace(groups=other.groups + scores.groups.max() + 1)
    column_pairs = zip(scores, other, strict=True)
    return OutOfFoldScores(*(torch.cat([first, second[mask]]) for first, second in column_pairs))


def _apply_scores(model: Model, scores: OutOfFoldScores, scored: SampleTable) -> Model:
    """Return `model` with the threshold of `scores`, and with an index of `scored`."""
    training_index = model.training_index or TrainingSetIndex.create_empty()
    return replace(
        model,
        metadata=model.metadata.with_operating_point(_select_point(model, scores), scores),
        out_of_fold_scores=scores,
        training_index=replace(training_index, calibration=TrainingSetIndex.from_samples(scored)),
    )


def _select_point(model: Model, scores: OutOfFoldScores) -> OperatingPoint:
    """Return the operating point, lowered if the mean TPR over classes would miss the target.

    Otherwise the classes that dominate the calibration set would set the threshold for the others.
    """
    options = model.metadata.options
    point = select_operating_point(scores, options.get("keep"), options.get("false_accept"))
    if options.get("false_accept"):
        return point
    is_known = scores.labels != UNKNOWN
    known_scores, order = scores.scores[is_known].sort()
    labels = scores.labels[is_known][order]
    groups = scores.groups[is_known][order]
    group_counts = _count_groups(scores, len(model.metadata.labels))
    weights = 1 / (groups.bincount()[groups] * group_counts[labels]).double()
    is_rejectable = weights.cumsum(dim=0) / weights.sum() <= 1 - _get_target_tpr(model) + 1e-9
    max_threshold = float(known_scores[int(is_rejectable[:-1].sum())])
    return point if point.threshold <= max_threshold else scores.get_operating_point(max_threshold)


def _find_threshold_images(model: Model, scored: SampleTable) -> list[tuple[str, Label, float]]:
    known = scored.select_rows(scored.is_known)
    rejected_count = int((known.scores < model.metadata.threshold).sum())
    lowest = known.select_rows(known.scores.argsort(stable=True)[: rejected_count + 1])
    return [
        (image.display_name, model.metadata.labels[class_index], score)
        for image, class_index, score in zip(
            lowest.images, lowest.predicted_labels.tolist(), lowest.scores.tolist(), strict=True
        )
    ]
