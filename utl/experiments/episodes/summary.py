"""The table of mean metrics over episodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from utl.encoders.backbone import Backbone
from utl.experiments.episodes.sampling import EpisodeSampler
from utl.experiments.metric_breakdown import MetricValues
from utl.experiments.results import describe_config
from utl.experiments.tables import published
from utl.experiments.tables.metric_columns import (
    METRIC_TITLES,
    MetricColumn,
    format_score_note,
    get_metric_notes,
)
from utl.experiments.tables.row_labels import format_label_terms, get_overrides
from utl.experiments.tables.table import Cell, Row, Table, make_latex_label
from utl.methods.meta_learning import WAY_COUNT
from utl.training.run_config import RunConfig

INTERVAL_NOTE = "Percentages: mean ± half the 95% interval over the episodes."


def compute_interval_half_width(values: Sequence[float]) -> float:
    """Return half the width of the 95% confidence interval of the mean of `values`."""
    return 1.96 * stdev(values) / math.sqrt(len(values))


def build_row(
    config: RunConfig, backbone: Backbone, dataset: str, episode_metrics: Sequence[MetricValues]
) -> Row:
    method_name = config.method.name
    description = describe_config(config, backbone, dataset, {})
    overrides = format_label_terms(
        get_overrides(description | {"method": method_name, "door": "episodes"})
    )
    kind = description["notes"].get("kind")
    row: Row = {
        "Method": f"{method_name} ({kind})" if kind else method_name,
        "Backbone": config.backbone,
        "Settings": ", ".join(overrides.values()),
        "Episodes": str(len(episode_metrics)),
        "Score": config.score_rule.upper(),
    }
    for name, title in METRIC_TITLES.items():
        values = [metrics[name] for metrics in episode_metrics]
        half_width = compute_interval_half_width(values) if len(values) > 1 else None
        row[title] = Cell(fmean(values), half_width)
    return row


def build_table(sampler: EpisodeSampler, rows: list[Row]) -> Table:
    """Return the table of the measured `rows`, followed by the matching published rows."""
    measured_methods = {(str(row["Method"]).split()[0], str(row["Backbone"])) for row in rows}
    published_rows = published.get_published_rows(
        f"{sampler.dataset} episodes", sampler.shots, measured_methods
    )
    dataset_cells: Row = {"Data set": sampler.dataset, "Shots": str(sampler.shots)}
    shared_columns = [*dataset_cells, "Backbone", "Episodes"]
    columns = ["Method", *shared_columns, "Settings", "Score", *METRIC_TITLES.values()]
    notes = [INTERVAL_NOTE, *get_metric_notes(list(map(MetricColumn, METRIC_TITLES)))]
    notes.append(format_score_note(str(row["Score"]) for row in rows))
    if sampler.base_classes:
        notes.append(
            f"{len(sampler.base_classes)} classes are reserved for meta-training. The episodes of "
            f"all methods are sampled from the other {len(sampler.classes)}."
        )
    if published_rows:
        notes.append(published.NOTE)
    label = make_latex_label("episodes", sampler.dataset, f"{sampler.shots}-shot")
    block = [dataset_cells | row for row in rows + published_rows]
    return Table([f"{WAY_COUNT}-way episodes"], columns, [block], notes, label, shared_columns)
