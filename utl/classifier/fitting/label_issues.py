"""Training samples whose labels disagree with their out-of-fold predictions or duplicates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from utl.classifier.inputs.training_inputs import ClassNames
from utl.classifier.model import LabelIssue
from utl.classifier.samples import SampleTable
from utl.classifier.threshold import DEFAULT_KEEP, OutOfFoldScores
from utl.classifier.training_index import TrainingSetIndex
from utl.metrics import UNKNOWN

CROSS_CLASS_DUPLICATES = "Near-duplicates in two classes"
ACCEPTED_REJECTS = "Reject images that score as known"
MISCLASSIFIED = "Predicted as unknown or as another class"


def find_label_issues(
    samples: SampleTable,
    scored: SampleTable,
    scores: OutOfFoldScores,
    classes: ClassNames,
    target_tpr: float | None,
) -> list[LabelIssue]:
    """Return the label issues by kind, the most severe of each kind first.

    `scored` is the result of `score_out_of_fold` on `samples`. A sample counts as accepted at the
    threshold for `target_tpr`, even if --false-accept raised the model's threshold.
    """

    def create_issue(kind: str, index: int, description: str) -> LabelIssue:
        class_index = int(samples.labels[index])
        label = "reject" if class_index == UNKNOWN else str(classes.labels[class_index])
        features = samples.features[index].clone()
        return LabelIssue(kind, samples.images[index], label, description, features)

    issues = []
    for index, conflict_index in enumerate(samples.conflict_indices.tolist()):
        if index < conflict_index:
            short_path = Path(*Path(samples.images[conflict_index].name).parts[-2:])
            issues.append(create_issue(CROSS_CLASS_DUPLICATES, index, f"also {short_path}"))

    threshold = scores.find_threshold_for_tpr(target_tpr or DEFAULT_KEEP).threshold
    is_accepted = scored.scores >= threshold
    is_correct = scored.predicted_labels == scored.labels
    label_logits = scored.logits.gather(1, scored.labels.clamp_min(0)[:, None])[:, 0]
    for kind, mask, sort_keys in (
        (ACCEPTED_REJECTS, ~scored.is_known & is_accepted, -scored.scores),
        (MISCLASSIFIED, scored.is_known & ~(is_accepted & is_correct), label_logits),
    ):
        rows = (mask & ~scored.has_conflict).nonzero()[:, 0]
        for row in rows[sort_keys[rows].argsort()].tolist():
            nearest = classes.labels[int(scored.predicted_labels[row])]
            prediction = nearest if is_accepted[row] else "unknown"
            description = f"{prediction}, score {scored.scores[row]:.3g}"
            issues.append(create_issue(kind, int(scored.indices[row]), description))
    return issues


def record_label_issues(
    training_index: TrainingSetIndex, scored: SampleTable, issues: Sequence[LabelIssue]
) -> TrainingSetIndex:
    """Store the out-of-fold predictions of `issues`, which the final model cannot reproduce."""
    row_by_image = {image: row for row, image in enumerate(scored.images)}
    issue_rows = [row_by_image[issue.image] for issue in issues if issue.image in row_by_image]
    rows = torch.tensor(issue_rows, dtype=torch.long)
    return replace(
        training_index,
        suspect_indices=scored.indices[rows],
        suspect_classes=scored.predicted_labels[rows],
        suspect_scores=scored.scores[rows],
    )
