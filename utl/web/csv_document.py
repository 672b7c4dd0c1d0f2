"""A CSV file that is edited cell by cell. All other bytes, and so the dialect, are preserved."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from utl.common.csv_reader import Row
from utl.common.errors import UTLError
from utl.common.escaping import escape_formula

DELIMITERS = ",;\t|"
LINE_BREAK = re.compile(r"\r\n|\r|\n")


@dataclass(eq=False)
class RawRow:
    cells: list[str]  # as in the file, with quotes and padding
    line_break: str  # empty at the end of the file


class CsvDocument:
    def __init__(self, path: Path, content: bytes, header: Row) -> None:
        """Split `content`, in which `read_csv_rows(path)` found `header`."""
        self._has_bom = content.startswith(codecs.BOM_UTF8)
        self._was_ascii = content.isascii()
        text = content.decode("utf-8-sig", errors="replace")
        header_text = "".join(io.StringIO(text, newline="").readlines()[header.line - 1 :])
        for delimiter in DELIMITERS:
            self._delimiter = delimiter
            _, first_row = next(self._split_rows(header_text))
            if len(first_row.cells) == len(header.cells):
                break
        else:
            raise UTLError(f"The columns of {path} are separated by spaces. Use commas.")
        self.rows_by_line = dict(self._split_rows(text))  # by the line numbers in `content`
        self._rows = list(self.rows_by_line.values())
        self._line_break = first_row.line_break or "\n"
        self._quotes_all = all(cell.startswith('"') for cell in first_row.cells)

    def _split_rows(self, text: str) -> Iterator[tuple[int, RawRow]]:
        """Yield each row with the number of its first line."""
        delimiter = re.escape(self._delimiter)
        cell_pattern = rf'((?: *"(?:[^"]|"")*")?[^{delimiter}\r\n]*)({delimiter}|\r\n|\r|\n|\Z)'
        line_number = 1
        cells: list[str] = []
        for match in re.finditer(cell_pattern, text):
            cell, separator = match.groups()
            cells.append(cell)
            if separator != self._delimiter and (separator or cells != [""]):
                yield line_number, RawRow(cells, separator)
                line_number += 1 + len(LINE_BREAK.findall(" ".join(cells)))
                cells = []

    def append_row(self, column_count: int) -> RawRow:
        self._rows[-1].line_break = self._rows[-1].line_break or self._line_break
        self._rows.append(RawRow([""] * column_count, self._line_break))
        return self._rows[-1]

    def remove_rows(self, rows: Collection[RawRow]) -> None:
        self._rows = [row for row in self._rows if row not in rows]

    def set_cell(self, row: RawRow, column_index: int, value: str) -> None:
        cell = escape_formula(value)
        # Delimiters of other dialects are quoted too, since a spreadsheet may split at any of them.
        if self._quotes_all or re.search(f'["{re.escape(DELIMITERS)}]', cell):
            cell = '"' + cell.replace('"', '""') + '"'
        row.cells += [""] * (column_index + 1 - len(row.cells))
        row.cells[column_index] = cell

    def to_bytes(self) -> bytes:
        text = "".join(self._delimiter.join(row.cells) + row.line_break for row in self._rows)
        # Excel recognizes UTF-8 only by its byte order mark.
        needs_bom = self._has_bom or (self._was_ascii and not text.isascii())
        return text.encode("utf-8-sig" if needs_bom else "utf-8")
