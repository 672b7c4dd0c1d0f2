"""The console output of `utl fit`, `calibrate`, `predict` and `evaluate`."""

from __future__ import annotations

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from utl.classifier.model import Label, LabelIssue, Model, Prediction
from utl.classifier.threshold import CONFIDENCE_LEVEL, compute_interval
from utl.common.errors import format_list
from utl.common.escaping import to_csv, to_printable
from utl.images.boxes import BOX_COLUMNS, Box
from utl.images.image_ref import ImageRef
from utl.metrics import UNKNOWN

if TYPE_CHECKING:
    from utl.classifier.evaluation.evaluator import Evaluation
    from utl.classifier.fitting.recalibration import RecalibrationResult

PREDICTION_COLUMNS = ("path", "label", "nearest", "score")

type WritePrediction = Callable[[ImageRef, Prediction], object]


def format_table(
    rows: Sequence[Sequence[Any]], headers: Sequence[str], text_column_count: int
) -> str:
    """Return a table whose first `text_column_count` columns are left-aligned."""
    from tabulate import tabulate

    cells = [[to_printable(cell) for cell in row] for row in rows]
    alignments = ["left"] * text_column_count + ["right"] * (len(headers) - text_column_count)
    return tabulate(cells, headers, disable_numparse=True, colalign=alignments if cells else None)


def _format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"


def _format_rate_cells(row: Mapping[str, Any], key: str) -> list[str]:
    bounds = row[f"{key}_interval"]
    return [_format_percent(row[key]), "" if bounds is None else "{:.0f} to {:.0f}".format(*bounds)]


def _format_rate(rate: float, sample_count: float) -> str:
    low, high = compute_interval(rate, sample_count)
    return f"{rate:.1%} ({100 * low:.1f} to {100 * high:.1f}%)"


def format_fit_summary(model: Model) -> str:
    metadata = model.metadata
    rows = []
    for label, row in zip(metadata.labels, metadata.class_metrics, strict=True):
        rates = [*_format_rate_cells(row, "accuracy"), *_format_rate_cells(row, "kept")]
        rows.append([label, row["images"], *rates])
    headers = ["Class", "Images", "Accuracy", "Interval", "Kept", "Interval"]
    lines = [
        format_table(rows, headers, text_column_count=1),
        f"\nAll rates are out of fold, with {CONFIDENCE_LEVEL:.0%} confidence intervals.",
    ]
    if model.training_index and model.training_index.calibration:
        lines.append("They and the threshold are from the images of the last utl calibrate.")
    if any(row["kept"] is None for row in metadata.class_metrics):
        suffix = ", or only images picked for review" if _count_picked(model) else ""
        lines.append(f"A class without rates has only 1 distinct image or group{suffix}.")
    return "\n".join([*lines, *format_picked_summary(model), format_threshold_summary(model)])


def format_calibration_summary(result: RecalibrationResult, old_threshold: float) -> str:
    model = result.model
    assert model.out_of_fold_scores is not None
    scores = model.out_of_fold_scores.scores[model.out_of_fold_scores.labels != UNKNOWN]
    rejected_count = int((scores < old_threshold).sum())
    lines = [
        f"The old threshold {old_threshold:.4g} rejected {rejected_count} of {len(scores)} images."
    ]
    image_lines = [
        to_printable(f"{path}: {nearest}, score {score:.4g}")
        for path, nearest, score in result.threshold_images
    ]
    summary = (
        f"These images set the new threshold. The median score is {scores.median():.4g}. If one "
        "is unknown or unusable, remove it and calibrate again:"
    )
    lines += [format_list(image_lines, summary), *_format_tpr_summary(model)]
    estimate = result.held_out_false_accept
    if estimate is not None:
        lines.append(
            f"It accepts roughly {estimate:.0%} of unknown images, estimated by holding out each "
            "known class in turn.\nA lower --keep accepts fewer. To measure the rate, pass unknown "
            "images to --reject."
        )
    if estimate is None or model.metadata.false_accept is not None:
        lines += _format_fpr_summary(model)
    if result.has_rejects and not model.metadata.options.get("false_accept"):
        lines.append("To accept fewer, pass --false-accept RATE or a lower --keep.")
    return "\n".join(lines)


def format_picked_summary(model: Model) -> list[str]:
    """Return the note on images that were picked for review, if the model has any."""
    picked_count = _count_picked(model)
    if not picked_count:
        return []
    return [
        f"Images picked for review ({picked_count}) are used for training, but never held out.\n"
        "A class with no other images has no rates, and the threshold's rate does not cover it."
    ]


def format_threshold_summary(model: Model) -> str:
    """Describe the threshold, its expected rates, and the conditions under which they hold."""
    return "\n".join([*_format_tpr_summary(model), *_format_fpr_summary(model)])


def _format_tpr_summary(model: Model) -> list[str]:
    metadata = model.metadata
    scores = model.out_of_fold_scores
    assert scores is not None and metadata.keep is not None
    tpr = _format_rate(metadata.keep, scores.get_known_quantiles().effective_size)
    return [
        f"The threshold {metadata.threshold:.4g} should keep {tpr} of known images.",
        "This holds over all classes together, for new images from the same distribution.",
    ]


