"""A CSV reader that accepts the dialects of spreadsheets and hand-written lists."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.file_kinds import describe_binary_file
from utl.common.name_normalization import normalize_name

MAX_BYTES = 200_000_000  # ImageNet's 1.3 million paths take 60 MB
# The pattern by which a line votes for each delimiter. The space is for CoOp's classnames.txt.
DELIMITER_PATTERNS = {"\t": "\t", ";": ";", "|": r"\|", ",": ",", " ": r"^[^\s,;|]+ "}
# The apostrophe that makes a spreadsheet treat a number or a formula as text.
TEXT_MARKER = re.compile(r"^'(?=[-=+@]|\d+$)")


class Row(NamedTuple):
    line: int  # the 1-based number of the row's first line
    cells: list[str]


def read_csv_rows(file: Path) -> list[Row]:
    """Return the non-blank rows of `file`, split at the delimiter that most lines contain."""
    if description := describe_binary_file(file):
        raise UTLError(f"Expected a CSV file, but {file} is {description}")
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UTLError(f"{file} is over the limit of {MAX_BYTES:,} bytes for a CSV file.")
        lines = [line.strip(" ") for line in file.read_text(encoding="utf-8-sig").split("\n")]
    except (OSError, UnicodeDecodeError) as error:
        raise UTLError(f"Cannot read {file} ({error}). Save it as CSV in UTF-8.") from error
    delimiter = _detect_delimiter(lines)
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    line_number = 1
    try:
        for cells in reader:
            if delimiter == " " and len(cells) > 1:
                cells = [cells[0], " ".join(cells[1:])]
            cells = [TEXT_MARKER.sub("", cell.strip()) for cell in cells]
            if any(cells):
                rows.append(Row(line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UTLError(
            f"Cannot read line {line_number} of {file} ({error}). Close its quote, or remove it."
        ) from error
    return rows


def _detect_delimiter(lines: Sequence[str]) -> str:
    def count_lines(delimiter: str) -> int:
        return sum(bool(re.search(DELIMITER_PATTERNS[delimiter], line.strip())) for line in lines)

    return max(DELIMITER_PATTERNS, key=count_lines)


def find_header(
    file: Path, rows: Sequence[Row], titles: Mapping[str, Sequence[str]], required_count: int = 2
) -> tuple[Row, dict[str, int]] | None:
    """Return the header row, and the column index of each field that it has.

    `titles` maps each field to its accepted column titles, in order of priority. The header is
    the first row that has a column for each of the first `required_count` fields.
    """
    normalized_titles = {field: list(map(normalize_name, titles[field])) for field in titles}
    required_fields = set(list(titles)[:required_count])
    for row in rows:
        cells = list(map(normalize_name, row.cells))
        columns: dict[str, int] = {}
        for field, accepted_titles in normalized_titles.items():
            for title in accepted_titles:
                if title in cells and cells.index(title) not in columns.values():
                    columns[field] = cells.index(title)
                    break
        if columns.keys() >= required_fields:
            for field, index in columns.items():
                if cells.count(cells[index]) > 1:
                    raise UTLError(f"{file} has two columns for the {field}. Remove one.")
            return row, columns
    return None


def select_cells(file: Path, row: Row, columns: Sequence[int], column_count: int) -> list[str]:
    """Return the cells of `row` at the indices `columns`. Raise if it exceeds `column_count`."""
    if any(row.cells[column_count:]):
        raise UTLError(
            f"Line {row.line} of {file} has too many cells (expected {column_count}): "
            f"{to_printable(' | '.join(row.cells))}. Put text that contains a comma in quotes."
        )
    cells = [row.cells[column] if column < len(row.cells) else "" for column in columns]
    if any(re.search(r"[\x00-\x08\n\x0e-\x1f]", cell) for cell in cells):
        raise UTLError(
            f"Line {row.line} of {file} has a line break or a control character in a cell. Close "
            "its quote on the same line, or remove it."
        )
    return cells
