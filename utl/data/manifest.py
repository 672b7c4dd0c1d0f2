"""Manifests, which list samples: CSV, COCO JSON, YOLO's data.yaml or MegaDetector JSON."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from utl.common.errors import UTLError, raise_if_errors
from utl.common.escaping import to_printable
from utl.common.file_kinds import describe_binary_file
from utl.data.box_formats import read_json_rows, read_yolo_rows
from utl.data.csv_manifest import FORMAT_HINT, parse_label, read_csv_manifest
from utl.data.export_formats import ONE_HOT_FILE_NAME, read_json_lines_rows, read_one_hot_rows
from utl.data.records import ImageRecord, SourceRow, build_records, check_label_conflicts
from utl.images.file_discovery import IMAGE_SUFFIXES
from utl.images.image_ref import ImageRef

YOLO_SUFFIXES = (".yaml", ".yml")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", *YOLO_SUFFIXES)
SOURCE_HINT = (
    "A source is a directory with one subdirectory per class, a CSV manifest, COCO JSON or YOLO's "
    "data.yaml."
)
# A JSON or Python list or mapping, as annotation tools export a multiple choice.
MULTIPLE_LABELS_PATTERN = re.compile(r"""\{\s*["'].*:.*\}|\[\s*["'{].*\]""")


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES and path.is_file()


def read_manifest(
    file: Path, columns: Sequence[str] = (), require_labels: bool = True, subset: str = "test"
) -> list[ImageRecord]:
    """Return the records of `file`. Without `require_labels`, a label may be "".

    `columns` names the path, label and group of a CSV file. `subset` is "train" or "test", and
    selects the images of a YOLO data set.
    """
    suffix = file.suffix.lower()
    if description := "an image." if suffix in IMAGE_SUFFIXES else describe_binary_file(file):
        raise UTLError(f"{file} is {description} {SOURCE_HINT}")
    hint = ""
    if file.name == ONE_HOT_FILE_NAME and not columns:
        rows = read_one_hot_rows(file)
    elif suffix == ".jsonl":
        rows = read_json_lines_rows(file)
    elif suffix == ".json":
        rows = read_json_rows(file, require_labels)
    elif suffix in YOLO_SUFFIXES:
        rows = read_yolo_rows(file, subset)
    else:
        rows = read_csv_manifest(file, columns, require_labels)
        hint = f" {FORMAT_HINT}"
    if not rows and (require_labels or suffix != ".json"):  # a detector may have found nothing
        raise UTLError(f"{file} lists no images or boxes.{hint}")
    rows = [row._replace(label=parse_label(row.label)) for row in rows]
    incomplete = [
        f"{row.location} has no {'label' if row.path else 'path'}"
        for row in rows
        if not row.path or (require_labels and not row.label)
    ]
    raise_if_errors(incomplete, f"{file} has incomplete rows.{hint}")
    multiple_choices = [
        f"{row.location}: {to_printable(row.label)}"
        for row in rows
        if require_labels and MULTIPLE_LABELS_PATTERN.fullmatch(row.label)
    ]
    raise_if_errors(multiple_choices, f"{file} has lists as labels. Write one class per row:")
    missing = [f"{row.location}: {row.path}" for row in rows if not os.path.isfile(row.path)]
    raise_if_errors(missing, f"{file} lists files that do not exist.{hint}")
    records = build_records(file, rows)
    if require_labels:
        _check_file_hashes(file, rows)
        check_label_conflicts(file, rows, records)
    return records


def _check_file_hashes(file: Path, rows: Sequence[SourceRow]) -> None:
    """Raise if the file of a reviewed row no longer has the content that was labelled."""
    hash_file = cache(lambda path: ImageRef(path).key)
    changed = [
        f"{row.location}: {row.path}"
        for row in rows
        if row.file_hash and row.file_hash != hash_file(row.path)
    ]
    raise_if_errors(
        changed,
        f"These files have changed since they were labelled in {file}. If they were renamed, open "
        "the list in utl review, which updates its paths. To label the new content, clear the "
        "row's content hash:",
    )
