"""The run frame, and the group-by and pivot that all tables and plots share.

There are three frames. `row` is the index of an output row, and `column` is the key of an output
column, such as a `MetricColumn`.

    run frame    one record per run             row, block, split, seed, fingerprint, rule, result
    value frame  one record per run and column  row, split, seed, column, value
    cell frame   one record per row and column  row, column, cell

Means and standard deviations come from `statistics`, whose sums are exact. With pandas' own, the
last printed digit of a value such as 85.125 would depend on the order of the runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.metric_columns import extract_metrics
from utl.experiments.tables.table import Cell, Row


def factorize_keys(keys: Iterable[Hashable]) -> list[int]:
    """Number the distinct `keys` from 0, in order of first appearance.

    Group by these codes, not by users' text: a name from the file system may contain surrogates,
    which pandas' Arrow-backed strings reject.
    """
    return pd.factorize(pd.Series([ascii(key) for key in keys], dtype=object))[0].tolist()


def build_run_frame(groups: Sequence[RunGroup]) -> pd.DataFrame:
    """Return the run frame in which `row` indexes `groups` and `rule` is the primary score.

    Groups with the same `block` have the same data and track, so they may be ranked together.
    """
    blocks = factorize_keys((group.data_hash, group.track) for group in groups)
    records = [
        (row, blocks[row], run["split"], run["seed"], run["fingerprint"], run["score"], run)
        for row, group in enumerate(groups)
        for run in group.runs
    ]
    columns = ["row", "block", "split", "seed", "fingerprint", "rule", "result"]
    return pd.DataFrame(records, columns=columns)


def melt_values(runs: pd.DataFrame, run_values: Iterable[Mapping[Any, float]]) -> pd.DataFrame:
    """Return the value frame of `run_values`, which has one {column: value} for each run."""
    keys = runs[["row", "split", "seed"]].itertuples(index=False)
    records = [
        (*key, column, value)
        for key, values in zip(keys, run_values, strict=True)
        for column, value in values.items()
    ]
    return pd.DataFrame(records, columns=["row", "split", "seed", "column", "value"])


def melt_metrics(runs: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Return the value frame of `metrics` (default: all), under each run's `rule`."""
    run_rules = zip(runs["result"], runs["rule"], strict=True)
    return melt_values(runs, (extract_metrics(run, rule, metrics) for run, rule in run_rules))


def drop_incomplete_columns(values: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Keep a row's column only if every one of the row's `runs` has a value in it."""
    value_counts = values.groupby(["row", "column"], sort=False)["value"].transform("size")
    return values[value_counts == values["row"].map(runs["row"].value_counts())]


def average_over_splits(values: pd.DataFrame) -> pd.DataFrame:
    """Return the cell frame of `values`: the mean and sample standard deviation over splits.

    Seeds are averaged within each split first, so splits have equal weight. With a single split,
    the statistics are over its seeds.
    """
    keys = ["row", "column"]
    split_counts = values.groupby(keys, sort=False)["split"].transform("nunique")
    values = values.assign(sample=values["split"].where(split_counts > 1, values["seed"]))
    samples = values.groupby([*keys, "sample"], sort=False)["value"].agg(fmean).reset_index()
    cells = samples.groupby(keys, sort=False)["value"].agg(_create_cell)
    return cells.reset_index(name="cell")


def _create_cell(samples: pd.Series) -> Cell:
    return Cell(fmean(samples), stdev(samples) if len(samples) > 1 else None)


def summarize_metrics(runs: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Return the cell frame of `metrics` (default: all), that all runs of a row have."""
    return average_over_splits(drop_incomplete_columns(melt_metrics(runs, metrics), runs))


def pivot_cells(cells: pd.DataFrame) -> dict[int, Row]:
    """Return the cells of each row, keyed by `column.title`. A row without cells maps to {}."""
    pivoted = cells.pivot(index="row", columns="column", values="cell")
    rows: dict[int, Row] = defaultdict(dict)
    for row, entries in pivoted.to_dict("index").items():
        rows[row] = {column.title: cell for column, cell in entries.items() if pd.notna(cell)}
    return rows
