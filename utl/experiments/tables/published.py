"""The results in the paper's supplement, as table rows that are labelled "published"."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from typing import Literal

from utl.common.files import read_resource_table
from utl.experiments.tables.table import Cell, Row
from utl.metrics import METRIC_TITLES

NOTE = "Published rows are from the UTL paper's supplement, with its own settings and splits."
# Image counts of the full test sets, for the benchmarks where the published count is known.
TEST_SET_SIZES = {
    "cifar10": 10_000,
    "cifar100": 10_000,
    "cifar10+10": 5_000,
    "cifar10+50": 9_000,
    "tinyimagenet": 10_000,
    "tinyimagenet-hard": 10_000,
    "openood-cifar10": 9_000,
    "openood-cifar100": 9_000,
    "openood-imagenet200": 9_000,
    "openood-imagenet": 45_000,
}

# Where a table has its published rows, relative to the measured ones.
type PublishedPosition = Literal["before", "after", "omitted"]

_read_cached_table = cache(read_resource_table)


def get_published_rows(
    dataset: str, shots: int | str, method_backbones: Collection[tuple[str, str]]
) -> list[Row]:
    """Return the rows for `method_backbones`, then those of methods with their own backbone."""
    records = [
        record
        for record in _read_cached_table("published.tsv")
        if record["dataset"] == dataset and record["shots"] in ("any", str(shots))
    ]
    matches = [
        record for record in records if (record["method"], record["backbone"]) in method_backbones
    ]
    matches += [record for record in records if not record["backbone"]]
    return [_build_row(record) for record in matches]


def merge_published[T](
    measured: Sequence[T], published: Sequence[T], position: PublishedPosition
) -> list[T]:
    """Concatenate the `measured` and `published` rows or blocks in the order of `position`."""
    if position == "omitted":
        return list(measured)
    return [*published, *measured] if position == "before" else [*measured, *published]


def _build_row(record: dict[str, str]) -> Row:
    source = record["tables"] + ("" if record["backbone"] else "; own model")
    row: Row = {
        "Method": f"{record['method']}, published ({source})",
        "Score": record["score"].upper(),
    }
    if record["backbone"]:
        row["Backbone"] = record["backbone"]
    for metric, title in METRIC_TITLES.items():
        if text := record.get(metric):
            mean, _, std = text.partition("±")
            row[title] = Cell(float(mean), float(std) if std else None)
    return row
