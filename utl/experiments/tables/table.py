"""The content of a table, independent of its output format."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self

BOLD_LEGEND = "Bold: best. Underlined: second best."


@dataclass(frozen=True)
class Cell:
    """A numeric table entry, printed as `mean ± error_bar`."""

    mean: float
    error_bar: float | None = None  # a standard deviation, or half a confidence interval
    rank: int = 0  # 1 for the best, 2 for the second best, 0 otherwise
    format_spec: str = ".2f"  # applies to `mean`

    def __str__(self) -> str:
        mean = format(self.mean, self.format_spec)
        return mean if self.error_bar is None else f"{mean} ± {self.error_bar:.2f}"


Row = dict[str, str | Cell]  # keyed by column title


class Table(NamedTuple):
    caption: Sequence[str]  # caption parts, such as "Shots: 16"
    columns: Sequence[str]
    blocks: Sequence[Sequence[Row]]  # separated by horizontal rules
    notes: Sequence[str]
    label: str = "results"  # the argument of LaTeX's \label
    caption_columns: Sequence[str] = ()  # these move to the caption if they are constant
    # By column title: the heading that spans its group of columns, and its title below that.
    column_groups: Mapping[str, tuple[str, str]] = {}

    @property
    def rows(self) -> list[Row]:
        return [row for block in self.blocks for row in block]

    def get_cells(self, column: str) -> list[Cell]:
        """Return the numeric entries of `column`."""
        return [cell for row in self.rows if isinstance(cell := row.get(column), Cell)]

    def get_header_groups(self) -> list[tuple[str, list[str]]]:
        """Return each run of adjacent columns as (heading, titles). "" heads ungrouped ones."""
        pairs = [self.column_groups.get(column, ("", column)) for column in self.columns]
        return [
            (heading, [title for _, title in members])
            for heading, members in groupby(pairs, key=itemgetter(0))
        ]

    def move_constants_to_caption(self) -> Self:
        """Move to the caption each eligible column that has one value in the rows that set it."""
        constants = {}
        for column in self.columns:
            if column in self.caption_columns:
                values = {row[column] for row in self.rows if column in row}
                if len(values) == 1:
                    constants[column] = values.pop()
        caption = [*self.caption, *(f"{column}: {value}" for column, value in constants.items())]
        columns = [column for column in self.columns if column not in constants]
        return self._replace(caption=list(dict.fromkeys(caption)), columns=columns)


def format_blocks(
    table: Table, escape: Callable[[object], str], best_template: str, second_template: str
) -> list[list[list[str]]]:
    """Return the escaped entries as [block][row][column]. The templates wrap the ranked cells."""
    templates = ("{}", best_template, second_template)

    def format_entry(entry: str | Cell) -> str:
        return templates[entry.rank if isinstance(entry, Cell) else 0].format(escape(entry))

    return [
        [[format_entry(row.get(column, "")) for column in table.columns] for row in block]
        for block in table.blocks
    ]


def get_notes(table: Table, rank_legend: str) -> Sequence[str]:
    has_ranks = any(cell.rank for column in table.columns for cell in table.get_cells(column))
    return [*table.notes, rank_legend] if has_ranks else table.notes


def make_latex_label(*words: str) -> str:
    """Return a LaTeX label: the distinct `words` in lower case, joined by hyphens."""
    return re.sub(r"[^a-z0-9+]+", "-", " ".join(dict.fromkeys(words)).lower()).strip("-")


def rank_cells(rows: Sequence[Row], column: str, lower_is_better: bool = False) -> None:
    """Set the rank of the best two cells of `column`, in place. Ties at two decimals share one."""
    row_cells = [(row, cell) for row in rows if isinstance(cell := row.get(column), Cell)]
    rounded_means = {round(cell.mean, 2) for _, cell in row_cells}
    rank_count = min(2, len(row_cells) - 1)
    best_means = sorted(rounded_means, reverse=not lower_is_better)[:rank_count]
    for row, cell in row_cells:
        if (mean := round(cell.mean, 2)) in best_means:
            row[column] = replace(cell, rank=1 + best_means.index(mean))
