"""The page's view of the annotation file: its labels in canonical spelling, and edits to them."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from utl.classifier.fitting.original_set import OriginalSet
from utl.common.errors import UTLError, format_list
from utl.common.escaping import to_printable
from utl.common.name_normalization import normalize_name
from utl.data.csv_manifest import parse_label
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL, ImageRecord
from utl.images.image_ref import ImageRef
from utl.web.annotation_table import Annotation
from utl.web.annotations import AnnotationFile
from utl.web.file_index import is_valid_cell
from utl.web.predictions import ReviewPredictions, format_image_name


@dataclass(frozen=True)
class Change:
    """A conditional edit of one image's decision. A label of None means no decision."""

    label: str | None
    expected: str | None = None  # the change is a conflict unless the image has this label
    is_picked: bool | None = None  # set by an undo, which restores the cells of a row


class Decisions:
    """Thread-safe. `predictions` is replaced after each refit."""

    def __init__(
        self, annotations: AnnotationFile, predictions: ReviewPredictions, originals: OriginalSet
    ) -> None:
        self.predictions = predictions
        self._annotations = annotations
        self._files = annotations.files
        self._originals = originals
        self._images = predictions.review_images.images
        self._instance_id = uuid.uuid4().hex
        self._file_state: tuple[int, dict[str, Any]] | None = None  # cached by `files.revision`

    def get_version(self) -> str:
        """Return a token that changes whenever the file or an image's location does."""
        with self._annotations.lock_and_refresh():
            return self._format_version()

    def _format_version(self) -> str:
        return f"{self._instance_id} {self._annotations.revision}"

    def describe_state(self) -> dict[str, Any]:
        """Return the response to GET /api/decisions."""
        with self._annotations.lock_and_refresh():
            return self._describe_state()

    def _describe_state(self) -> dict[str, Any]:
        labels = self._get_labels()
        missing_rows = self._annotations.find_missing_rows()
        missing_keys = {row.key for row in missing_rows}
        new_classes = set(labels.values())
        new_classes -= {*self.predictions.class_ids.values(), UNLABELLED_LABEL}
        warnings = []
        if missing_rows:
            summary = (
                f"Decisions on missing or changed files ({len(missing_rows)}). They are kept in "
                "the list, and a refit omits them:"
            )
            items = [to_printable(f"{row.path_cell}: {row.label}") for row in missing_rows]
            warnings.append(format_list(items, summary))
        if conflicts := self._find_conflicting_rows():
            summary = "Identical images have different labels in the list. The last row applies:"
            warnings.append(format_list(conflicts, summary))
        return {
            "version": self._format_version(),
            "list_id": self._annotations.list_id,
            "labels": {key: label for key, label in labels.items() if key in self._images},
            "count": len(labels.keys() - missing_keys),
            "classes": sorted(new_classes),
            "lost": {
                key: label
                for key, label in self._annotations.find_lost_labels().items()
                if key in self._images and self._files.locate_image(self._images[key])
            },
            "unapplied": self._count_unapplied_labels(labels, missing_keys),
            "warnings": warnings,
            **self._describe_files(),
        }

    def _describe_files(self) -> dict[str, Any]:
        """Return the keys of the missing images, and the names of those that have moved."""
        if not self._file_state or self._file_state[0] != self._files.revision:
            located = {key: self._files.locate_image(image) for key, image in self._images.items()}
            moved = {key: image for key, image in located.items() if image is not self._images[key]}
            description = {
                "missing": [key for key, image in moved.items() if not image],
                "names": {key: format_image_name(image) for key, image in moved.items() if image},
            }
            self._file_state = self._files.revision, description
        return self._file_state[1]

    def _find_conflicting_rows(self) -> list[str]:
        return [
            to_printable(", ".join(f"{row.path_cell}: {row.label}" for row in rows))
            for rows in self._annotations.rows_by_key.values()
            if len(rows) > 1 and len({normalize_name(r.label) for r in rows if r.decision}) > 1
        ]

    def _count_unapplied_labels(
        self, labels: Mapping[str, str], missing_keys: set[str | None]
    ) -> dict[str, int]:
        """Count the decisions that the current model lacks, and the withdrawn ones that it has."""
        trained = self.predictions.training_labels
        decided = {key: label for key, label in labels.items() if label != UNLABELLED_LABEL}
        usable_keys = decided.keys() - missing_keys - self.predictions.calibration_keys
        original = self._originals.samples
        return {
            "added": sum(trained.get(key) != decided[key] for key in usable_keys),
            "removed": sum(
                key not in original or trained[key] != original[key].label
                for key in trained.keys() - decided.keys()
            ),
        }

    def apply_changes(self, changes: Mapping[str, Change]) -> dict[str, Any]:
        """Apply the `changes` that have no conflict, and return the new state.

        The result also has `inverse`, the changes that undo these, and the keys of the changes
        that were not applied: `conflicts`, and `unavailable` for missing files.
        """
        unknown_keys = sorted(changes.keys() - self._images.keys())  # absent since a restart
        changes = {key: change for key, change in changes.items() if key in self._images}
        new_labels = {key: _validate_label(change) for key, change in changes.items()}
        with self._annotations.lock_and_refresh(self._images[key] for key in changes):
            labels = self._get_labels()
            expected_labels = {key: parse_label(c.expected or "") for key, c in changes.items()}
            spellings = self._get_canonical_labels(
                [*labels.values(), *new_labels.values(), *expected_labels.values()]
            )
            result: dict[str, Any] = {"inverse": {}, "conflicts": [], "unavailable": unknown_keys}
            annotations = {}
            for key, change in changes.items():
                image = self._images[key]
                previous = self._annotations.get_annotation(key)
                annotation = self._create_annotation(key, change, spellings[new_labels[key]])
                label = annotation and annotation.decision
                if label == labels.get(key):  # such as a request that is sent again
                    continue
                # An undo or a withdrawal edits an existing row, whose file may be missing.
                needs_file = not previous or (label is not None and change.is_picked is None)
                if (spellings[expected_labels[key]] or None) != labels.get(key):
                    result["conflicts"].append(key)
                elif needs_file and not self._files.locate_image(image):
                    result["unavailable"].append(key)
                else:
                    annotations[image] = annotation
                    inverse = previous._asdict() if previous else {"label": None}
                    result["inverse"][key] = inverse | {"expected": label}
            if annotations:
                self._annotations.write_annotations(annotations)
            return result | self._describe_state()

    def _create_annotation(self, key: str, change: Change, label: str) -> Annotation | None:
        if change.label is None:
            # A row with a note remains. As `(unlabelled)`, it would make `utl fit` move a training
            # image to the pool.
            rows = self._annotations.rows_by_key.get(key, [])
            if key in self._originals.samples and any(row.has_user_cells for row in rows):
                return Annotation("", False)
            return None
        if change.is_picked is not None:
            return Annotation(label, change.is_picked)
        # An image that the user labelled outside a review remains an unbiased sample.
        previous = self._annotations.get_annotation(key)
        is_unbiased = previous and previous.decision and not previous.is_picked
        return Annotation(label, not is_unbiased or label == UNLABELLED_LABEL)

    def discard_lost_labels(self, keys: Iterable[str]) -> None:
        with self._annotations.lock_and_refresh():
            self._annotations.discard_lost_labels(keys)

    def collect_refit_inputs(self) -> tuple[list[ImageRecord], list[ImageRef]]:
        """Return a record per decision other than a skip, and the images of the review.

        Both are at their current paths. Missing files are omitted.
        """
        with self._annotations.lock_and_refresh(force_scan=True):
            located = {key: self._files.locate_image(image) for key, image in self._images.items()}
            labels = self._get_labels()
            records = [
                ImageRecord(
                    located.get(key) or ImageRef(row.path).with_crop(row.box),
                    labels[key],
                    row.group,
                    row.is_picked,
                )
                for key, row in self._annotations.get_decided_rows().items()
                if row.label != UNLABELLED_LABEL and self._files.get_paths(row.file_hash)
            ]
        return records, [image for image in located.values() if image]

    def _get_labels(self) -> dict[str, str]:
        labels = self._annotations.get_labels()
        spellings = self._get_canonical_labels(labels.values())
        return {key: spellings[label] for key, label in labels.items()}

    def _get_canonical_labels(self, labels: Iterable[str]) -> dict[str, str]:
        """Map each label to its class's directory name or, if it is new, to its first spelling."""
        predictions = self.predictions  # a job may replace the attribute concurrently
        first_spellings: dict[str, str] = {}
        canonical_labels = {label: label for label in ("", REJECT_LABEL, UNLABELLED_LABEL)}
        for label in labels:
            if label in canonical_labels:
                continue
            index = predictions.class_index.find_index(label)
            if index is None:
                canonical_labels[label] = first_spellings.setdefault(normalize_name(label), label)
            else:
                canonical_labels[label] = predictions.model.metadata.class_directories[index]
        return canonical_labels


def _validate_label(change: Change) -> str:
    """Return the parsed label of `change`, or "" for none."""
    label = parse_label(change.label or "")
    restores_blank_cell = change.label == "" and change.is_picked is not None
    if change.label is None or restores_blank_cell:
        return ""
    if not normalize_name(label) or not is_valid_cell(label):
        raise UTLError(f"'{to_printable(change.label)}' is not a valid class name. Enter another.")
    return label
