"""The table of selected metrics: one row per row label, and a column group per data set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from statistics import fmean

import pandas as pd

from utl.data.benchmarks import BENCHMARKS
from utl.experiments.tables.aggregation import (
    build_run_frame,
    factorize_keys,
    pivot_cells,
    summarize_metrics,
)
from utl.experiments.tables.groups import RunGroup, format_shot_count, get_sort_key
from utl.experiments.tables.metric_columns import (
    ALL_METRIC_TITLES,
    OUTLIER_MEAN,
    STD_NOTE,
    MetricColumn,
    get_metric_notes,
)
from utl.experiments.tables.published import PublishedPosition, merge_published
from utl.experiments.tables.summary import PUBLISHED_BLANKS, TRACKS_NOTE, find_published_rows
from utl.experiments.tables.table import Cell, Row, Table, rank_cells

# A row spans several run groups. These columns list the distinct values of all of them.
JOINED_COLUMNS = ("Shots", "Backbone", "Score", "Runs", "Partial")
MEAN_TITLE = "Mean"


@dataclass(frozen=True)
class DatasetColumn:
    dataset_title: str
    shots: int | str
    metric_column: MetricColumn
    is_grouped: bool  # whether the table has several metrics, so that the title must name one

    @property
    def title(self) -> str:
        if self.is_grouped:
            return f"{self.dataset_title}: {self.metric_column.title}"
        if self.metric_column.outlier_set is None:
            return self.dataset_title
        return f"{self.dataset_title}: {self.metric_column.outlier_set or 'mean outlier'}"


def build_per_dataset_table(
    groups: Sequence[RunGroup], metrics: Sequence[str], published_position: PublishedPosition
) -> Table:
    """Return the table of `metrics`, with a block for each track and one of published rows."""
    benchmark_order = {dataset: index for index, dataset in enumerate(BENCHMARKS)}
    groups = sorted(
        groups, key=lambda group: benchmark_order.get(group.first_run["dataset"], len(BENCHMARKS))
    )
    shots_vary = len({group.first_run["shots"] for group in groups}) > 1
    dataset_titles = _get_dataset_titles(groups, shots_vary)
    is_grouped = len(metrics) > 1

    def create_column(group_index: int, metric_column: MetricColumn) -> DatasetColumn:
        shots = groups[group_index].first_run["shots"]
        return DatasetColumn(dataset_titles[group_index], shots, metric_column, is_grouped)

    cells = summarize_metrics(build_run_frame(groups), metrics)
    cells["column"] = list(map(create_column, cells["row"], cells["column"]))
    measured_blocks = _build_measured_blocks(groups, dataset_titles, cells)
    published_block = _build_published_block(groups, create_column, metrics)
    published_blocks = [published_block] if published_block else []
    blocks = merge_published(measured_blocks, published_blocks, published_position)

    columns = sorted(
        dict.fromkeys(cells["column"]),
        key=lambda column: dataset_titles.index(column.dataset_title),
    )
    notes = [STD_NOTE, *get_metric_notes([column.metric_column for column in columns])]
    if mean_columns := _list_mean_columns(columns, metrics, shots_vary):
        notes.append("Mean: the unweighted mean over the data sets, for rows that have all.")
    for row, (mean_column, averaged_columns) in product(chain(*blocks), mean_columns.items()):
        entries = [row.get(column.title) for column in averaged_columns]
        means = [entry.mean for entry in entries if isinstance(entry, Cell)]
        if len(means) == len(entries):
            row[mean_column.title] = Cell(fmean(means))
    columns += mean_columns
    if len(measured_blocks) > 1:
        notes.append(TRACKS_NOTE)
    for block, column in product(measured_blocks, columns):
        rank_cells(block, column.title, column.metric_column.lower_is_better)

    titles = ["Method", *(column.title for column in columns)]
    titles += [title for title in JOINED_COLUMNS if title != "Shots" or not shots_vary]
    column_groups = {
        column.title: (column.dataset_title, column.metric_column.title)
        for column in columns
        if is_grouped
    }
    caption = [", ".join(ALL_METRIC_TITLES[metric] for metric in metrics)]
    return Table(caption, titles, blocks, notes, " ".join(metrics), column_groups=column_groups)


def _get_dataset_titles(groups: Sequence[RunGroup], shots_vary: bool) -> list[str]:
    """Return each group's column title. A title that is in use gets the data hash appended."""
    titles_by_hash: dict[str, str] = {}
    for group in groups:
        dataset = group.first_run["dataset"]
        title = _format_title(dataset, group.first_run["shots"], shots_vary)
        if title in (*titles_by_hash.values(), *group.describe_row()) or dataset == MEAN_TITLE:
            title = f"{title} ({group.data_hash})"
        titles_by_hash.setdefault(group.data_hash, title)
    return [titles_by_hash[group.data_hash] for group in groups]


