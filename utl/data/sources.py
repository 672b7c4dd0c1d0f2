"""Whether a directory's labels are the names of its subdirectories, or are in a manifest in it."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from utl.common.csv_reader import find_header, read_csv_rows
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.data.csv_manifest import HEADER_NAMES, read_csv_manifest
from utl.data.export_formats import ONE_HOT_FILE_NAME, read_json_lines_rows
from utl.data.manifest import is_manifest
from utl.data.records import ImageRecord
from utl.images.class_directories import is_generic_name, list_class_directories
from utl.images.file_discovery import list_entries

# The file names that the layouts of Hugging Face, Roboflow and YOLO reserve for labels.
MANIFEST_NAMES = (
    *("metadata.csv", "metadata.jsonl"),
    *(ONE_HOT_FILE_NAME, "_annotations.csv", "_annotations.coco.json"),
    "data.yaml",
)

logger = logging.getLogger(__name__)


def resolve_source(source: Path, columns: Sequence[str] = ()) -> Path:
    """Return the manifest that labels the directory `source` or its only subset, or `source`."""
    if not source.is_dir():
        return source
    children = list_class_directories(source)
    has_one_subset = len(children) == 1 and is_generic_name(children[0].name)
    for directory in [source, *children] if has_one_subset else [source]:
        for file in (directory / name for name in MANIFEST_NAMES):
            if file.is_file() and _has_labels(file, columns) and not _is_redundant(file, columns):
                logger.info("Reading the labels from %s", to_printable(file))
                return file
    return source


def _has_labels(file: Path, columns: Sequence[str]) -> bool:
    """Metadata may hold only captions or measurements. The other formats always have labels."""
    if file.name == "metadata.jsonl":
        return any(row.label for row in read_json_lines_rows(file))
    if file.name == "metadata.csv":
        titles = {name: [name] for name in columns} or HEADER_NAMES
        return find_header(file, read_csv_rows(file), titles) is not None
    return file.name != "data.yaml" or any(
        (file.parent / name).is_dir() for name in ("labels", "train/labels")
    )


def _is_redundant(file: Path, columns: Sequence[str]) -> bool:
    """Return whether class directories have the labels of `file`, which may be only codes."""
    directories = list_class_directories(file.parent)
    if columns or file.stem != "metadata" or len(directories) < 2:
        return False
    is_csv = file.suffix == ".csv"
    rows = read_csv_manifest(file, (), True) if is_csv else read_json_lines_rows(file)
    pairs = {
        (os.path.relpath(row.path, file.parent).partition(os.sep)[0], row.label)
        for row in rows
        if os.path.isfile(row.path)  # other rows say nothing about these directories
    }
    names = {name for name, _ in pairs}
    labels = {label for _, label in pairs}
    return len(pairs) == len(names) == len(labels) and names <= {d.name for d in directories}


def check_single_class(source: Path, records: Sequence[ImageRecord]) -> None:
    """Raise if the only class in the directory `source` may be a container of several classes."""
    labels = {record.label for record in records}
    if len(labels) != 1:
        return
    directory = source / labels.pop()
    parents = sorted({Path(record.image.name).parent for record in records} - {directory})
    if len(parents) > 1:
        root = Path(os.path.commonpath(parents))
        names = ", ".join(str(parent.relative_to(root)) for parent in parents[:3])
        raise UTLError(
            f"{source} has a single class directory, {directory.name}, with images in "
            f"subdirectories such as {names}. If those are the classes, pass {root}. For one "
            f"class, move its images directly into {directory}, or list them in a manifest."
        )
    if is_generic_name(directory.name):
        for entry in (*list_entries(source), *list_entries(directory)):
            if is_manifest(Path(entry)):
                raise UTLError(
                    f"{source} has the single directory {directory.name}, and the file "
                    f"{entry.path}. If that has the labels, pass it, with --columns for other "
                    "column names. For one class, give the directory the name of the class."
                )