def _format_fpr_summary(model: Model) -> list[str]:
    metadata = model.metadata
    scores = model.out_of_fold_scores
    assert scores is not None
    lines = []
    reject_quantiles = scores.get_reject_quantiles()
    if metadata.false_accept is not None and reject_quantiles:
        fpr = _format_rate(metadata.false_accept, reject_quantiles.effective_size)
        lines.append(f"It should accept {fpr} of images like the reject images.")
        lines.append("This holds only for the categories and proportions of the reject images.")
        if metadata.options.get("false_accept"):
            mislabelled_count = scores.find_mislabelled_rejects().sum()
            if mislabelled_count:
                lines.append(
                    f"The rate includes {mislabelled_count} reject images that score as known, "
                    "which did not set the threshold."
                )
    elif model.penalty and _count_picked(model):
        lines.append("Reject images picked for review give no false-accept rate. Add others.")
    elif model.penalty:
        lines.append("The reject images form one group, so they give no false-accept rate.")
    else:
        lines.append("The false-accept rate is not estimated. For that, pass images to --reject.")
    return lines


def _count_picked(model: Model) -> int:
    return 0 if model.training_index is None else int(model.training_index.is_picked.sum())


def format_unknown_summary(
    is_unknown: Sequence[bool], tpr: float | None, noun: str = "images"
) -> str:
    """Compare the fraction predicted as unknown with the fraction expected of known images."""
    unknown_count = sum(is_unknown)
    line = (
        f"Of {len(is_unknown):,} {noun}, {unknown_count:,} "
        f"({unknown_count / len(is_unknown):.0%}) are predicted as unknown."
    )
    return line if tpr is None else f"{line} Known images alone would give about {1 - tpr:.0%}."


def format_label_issues(issues: Sequence[LabelIssue]) -> str:
    lines_by_kind = defaultdict[str, list[str]](list)
    for issue in issues:
        line = f"{issue.image.display_name} ({issue.label}): {issue.description}"
        lines_by_kind[issue.kind].append(to_printable(line))
    sections = [format_list(lines, f"{kind}:") for kind, lines in lines_by_kind.items()]
    return "\n".join(["Possible label issues. --report FILE.html shows the images.", *sections])


def format_evaluation(evaluation: Evaluation, metric_titles: Mapping[str, str]) -> str:
    rows = [
        [
            row["folder"],
            "no" if row["label"] is None else "yes",
            row["images"],
            *_format_rate_cells(row, "accuracy"),
            *_format_rate_cells(row, "accepted"),
        ]
        for row in evaluation.compute_directory_metrics()
    ]
    headers = ["Directory", "Known", "Images", "Accuracy", "Interval", "Accepted", "Interval"]
    directory_table = format_table(rows, headers, text_column_count=2)
    values = [_format_percent(value) for value in evaluation.compute_metrics().values()]
    metric_table = format_table([values], list(metric_titles.values()), text_column_count=0)
    return f"{directory_table}\n\n{metric_table}"


def get_unknown_label(labels: Sequence[Label]) -> str:
    """Return "unknown", in as many parentheses as make it differ from all `labels`."""
    used_labels = {str(label).casefold() for label in labels}
    unknown_label = "unknown"
    while unknown_label in used_labels:
        unknown_label = f"({unknown_label})"
    return unknown_label


def serialize_prediction(prediction: Prediction, box: Box | None = None) -> dict[str, Any]:
    row: dict[str, Any] = {
        "label": prediction.label,
        "nearest": prediction.nearest,
        "score": prediction.score,
    }
    if box:
        row["box"] = list(box)
    if prediction.top:
        row["top"] = [{"label": label, "probability": value} for label, value in prediction.top]
    return row


class PredictionWriter:
    """Writes predictions in one format. Leaving the context, even on Ctrl-C, ends the output."""

    def __init__(
        self, model: Model, top_k: int, write: Callable[[str], object], has_boxes: bool = False
    ) -> None:
        self.has_boxes = has_boxes
        self.write = write
        self.unknown_label = get_unknown_label(model.metadata.labels)
        self.headers = [*PREDICTION_COLUMNS, *(BOX_COLUMNS if has_boxes else ())]
        for rank in range(1, 1 + min(top_k, len(model.metadata.labels))):
            self.headers += [f"top{rank}", f"probability{rank}"]

    @contextmanager
    def open_csv(self) -> Iterator[WritePrediction]:
        self.write(f"{to_csv([self.headers])}\n")
        yield lambda image, prediction: self.write(f"{to_csv([self._to_row(image, prediction)])}\n")

    @contextmanager
    def open_json(self) -> Iterator[WritePrediction]:
        separator = "\n"

        def write_prediction(image: ImageRef, prediction: Prediction) -> None:
            nonlocal separator
            row = {"path": image.name, **serialize_prediction(prediction, image.box)}
            text = separator + textwrap.indent(json.dumps(row, indent=1), " ")
            separator = ",\n"
            self.write(text)

        self.write("[")
        try:
            yield write_prediction
        finally:
            self.write("\n]\n")

    @contextmanager
    def open_table(self) -> Iterator[WritePrediction]:
        """Write the table on exit, because the column widths depend on all rows."""
        rows: list[list[Any]] = []
        try:
            yield lambda image, prediction: rows.append(self._to_row(image, prediction))
        finally:
            rounded_rows = [
                [f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows
            ]
            self.write(f"{format_table(rounded_rows, self.headers, text_column_count=3)}\n")

    def _to_row(self, image: ImageRef, prediction: Prediction) -> list[Any]:
        label = self.unknown_label if prediction.label is None else prediction.label
        top_cells = [cell for pair in prediction.top for cell in pair]
        box_cells = (image.box or [""] * len(BOX_COLUMNS)) if self.has_boxes else []
        return [image.name, label, prediction.nearest, prediction.score, *box_cells, *top_cells]
