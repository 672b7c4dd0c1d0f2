"""The CSV manifest: the columns `path` and `label`, and optionally a group and a box."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from utl.common.csv_reader import Row, find_header, read_csv_rows, select_cells
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.files import hash_json
from utl.common.name_normalization import normalize_name, normalize_whitespace
from utl.data.records import (
    REJECT_LABEL,
    UNLABELLED_LABEL,
    SourceRow,
    resolve_path,
)
from utl.images.boxes import BOX_COLUMNS

# The accepted header names of each column.
HEADER_NAMES = {
    "path": ("path", "file path", "image path", "file", "file name", "image", "photo"),
    "label": ("label", "labels", "class", "class name", "category"),
    "group": ("group", "groups", "group id"),
    "picked": ("picked for review",),
    "hash": ("content hash",),
    **{column: (column,) for column in BOX_COLUMNS},
}
# Column sets that hold a box in another convention. Ignoring them would classify whole frames.
OTHER_BOX_COLUMNS = (
    {"bbox"},
    {"x", "y", "w", "h"},
    {"x", "y", "width", "height"},
    {"x1", "y1", "x2", "y2"},
    {"left", "top", "right", "bottom"},
)
HASH_CELL_PATTERN = re.compile(r"([0-9a-f]{32}):[0-9a-f]{6}")
FALSE_VALUES = ("", "no", "false", "0")
NULL_VALUES = ("", "None", "NaN", "nan", "NA", "<NA>", "NaT", "N/A", "n/a", "#N/A", "NULL", "null")
FORMAT_HINT = (
    "Use the header path,label (and optionally group) with rows such as hats/1.jpg,hat, or name "
    "the columns with --columns PATH,LABEL[,GROUP]."
)

logger = logging.getLogger(__name__)


def normalize_group_name(value: object) -> str:
    """Return the normalized group name, or "" if `value` is one of `NULL_VALUES`."""
    return "" if str(value).strip() in NULL_VALUES else normalize_name(str(value))


def read_csv_manifest(file: Path, columns: Sequence[str], require_labels: bool) -> list[SourceRow]:
    """Return the data rows of `file`. `columns` names the path, label and group columns."""
    rows = read_csv_rows(file)
    if not require_labels:
        rows = [_join_split_path(file, row) for row in rows]
    column_indices, column_count, rows = _split_header(file, rows, columns, require_labels)
    return parse_rows(file, rows, column_indices, column_count)[0]


def _join_split_path(file: Path, row: Row) -> Row:
    """In a list of only paths, the reader takes a space in a path for the delimiter."""
    path = " ".join(row.cells)
    is_file = os.path.isfile(resolve_path(str(file.parent), path))
    return Row(row.line, [path]) if is_file else row


def parse_rows(
    file: Path, rows: Sequence[Row], column_indices: Mapping[str, int], column_count: int
) -> tuple[list[SourceRow], str]:
    """Return the unvalidated content of each row, and the base directory of relative paths.

    The base is the directory of `file`, or the working directory if more paths exist there.
    """
    missing_columns = [column for column in BOX_COLUMNS if column not in column_indices]
    if 0 < len(missing_columns) < len(BOX_COLUMNS):
        raise UTLError(f"{file} has box columns, but lacks {', '.join(missing_columns)}.")
    # A missing column gets the index `column_count`, whose cell is always empty.
    indices = [column_indices.get(column, column_count) for column in HEADER_NAMES]
    cells = [select_cells(file, row, indices, column_count) for row in rows]
    paths_by_base = {
        base: [path and resolve_path(base, path) for path, *_ in cells]
        for base in (str(file.parent), "")
    }
    base = max(paths_by_base, key=lambda base: sum(map(os.path.isfile, paths_by_base[base])))
    source_rows = []
    for row, path, row_cells in zip(rows, paths_by_base[base], cells, strict=True):
        path_cell, label, group, picked, hash_cell, *box = row_cells
        source_rows.append(
            SourceRow(
                f"line {row.line}",
                path,
                parse_label(label),
                normalize_group_name(group),
                is_picked=picked.lower() not in FALSE_VALUES,
                box=None if all(cell in NULL_VALUES for cell in box) else box,
                file_hash=_parse_hash_cell(hash_cell, path_cell, path),
            )
        )
    return source_rows, base


def format_hash_cell(file_hash: str, path_cell: str) -> str:
    """Return `file_hash` with a checksum of the path, which reveals an edit of that path."""
    return f"{file_hash}:{hash_json(path_cell, 6)}"


def _parse_hash_cell(cell: str, path_cell: str, path: str) -> str | None:
    """Return the file hash in `cell`, unless the user has pointed its row at another file."""
    if not (match := HASH_CELL_PATTERN.fullmatch(cell)):
        return None
    is_edited = cell != format_hash_cell(match[1], path_cell) and os.path.isfile(path)
    return None if is_edited else match[1]


def parse_label(cell: str) -> str:
    """Return the class name or special label in `cell`, or "" if it has none."""
    special_labels = {
        REJECT_LABEL: REJECT_LABEL,
        UNLABELLED_LABEL: UNLABELLED_LABEL,
        "(unlabeled)": UNLABELLED_LABEL,
    }
    return (
        ""
        if cell == "#N/A"
        else special_labels.get(normalize_name(cell), normalize_whitespace(cell))
    )


def _split_header(
    file: Path, rows: list[Row], columns: Sequence[str], require_labels: bool
) -> tuple[dict[str, int], int, list[Row]]:
    """Return the index of each recognized column, the column count, and the data rows."""
    user_names = {column: [name] for column, name in zip(HEADER_NAMES, columns, strict=False)}
    header_names: Mapping[str, Sequence[str]] = HEADER_NAMES
    if user_names:
        header_names = user_names | {
            key: [*HEADER_NAMES[key]] for key in ("picked", "hash", *BOX_COLUMNS)
        }
    match = find_header(file, rows, header_names, required_count=2 if require_labels else 1)
    if not match:
        widest_row = max(rows, key=lambda row: sum(map(bool, row.cells)), default=Row(1, []))
        if columns or any(widest_row.cells[3:]):
            raise _make_column_error(file, widest_row)
        # A third cell is a group only if every row has one. Otherwise it may continue the label.
        column_count = 3 if all(len(row.cells) >= 3 for row in rows) else 2
        return dict(zip(HEADER_NAMES, range(column_count), strict=False)), column_count, rows
    header, column_indices = match
    if user_names.keys() - column_indices.keys():
        raise _make_column_error(file, header)
    for row in rows:
        if row.line >= header.line:
            break
        # Lines above the header are ignored as a caption, unless they name a file.
        if any(os.path.isfile(resolve_path(str(file.parent), cell)) for cell in row.cells):
            raise UTLError(
                f"Line {row.line} of {file} is above the header. Move the header to the top."
            )
    used_indices = column_indices.values()
    unused = [name for index, name in enumerate(header.cells) if name and index not in used_indices]
    unused_titles = set(map(normalize_name, unused))
    if not columns and "xmin" not in column_indices:
        for titles in OTHER_BOX_COLUMNS:
            if titles <= unused_titles:
                raise UTLError(
                    f"{file} has boxes in the columns {', '.join(sorted(titles))}. Convert them to "
                    f"{','.join(BOX_COLUMNS)} in pixels, or pass --columns to use whole images."
                )
    if unused:
        logger.info("Ignoring these columns of %s: %s", file, to_printable(", ".join(unused)))
    column_count = 1 + max(index for index, name in enumerate(header.cells) if name)
    data_rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    return column_indices, column_count, data_rows


def _make_column_error(file: Path, row: Row) -> UTLError:
    cells = to_printable(", ".join(row.cells))
    return UTLError(f"Cannot identify the columns of {file}: {cells}. {FORMAT_HINT}")
