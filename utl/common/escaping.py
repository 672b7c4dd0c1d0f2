"""Escaping of user-supplied text for terminals and spreadsheets."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
FORMULA_PREFIX = re.compile(r"\s*(?:[=+@]|-(?![\d.,]*$))")  # a negative number is not a formula


def to_printable(text: object) -> str:
    """Replace control characters, and file name bytes that are not UTF-8, by backslash escapes."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if FORMULA_PREFIX.match(cell) else cell


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV without a final newline, with formulas and control codes escaped."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue().rstrip("\n")


def _escape_cell(cell: object) -> object:
    return to_printable(escape_formula(cell)) if isinstance(cell, str) else cell
