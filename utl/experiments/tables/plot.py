"""Plots of each metric against the shots or a config key, and of macro-F1 against openness."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.experiments.results import Result
from utl.experiments.tables.aggregation import (
    average_over_splits,
    build_run_frame,
    drop_incomplete_columns,
    melt_values,
    summarize_metrics,
)
from utl.experiments.tables.figure_layout import (
    FigureOptions,
    Panel,
    format_coverage_suffixes,
    get_shared_values,
    write_figure,
)
from utl.experiments.tables.groups import RunGroup, format_shot_count, get_sort_key
from utl.experiments.tables.line_styles import LineStyle, get_line_styles
from utl.experiments.tables.row_labels import BACKBONE_KEY, NUM_KNOWN_KEY, flatten_config
from utl.experiments.tables.table import Cell

X_ALIASES = {"shots": "shots", "dataset.num_shots": "shots", "openness": "openness"}
TRAINING_KEY_PREFIXES = ("OPTIM.", "DATALOADER.", "INPUT.")
MAX_TICK_COUNT = 12

type Line = list[tuple[Any, Cell]]  # (x, y); x is None if the method does not use the key


class PanelKey(NamedTuple):
    dataset: str
    metric_title: str


def write_plot(
    path: Path,
    groups: Sequence[RunGroup],
    x_name: str,
    metrics: Sequence[str],
    options: FigureOptions,
) -> None:
    """Plot `metrics` (default: all) against `x_name`: "shots", "openness" or a config key."""
    x_key = resolve_x_key(x_name, groups)
    if not (lines_by_panel := collect_panels(groups, x_key, metrics)):
        raise UTLError(
            f"--plot: the runs did not record the values for --x {x_name}. Rerun them with "
            "utl bench, or change --x or --metric."
        )
    styles = get_line_styles(groups, _format_line_labels(groups, x_key), options.colors)
    x_label = "openness (%)" if x_key == "openness" else x_name
    metrics_vary = len({key.metric_title for key in lines_by_panel}) > 1
    panels = []
    for (dataset, metric_title), lines in lines_by_panel.items():
        draw = partial(_draw_lines, lines=lines, styles=styles, tick_values=x_key != "openness")
        if metrics_vary:
            panels.append(Panel(f"{dataset}: {metric_title} (%)", x_label, "", draw))
        else:
            panels.append(Panel(dataset, x_label, f"{metric_title} (%)", draw))
    write_figure(path, panels, groups, options, list(styles))


def resolve_x_key(x_name: str, groups: Sequence[RunGroup]) -> str:
    """Return the only config key that ends in `x_name`. Keys in row labels take precedence."""
    if alias := X_ALIASES.get(x_name.lower()):
        return alias
    suffix = BACKBONE_KEY if x_name.lower() == "backbone" else x_name
    label_keys = {key for group in groups for key in group.terms if "." in key}
    all_keys = {key for group in groups for key in flatten_config(group.first_run)}
    matches = {key for key in all_keys if f".{key}".upper().endswith(f".{suffix}".upper())}
    matches = matches & label_keys or matches
    if len(matches) != 1:
        choices = ", ".join(sorted(matches) or ["shots", "openness", *sorted(label_keys)])
        raise UTLError(
            f"--x {x_name} matches {len(matches)} keys, expected 1. Choose from: {choices}."
        )
    return matches.pop()


def collect_panels(
    groups: Sequence[RunGroup], x_key: str, metrics: Sequence[str] = ()
) -> dict[PanelKey, dict[str, Line]]:
    """Return the points of each line. A line joins the groups that differ only in `x_key`."""
    runs = build_run_frame(groups)
    if x_key == "openness":
        values = melt_values(runs, map(_extract_macro_f1, runs["result"]))
        cells = average_over_splits(drop_incomplete_columns(values, runs))
    else:
        cells = summarize_metrics(runs, metrics)
    labels = _format_line_labels(groups, x_key)
    dataset_names = _get_dataset_names(groups, x_key)
    suffixes = format_coverage_suffixes(groups, dataset_names)
    panels: dict[PanelKey, dict[str, Line]] = defaultdict(lambda: defaultdict(list))
    for row, group_cells in cells.groupby("row"):
        run = groups[row].first_run
        label = labels[row]
        dataset = dataset_names[row] + suffixes[row].panel_title
        for column, cell in zip(group_cells["column"], group_cells["cell"], strict=True):
            if x_key == "openness":
                openness = run["by_openness"][column]["openness"]
                panels[PanelKey(dataset, "macro-F1")][label].append((openness, cell))
            else:
                panels[PanelKey(dataset, column.title)][label].append((_get_x(run, x_key), cell))
    return panels


def _get_dataset_names(groups: Sequence[RunGroup], x_key: str) -> list[str]:
    """Return the name of each group's data set, without a class count that is on the x axis."""
    names = [group.first_run["dataset"] for group in groups]
    return [re.sub(r"-\d+known$", "", name) for name in names] if x_key == NUM_KNOWN_KEY else names


