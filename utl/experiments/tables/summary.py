"""The default table: one row per run group and score rule, and one column per metric."""

from __future__ import annotations

from collections.abc import Sequence

from utl.experiments.tables import published
from utl.experiments.tables.aggregation import build_run_frame, pivot_cells, summarize_metrics
from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.metric_columns import (
    OUTLIER_MEAN,
    STD_NOTE,
    MetricColumn,
    extract_metrics,
    get_metric_notes,
)
from utl.experiments.tables.row_labels import get_augmentation
from utl.experiments.tables.table import Row, Table, rank_cells

LEADING_COLUMNS = ("Data set", "Shots", "Data", "Method", "Run by", "Backbone", "Score")
# Set in published rows, so that these columns are not constant and stay out of the caption.
PUBLISHED_BLANKS: Row = {"Augmentation": "", "Runs": "", "Partial": ""}
TRACKS_NOTE = "Each track is a separate block. Rows are ranked within a block."


def build_summary_table(
    groups: Sequence[RunGroup], published_position: published.PublishedPosition
) -> Table:
    """Return the table of all metrics. A block has equal classes, shots, test images and track."""
    runs = build_run_frame(groups)
    group_rules = [_list_common_rules(group) for group in groups]
    runs = runs.assign(group=runs["row"], rule=[group_rules[row] for row in runs["row"]])
    runs = runs.explode("rule", ignore_index=True).dropna(subset="rule")
    runs["row"] = runs.groupby(["group", "rule"], sort=False).ngroup()
    row_cells = pivot_cells(summarize_metrics(runs, metrics=()))

    columns = _list_metric_columns(groups)
    blocks = []
    for _, block in runs.drop_duplicates("row").groupby("block", sort=False):
        rows = {
            run.row: _describe_score_row(groups[run.group], run.rule) | row_cells[run.row]
            for run in block.itertuples()
        }
        primary_runs = block.drop_duplicates("group")
        primary_rows = [rows[row] for row in primary_runs["row"]]
        for column in columns:
            rank_cells(primary_rows, column.title, column.lower_is_better)
        block_groups = [groups[index] for index in primary_runs["group"]]
        published_rows = find_published_rows(block_groups)
        blocks.append(
            published.merge_published([*rows.values()], published_rows, published_position)
        )

    notes = [STD_NOTE, *get_metric_notes(columns)]
    if len(groups) > 1 and any(len(_list_rules(group)) > 1 for group in groups):
        notes.append("Only the first score rule of each method is ranked.")
    if len({group.data_hash for group in groups}) > 1:
        notes.append("Blocks differ in classes, shots or test images. Compare rows within a block.")
    if len({group.track for group in groups}) > 1:
        notes.append(TRACKS_NOTE)
    titles = [*LEADING_COLUMNS, "Augmentation", "Runs", *(column.title for column in columns)]
    return Table(["Open-set recognition"], [*titles, "Partial", "Settings"], blocks, notes, "")


def _list_rules(group: RunGroup) -> list[str]:
    """Return the primary score rule, followed by the other rules that the method defines."""
    run = group.first_run
    method_rules = [rule for rule in run["by_score"] if rule not in run.get("added_scores", ())]
    return list(dict.fromkeys([run["score"], *method_rules]))


def _list_common_rules(group: RunGroup) -> list[str]:
    rules = _list_rules(group)
    return [rule for rule in rules if all(rule in run["by_score"] for run in group.runs)]


def _list_metric_columns(groups: Sequence[RunGroup]) -> list[MetricColumn]:
    """Return the columns for the unknown classes, then the outlier sets, then their mean."""
    runs = [group.first_run for group in groups]
    columns = dict.fromkeys(column for run in runs for column in extract_metrics(run, run["score"]))
    return sorted(
        columns,
        key=lambda column: (column.outlier_set is not None, column.outlier_set == OUTLIER_MEAN),
    )


def _describe_score_row(group: RunGroup, rule: str) -> Row:
    return group.describe_row() | {
        "Method": group.terms["method"],
        "Augmentation": get_augmentation(group.first_run),
        "Score": rule.upper(),
    }


def find_published_rows(groups: Sequence[RunGroup]) -> list[Row]:
    """Return the published rows for `groups`, which share their data set, shots and track."""
    run = groups[0].first_run
    if run.get("unknown_images") == 0 or groups[0].track:  # not the paper's protocol
        return []
    method_backbones = {
        (group.first_run["method"], group.first_run["backbone"]) for group in groups
    }
    description: Row = {"Data set": run["dataset"], "Shots": str(run["shots"])}
    rows = published.get_published_rows(run["dataset"], run["shots"], method_backbones)
    return [description | PUBLISHED_BLANKS | row for row in rows]
