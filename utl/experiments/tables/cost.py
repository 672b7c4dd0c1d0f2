"""The cost table: training time, parameter count, memory and latency, next to the metrics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import pandas as pd

from utl.common.errors import UTLError
from utl.experiments.results import Result
from utl.experiments.tables.aggregation import (
    build_run_frame,
    drop_incomplete_columns,
    factorize_keys,
    melt_values,
    pivot_cells,
    summarize_metrics,
)
from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.metric_columns import STD_NOTE, get_metric_notes
from utl.experiments.tables.table import Cell, Row, Table


@dataclass(frozen=True)
class CostColumn:
    title: str
    key: str  # in a result's "cost"
    format_spec: str


COST_COLUMNS = (
    CostColumn("Training (s)", "train_seconds", ",.2f"),
    CostColumn("Learned parameters", "parameters", ",.0f"),
    CostColumn("Peak memory (MB)", "peak_megabytes", ",.0f"),
    CostColumn("Test image (ms)", "test_milliseconds", ",.3f"),
)
RUN_COLUMNS = ("Data set", "Shots", "Data", "Method", "Backbone", "Score", "Runs")
CONDITION_COLUMNS = ("Image encoder", "Device", "Trained together")
NOTES = (
    "Costs: means over the runs. Times exclude loading weights and decoding test images.",
    "Learned parameters: those that an optimizer updates; 0 for a closed-form fit.",
    "Peak memory: on a GPU, PyTorch's allocations; on a CPU, the whole process with the weights.",
    "Image encoder: the times that include it. A run on stored features excludes it.",
    "Costs are comparable only between rows with equal Image encoder and Device.",
)
BATCHED_RUNS_NOTE = (
    "Trained together: the runs in one batch. Time is per run, and memory is per batch."
)


def build_cost_table(groups: Sequence[RunGroup], metrics: Sequence[str]) -> Table:
    """Return one row per group and measurement condition, as costs depend on the condition."""
    runs = build_run_frame(groups)
    if not any(run.get("cost") for run in runs["result"]):
        raise UTLError("--cost: no run has recorded costs. Rerun them with utl bench.")
    runs["group"] = runs["row"]
    conditions = map(_get_conditions, runs["result"])
    runs["row"] = factorize_keys(zip(runs["group"], conditions, strict=True))
    metric_cells = summarize_metrics(runs.sort_values("row", kind="stable"), metrics)
    row_cells = pivot_cells(pd.concat([metric_cells, _average_costs(runs)]))

    blocks = [
        [_describe_runs(groups, members) | row_cells[row] for row, members in block.groupby("row")]
        for _, block in runs.groupby("block")
    ]
    metric_columns = list(dict.fromkeys(metric_cells["column"]))
    titles = [column.title for column in (*metric_columns, *COST_COLUMNS)]
    notes = [STD_NOTE, *get_metric_notes(metric_columns), *NOTES]
    if any(row["Trained together"] for block in blocks for row in block):
        notes.append(BATCHED_RUNS_NOTE)
    return Table(
        ["Cost"], [*RUN_COLUMNS, *titles, *CONDITION_COLUMNS, "Partial"], blocks, notes, "cost"
    )


def _average_costs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the cell frame of the costs that all runs of a row have. Runs have equal weight."""
    values = drop_incomplete_columns(melt_values(runs, map(_extract_costs, runs["result"])), runs)
    means = values.groupby(["row", "column"], sort=False)["value"].agg(fmean)
    cells = [
        (row, column, Cell(mean, format_spec=column.format_spec))
        for (row, column), mean in means.items()
    ]
    return pd.DataFrame(cells, columns=["row", "column", "cell"])


def _extract_costs(run: Result) -> dict[CostColumn, float]:
    costs = {column: run.get("cost", {}).get(column.key) for column in COST_COLUMNS}
    return {column: value for column, value in costs.items() if value is not None}


def _describe_runs(groups: Sequence[RunGroup], runs: pd.DataFrame) -> Row:
    group = replace(groups[runs["group"].iloc[0]], runs=runs["result"].tolist())
    conditions = zip(CONDITION_COLUMNS, _get_conditions(group.runs[0]), strict=True)
    return group.describe_row() | dict(conditions)


def _get_conditions(run: Result) -> tuple[str, str, str]:
    """Return the run's entries for CONDITION_COLUMNS."""
    if not (cost := run.get("cost")):
        return "not recorded", "not recorded", ""
    phases = " and ".join(cost["image_encoder"])
    image_encoder = f"in {phases}" if phases else "not counted"
    batched_runs = f"{cost['runs_in_batch']} runs" if cost["runs_in_batch"] > 1 else ""
    return image_encoder, cost["device"], batched_runs
