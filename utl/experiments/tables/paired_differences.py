"""Paired differences: each row minus its baseline, on the same classes, shots and test images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pandas as pd

from utl.common.errors import UTLError
from utl.experiments.tables.aggregation import (
    average_over_splits,
    build_run_frame,
    drop_incomplete_columns,
    melt_metrics,
    pivot_cells,
)
from utl.experiments.tables.baselines import select_baselines
from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.table import Cell, Row, Table

LEADING_COLUMNS = ("Data set", "Shots", "Method", "Baseline", "Runs", "Splits")
NOTES = (
    "Percentage points: mean paired difference ± half-width of its 95% Student's t interval.",
    "Runs: the number of pairs. The interval is over splits, each averaged over its seeds.",
)


def build_difference_table(
    groups: Sequence[RunGroup], baseline: str | None, metrics: Sequence[str]
) -> Table:
    """Return one block per baseline. `baseline` is a row selector, or None for the default."""
    runs = build_run_frame(groups)
    pairs = _pair_runs(runs, select_baselines(groups, baseline))
    if baseline and pairs.empty:
        raise UTLError(
            f"--baseline '{baseline}': no other row has runs with the same classes, shots and "
            "test images. Choose another baseline."
        )
    counts = pairs.groupby("row").agg(
        baseline=("baseline", "first"), run_count=("seed", "size"), split_count=("split", "nunique")
    )
    cells = average_over_splits(_subtract_baselines(pairs, melt_metrics(runs, metrics)))
    split_counts = cells["row"].map(counts["split_count"])
    cells["cell"] = list(map(_to_confidence_interval, cells["cell"], split_counts))
    row_cells = pivot_cells(cells)

    blocks = []
    for baseline_index, block in counts.groupby("baseline", sort=False):
        rows = []
        for row, _, run_count, split_count in block.itertuples():
            description = groups[row].describe_row()
            texts: Row = {title: description[title] for title in ("Data set", "Shots", "Method")}
            texts["Baseline"] = groups[baseline_index].format_label()
            texts["Runs"] = str(run_count)
            texts["Splits"] = str(split_count)
            rows.append(texts | row_cells[row])
        blocks.append(rows)
    titles = dict.fromkeys([*LEADING_COLUMNS, *(column.title for column in cells["column"])])
    return Table(["Paired differences"], list(titles), blocks, NOTES)


def _pair_runs(runs: pd.DataFrame, baselines: Mapping[int, int]) -> pd.DataFrame:
    """Return (row, baseline, split, seed) of the runs whose baseline has a run on the same data.

    The data of a run without a fingerprint is unverified, so that run is never paired.
    """
    runs = runs.loc[runs["fingerprint"].fillna("") != "", ["row", "split", "seed", "fingerprint"]]
    row_baselines = pd.DataFrame(baselines.items(), columns=["row", "baseline"], dtype=int)
    baseline_runs = runs.rename(columns={"row": "baseline"})
    pairs = runs.merge(row_baselines, on="row")
    return pairs.merge(baseline_runs, on=["baseline", "split", "seed", "fingerprint"])


def _subtract_baselines(pairs: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
    """Return the value frame of the differences, in the columns that all pairs of a row have."""
    baseline_values = values.rename(columns={"row": "baseline", "value": "baseline_value"})
    differences = values.reset_index(names="order").merge(pairs, on=["row", "split", "seed"])
    differences = differences.merge(baseline_values, on=["baseline", "split", "seed", "column"])
    differences["value"] = differences["value"] - differences["baseline_value"]
    return drop_incomplete_columns(differences.sort_values("order"), pairs)


def _to_confidence_interval(cell: Cell, split_count: int) -> Cell:
    """Replace the standard deviation s by t(0.975, n - 1) * s / sqrt(n), for n splits."""
    from scipy.special import stdtrit  # slow to import

    half_width = None
    if split_count > 1:
        half_width = cell.error_bar * stdtrit(split_count - 1, 0.975) / split_count**0.5
    return Cell(cell.mean, half_width, format_spec="+.2f")
