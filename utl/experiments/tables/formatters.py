"""Formatters of a `Table`: plain text, Markdown and CSV. latex.py has LaTeX."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tabulate import SEPARATING_LINE, tabulate

from utl.common.escaping import to_csv, to_printable
from utl.experiments.tables.latex import format_latex
from utl.experiments.tables.table import BOLD_LEGEND, Cell, Table, format_blocks, get_notes


def format_text(table: Table) -> str:
    table = table.move_constants_to_caption()
    blocks = format_blocks(table, to_printable, "{} *", "{} +")
    body = [row for block in blocks for row in (*block, SEPARATING_LINE)][:-1]
    header = list(map(to_printable, table.columns))
    if table.column_groups:  # two lines, with a group's heading above its first column
        header = [
            f"{to_printable('' if index else heading)}\n{to_printable(title)}"
            for heading, titles in table.get_header_groups()
            for index, title in enumerate(titles)
        ]
    alignments = [_get_text_alignment(table.get_cells(column)) for column in table.columns]
    grid = tabulate(body, header, disable_numparse=True, colalign=alignments)
    notes = "\n".join(map(to_printable, get_notes(table, "* best, + second best.")))
    return "\n\n".join(filter(None, [to_printable("   ".join(table.caption)), grid, notes]))


def _get_text_alignment(cells: Sequence[Cell]) -> str:
    """Right-align a column of numbers without error bars or ranks, such as costs."""
    is_bare = cells and all(cell.error_bar is None and not cell.rank for cell in cells)
    return "right" if is_bare else "left"


def format_markdown(table: Table) -> str:
    table = table.move_constants_to_caption()
    blocks = format_blocks(table, _escape_markdown, "**{}**", "<u>{}</u>")
    blank_row = [""] * len(table.columns)
    body = [row for block in blocks for row in (*block, blank_row)][:-1]
    rows = [list(map(_escape_markdown, table.columns)), ["---"] * len(table.columns), *body]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    notes = _escape_markdown(" ".join(get_notes(table, BOLD_LEGEND)))
    return "\n\n".join(filter(None, [_escape_markdown("   ".join(table.caption)), grid, notes]))


def _escape_markdown(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", to_printable(text))


def format_csv(table: Table) -> str:
    """Return CSV without a caption. A numeric column X becomes the columns `X` and `X spread`."""
    numeric_columns = {column for column in table.columns if table.get_cells(column)}

    def split_entry(column: str, entry: str | Cell) -> list[object]:
        if isinstance(entry, Cell):
            error_bar = "" if entry.error_bar is None else round(entry.error_bar, 4)
            return [round(entry.mean, 4), error_bar]
        return [entry, ""] if column in numeric_columns else [entry]

    header = []
    for column in table.columns:
        header += [column, f"{column} spread"] if column in numeric_columns else [column]
    body = [
        [field for column in table.columns for field in split_entry(column, row.get(column, ""))]
        for row in table.rows
    ]
    return to_csv([header, *body])


FORMATTERS = {
    "text": format_text,
    "markdown": format_markdown,
    "latex": format_latex,
    "csv": format_csv,
}