def _format_title(name: str, shots: int | str, shots_vary: bool) -> str:
    return f"{name}, {format_shot_count(shots)}" if shots_vary else name


def _list_mean_columns(
    columns: Sequence[DatasetColumn], metrics: Sequence[str], shots_vary: bool
) -> dict[DatasetColumn, list[DatasetColumn]]:
    """Map each mean column, of one shot count and metric, to the columns that it averages.

    A data set contributes the column of its unknown classes, or else the mean over its outlier
    sets, or else its only outlier set. One data set has no mean.
    """
    candidates = defaultdict(list)
    for column in columns:
        candidates[column.shots, column.metric_column.metric, column.dataset_title].append(column)
    averaged_columns = defaultdict(list)
    for (shots, metric, _), dataset_columns in candidates.items():
        by_source = {column.metric_column.outlier_set: column for column in dataset_columns}
        only_column = dataset_columns[0] if len(dataset_columns) == 1 else None
        averaged_columns[shots, metric].append(
            by_source.get(None) or by_source.get(OUTLIER_MEAN) or only_column
        )
    mean_columns = {}
    shot_counts = sorted({column.shots for column in columns}, key=get_sort_key)
    for shots, metric in product(shot_counts, metrics):
        members = averaged_columns[shots, metric]
        if len(members) > 1 and all(members):
            title = _format_title(MEAN_TITLE, shots, shots_vary)
            mean_column = DatasetColumn(title, shots, MetricColumn(metric), len(metrics) > 1)
            mean_columns[mean_column] = list(filter(None, members))
    return mean_columns


def _build_measured_blocks(
    groups: Sequence[RunGroup], dataset_titles: Sequence[str], cells: pd.DataFrame
) -> list[list[Row]]:
    """Merge the groups of equal track and label into one row. `cells["row"]` indexes `groups`."""
    descriptions = [group.describe_row() for group in groups]
    for description, dataset_title in zip(descriptions, dataset_titles, strict=True):
        if description["Partial"]:
            description["Partial"] = f"{dataset_title}: {description['Partial']}"
    last_positions: dict[tuple[str, ...], int] = defaultdict(int)
    for group in groups:
        last_positions[group.track] = max(last_positions[group.track], group.position)
    tracks = sorted(last_positions, key=lambda track: (last_positions[track], track))
    entries = pd.DataFrame(
        {
            "block": [tracks.index(group.track) for group in groups],
            "row": factorize_keys((group.track, group.format_label()) for group in groups),
            "position": [group.position for group in groups],
            "description": descriptions,
        }
    )
    cells = cells.assign(row=cells["row"].map(entries["row"]))
    row_cells = pivot_cells(cells.drop_duplicates(["row", "column"], keep="last"))
    entries = entries.sort_values("position", kind="stable")
    return [_merge_rows(block, row_cells) for _, block in entries.groupby("block")]


def _build_published_block(
    groups: Sequence[RunGroup],
    create_column: Callable[[int, MetricColumn], DatasetColumn],
    metrics: Sequence[str],
) -> list[Row]:
    """Return one row per published method and backbone, for the score rules that `groups` use."""
    row_keys = []
    records = []
    for group_index, group in enumerate(groups):
        rule = group.first_run["score"].upper()
        for row, metric in product(find_published_rows([group]), metrics):
            if ALL_METRIC_TITLES[metric] not in row or row["Score"] not in ("", rule):
                continue
            method = str(row["Method"]).partition(" (")[0]
            label = f"{method} ({row.get('Backbone', 'own model')})"
            row_keys.append((label, group.terms.get("TEST.SCORE")))
            description = PUBLISHED_BLANKS | {
                "Method": label,
                "Score": row["Score"] or "not stated",
            }
            column = create_column(group_index, MetricColumn(metric))
            records.append((description, column, row[ALL_METRIC_TITLES[metric]]))
    entries = pd.DataFrame(records, columns=["description", "column", "cell"])
    entries["row"] = factorize_keys(row_keys)
    return _merge_rows(entries, pivot_cells(entries.drop_duplicates(["row", "column"])))


def _merge_rows(entries: pd.DataFrame, row_cells: dict[int, Row]) -> list[Row]:
    """Return each row's cells, with the distinct texts of its `description`s joined by "; "."""
    rows = []
    for row_index, descriptions in entries.groupby("row", sort=False)["description"]:
        row: Row = {}
        for title in descriptions.iloc[0].keys() & {"Method", *JOINED_COLUMNS}:
            parts = "; ".join(description[title] for description in descriptions).split("; ")
            row[title] = "; ".join(filter(None, dict.fromkeys(parts)))
        rows.append(row | row_cells[row_index])
    return rows
