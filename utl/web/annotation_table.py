"""The rows and columns of a review's CSV file, as one version of the file has them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from utl.common.csv_reader import Row, find_header, read_csv_rows
from utl.common.errors import UTLError
from utl.data.csv_manifest import HEADER_NAMES, format_hash_cell, parse_rows
from utl.data.records import UNLABELLED_LABEL, SourceRow
from utl.images.boxes import BOX_COLUMNS, Box
from utl.images.image_ref import ImageRef
from utl.web.csv_document import CsvDocument, RawRow

REQUIRED_COLUMNS = ("path", "label", "picked", "hash")
DEFAULT_HEADER = [HEADER_NAMES[column][0] for column in REQUIRED_COLUMNS]
NOTE_TITLE = "note"  # of a column that has text but no title


class Annotation(NamedTuple):
    """The cells of a row that a decision sets."""

    label: str
    is_picked: bool  # the image was selected by its score, so it is a biased sample

    @property
    def decision(self) -> str | None:
        """The label, or None for a row that only lists an image. A skip is a decision."""
        if self.label == UNLABELLED_LABEL and not self.is_picked:
            return None
        return self.label or None


@dataclass(eq=False)
class AnnotationRow:
    raw_row: RawRow
    path_cell: str
    path: str
    box: Box | None = None
    label: str = ""
    is_picked: bool = False
    group: str = ""
    has_user_cells: bool = False  # such as a group or a note
    stored_hash: str | None = None  # the file hash in the row's cell
    file_hash: str | None = None  # of the content that the row is about, if that is known
    key: str | None = None  # as `ImageRef.key`

    @property
    def decision(self) -> str | None:
        return Annotation(self.label, self.is_picked).decision


class AnnotationTable:
    def __init__(self, path: Path) -> None:
        """Read `path`. A missing or empty file is a table without rows."""
        self._path = path
        rows = read_csv_rows(path) if path.exists() else []
        content = path.read_bytes() if rows else f"{','.join(DEFAULT_HEADER)}\n".encode()
        rows = rows or [Row(1, list(DEFAULT_HEADER))]
        if not (header_match := find_header(path, rows, HEADER_NAMES)):
            raise UTLError(
                f"--output {path} exists, but has no header with the columns path and label. "
                "Add the header, or choose another file."
            )
        header, self._columns = header_match
        self._document = CsvDocument(path, content, header)
        if not {row.line for row in rows} <= self._document.rows_by_line.keys():
            raise UTLError(f"{path} changed while it was being read. Try again.")
        self._header = self._document.rows_by_line[header.line]
        body = [row for row in rows if row.line > header.line and row.cells[:2] != header.cells[:2]]
        titled_columns = {index for index, cell in enumerate(header.cells) if cell}
        used_columns = {index for row in body for index, cell in enumerate(row.cells) if cell}
        self._column_count = 1 + max(titled_columns | used_columns)
        source_rows, self._base_directory = parse_rows(
            path, body, self._columns, self._column_count
        )
        self.rows = [
            self._create_row(row, source_row)
            for row, source_row in zip(body, source_rows, strict=True)
            if source_row.path
        ]
        # `utl fit` refuses cells beyond the last title.
        if self._column_count - 1 not in titled_columns:
            self._document.set_cell(self._header, self._column_count - 1, NOTE_TITLE)
        self._add_columns(REQUIRED_COLUMNS)

    def _create_row(self, row: Row, source: SourceRow) -> AnnotationRow:
        managed_columns = {index for column, index in self._columns.items() if column != "group"}
        try:
            box = None if source.box is None else Box.parse_values(source.box)
            # A box that a review wrote is clipped, and its path may now hold another image.
            if box and not source.file_hash and (size := ImageRef(source.path).read_size()):
                box = box.clip_to(size)
        except UTLError as error:
            raise UTLError(f"Line {row.line} of {self._path} is invalid. {error}") from error
        return AnnotationRow(
            self._document.rows_by_line[row.line],
            row.cells[self._columns["path"]],
            source.path,
            box,
            source.label,
            source.is_picked,
            source.group,
            has_user_cells=any(
                c for index, c in enumerate(row.cells) if index not in managed_columns
            ),
            stored_hash=source.file_hash,
            file_hash=source.file_hash,
        )

    def _add_columns(self, columns: Collection[str]) -> None:
        for column in columns:
            if column not in self._columns:
                self._columns[column] = self._column_count
                self._column_count += 1
                self._set_cell(self._header, column, HEADER_NAMES[column][0])

    def _set_cell(self, raw_row: RawRow, column: str, value: str) -> None:
        self._document.set_cell(raw_row, self._columns[column], value)

    def append_row(self, path: str, box: Box | None) -> AnnotationRow:
        if box:
            self._add_columns(BOX_COLUMNS)
        row = AnnotationRow(self._document.append_row(self._column_count), "", "", box)
        for column, coordinate in zip(BOX_COLUMNS, box or (), strict=False):
            self._set_cell(row.raw_row, column, str(coordinate))
        self.set_path(row, path)
        self.rows.append(row)
        return row

    def remove_rows(self, rows: Collection[AnnotationRow]) -> None:
        self._document.remove_rows({row.raw_row for row in rows})
        self.rows = [row for row in self.rows if row not in rows]

    def set_path(self, row: AnnotationRow, path: str) -> None:
        """Store a path under the base directory as relative, so that both can move together."""
        stored_path = Path(os.path.abspath(path))
        base_directory = os.path.abspath(self._base_directory)
        if stored_path.is_relative_to(base_directory):
            stored_path = stored_path.relative_to(base_directory)
        cell = stored_path.as_posix()
        # "./" protects a leading space, "~" or formula character.
        row.path_cell = f"./{cell}" if re.match(r"[^\w/]", cell) else cell
        row.path = path
        row.stored_hash = None  # the cell also covers the path
        self._set_cell(row.raw_row, "path", row.path_cell)

    def set_label(self, row: AnnotationRow, label: str, is_picked: bool) -> None:
        row.label = label
        row.is_picked = is_picked
        self._set_cell(row.raw_row, "label", label)
        self._set_cell(row.raw_row, "picked", "yes" if is_picked else "")

    def to_bytes(self) -> bytes:
        """Serialize the table, with a content hash in each row that has a decision."""
        for row in self.rows:
            if row.file_hash and row.decision and row.stored_hash != row.file_hash:
                self._set_cell(row.raw_row, "hash", format_hash_cell(row.file_hash, row.path_cell))
                row.stored_hash = row.file_hash
        return self._document.to_bytes()
