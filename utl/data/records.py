"""The labelled images of a manifest in any format, and the validation that all formats share."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from utl.common.errors import UTLError, raise_if_errors
from utl.common.escaping import to_printable
from utl.common.name_normalization import normalize_name
from utl.images.boxes import Box
from utl.images.image_ref import ImageRef, crop_frame

REJECT_LABEL = "(refuse)"  # the label of a reject image
UNLABELLED_LABEL = "(unlabelled)"  # the label of an image of the unlabelled pool


class ImageRecord(NamedTuple):
    """One sample of a manifest, or one file of a class directory."""

    image: ImageRef
    label: str  # as spelled in the manifest or the directory name
    group: str | int = ""  # a group name, or the hash that a model stored
    is_picked: bool = False  # selected for review by a model's prediction, so not a random sample

    @property
    def is_skipped(self) -> bool:
        """Whether a review skipped the image. Such a record has no effect on a fit."""
        return self.is_picked and self.label == UNLABELLED_LABEL


class SourceRow(NamedTuple):
    """One sample as its file states it."""

    location: str  # for messages, such as "line 3"
    path: str
    label: str = ""
    group: str = ""
    is_picked: bool = False
    box: Sequence[Any] | None = None  # xmin, ymin, xmax, ymax
    is_normalized: bool = False  # whether `box` is in fractions of the image size
    declared_size: tuple[int, int] | None = None  # the width and height that `box` refers to
    file_hash: str | None = None  # of the content that a review labelled


def resolve_path(base: str, path: str) -> str:
    """Join `path` to `base`. Also try it with Windows separators replaced, in NFC and in NFD."""
    expanded = os.path.expanduser(path)
    native = expanded.replace("\\", os.sep)
    variants = [expanded, native, *(unicodedata.normalize(form, native) for form in ("NFC", "NFD"))]
    candidates = [os.path.join(base, variant) for variant in variants]
    return next(filter(os.path.exists, candidates), candidates[0])


def build_records(file: Path, rows: Sequence[SourceRow]) -> list[ImageRecord]:
    """Return a record per row, with its box clipped to the image. Raise for an invalid box."""
    get_size = cache(lambda path: ImageRef(path).read_size())
    boxes_by_path: dict[str, list[Box]] = defaultdict(list)
    errors = []
    for row in rows:
        try:
            if row.box is not None:
                boxes_by_path[row.path].append(_to_pixel_box(row, get_size(row.path)))
        except UTLError as error:
            errors.append(f"{row.location}, {row.path}: {error}")
    raise_if_errors(errors, f"{file} has invalid boxes. Fix or remove them:")
    crops = {path: iter(crop_frame(ImageRef(path), boxes)) for path, boxes in boxes_by_path.items()}
    return [
        ImageRecord(
            ImageRef(row.path) if row.box is None else next(crops[row.path]),
            row.label,
            row.group,
            row.is_picked,
        )
        for row in rows
    ]


def _to_pixel_box(row: SourceRow, size: tuple[int, int] | None) -> Box:
    """`size` is None for an unreadable image, which is reported when it is decoded."""
    assert row.box is not None
    if size is None:
        return Box(0, 0, 1, 1) if row.is_normalized else Box.parse_values(row.box)
    if row.declared_size not in (None, size):
        raise UTLError(
            f"The annotation is for a width and height of {row.declared_size}, but the upright "
            f"image has {size}. Was it resized, or its EXIF orientation ignored?"
        )
    if row.is_normalized:
        values = [round(value * side, 3) for value, side in zip(row.box, size * 2, strict=True)]
        for axis, side in enumerate(size):
            if 0 < values[axis + 2] - values[axis] < 1:  # a detector's sliver covers one pixel
                start = min(int(values[axis]), side - 1)
                values[axis] = start
                values[axis + 2] = start + 1
        return Box.parse_values(values).clip_to(size)
    return Box.parse_values(row.box).clip_to(size)


def check_label_conflicts(
    file: Path, rows: Sequence[SourceRow], records: Sequence[ImageRecord]
) -> None:
    """Raise if two rows assign different labels to one image or box."""
    first_rows: dict[tuple[str, Box | None], SourceRow] = {}
    conflicts = []
    for row, record in zip(rows, records, strict=True):
        if row.is_picked or row.label == UNLABELLED_LABEL:  # a review overrides other rows
            continue
        first = first_rows.setdefault((os.path.normpath(row.path), record.image.box), row)
        if normalize_name(first.label) != normalize_name(row.label):
            conflicts.append(
                to_printable(
                    f"{record.image.display_name}: '{first.label}' in {first.location}, and "
                    f"'{row.label}' in {row.location}"
                )
            )
    raise_if_errors(conflicts, f"{file} has conflicting labels. Keep one label per image:")


def split_records(
    records: Sequence[ImageRecord], test_fraction: float
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Return training and test records. Each group, or else each frame, stays on one side.

    The order of the groups is seeded by their content. A group is held out if one of its classes
    has fewer than `test_fraction` of its samples there, and all keep a training sample.
    """
    groups: dict[object, list[ImageRecord]] = defaultdict(list)
    for record in records:
        groups[record.group or record.image.identity.key].append(record)
    class_sizes = Counter(record.label for record in records)
    test_counts = Counter[str]()
    train: list[ImageRecord] = []
    test: list[ImageRecord] = []
    for group in sorted(groups.values(), key=lambda group: min(r.image.key for r in group)):
        counts = Counter(record.label for record in group)
        is_needed = any(test_counts[label] < test_fraction * class_sizes[label] for label in counts)
        if is_needed and all(test_counts[x] + counts[x] < class_sizes[x] for x in counts):
            test_counts += counts
            test += group
        else:
            train += group
    return train, test