def _extract_macro_f1(run: Result) -> dict[int, float]:
    """Return macro-F1 by the index of the openness step."""
    return {index: step["macro_f1"] for index, step in enumerate(run.get("by_openness", ()))}


def _format_line_labels(groups: Sequence[RunGroup], x_key: str) -> list[str]:
    """Return each group's label without `x_key`, and with what the figure's titles omit."""
    excluded_keys = [x_key, f"{x_key}_SHA256"]
    if x_key == BACKBONE_KEY:
        excluded_keys.append("WEIGHTS")
    shared_values = get_shared_values(groups)
    suffixes = format_coverage_suffixes(groups, _get_dataset_names(groups, x_key))
    labels = []
    for group, suffix in zip(groups, suffixes, strict=True):
        label = group.format_label(*excluded_keys)
        if x_key != "shots" and "Shots" not in shared_values:
            label += f", {format_shot_count(group.first_run['shots'])}"
        labels.append(label + suffix.line_label)
    return labels


def _get_x(run: Result, x_key: str) -> Any:
    if x_key == "shots":
        return run["shots"]
    if run["augmentation"] == "none" and x_key.startswith(TRAINING_KEY_PREFIXES):
        return None  # the method does not train
    return flatten_config(run).get(x_key)


def _draw_lines(
    axes: Axes, lines: Mapping[str, Line], styles: Mapping[str, LineStyle], tick_values: bool
) -> dict[str, Any]:
    """Draw `lines`, and return their legend handles. A line without x values is horizontal."""
    positions = _configure_x_axis(axes, lines, tick_values)
    handles = {}
    for label, line in lines.items():
        first_x, first_cell = line[0]
        if first_x is None:
            style: LineStyle = styles[label] | {"marker": ""}
            if style["linestyle"] == "-":
                style["linestyle"] = "--"
            handles[label] = axes.axhline(first_cell.mean, **style)
        else:
            points = sorted((positions[str(x)], cell.mean, cell.error_bar or 0) for x, cell in line)
            handles[label] = axes.errorbar(*np.transpose(points), elinewidth=0.5, **styles[label])[
                0
            ]
    return handles


def _configure_x_axis(axes: Axes, lines: Mapping[str, Line], tick_values: bool) -> dict[str, float]:
    """Return the position of each `str(x)`. Non-numeric values are evenly spaced.

    With `tick_values`, put a tick at each value, and use a log scale if they span a factor of 16.
    """
    distinct = {str(x): x for line in lines.values() for x, _ in line if x is not None}
    values = sorted(distinct.values(), key=get_sort_key)
    is_numeric = all(type(value) in (int, float) for value in values)
    positions = values if is_numeric else list(range(len(values)))
    positive = [value for value in values if is_numeric and value > 0]
    if tick_values and positive and positive[-1] >= 16 * positive[0]:
        axes.set_xscale("symlog", linthresh=positive[0], subs=[1])  # unlike "log", it includes 0
    if tick_values and (not is_numeric or len(values) <= MAX_TICK_COUNT):
        texts = [f"{value:g}" if is_numeric else to_printable(value) for value in values]
        axes.set_xticks(positions, texts)
    return dict(zip(map(str, values), positions, strict=True))
