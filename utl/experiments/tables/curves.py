"""ROC curves, OSCR curves and score histograms, from the per-image scores of runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from utl import metrics
from utl.experiments.predictions import Predictions
from utl.experiments.results import SCORES_FILE, SCORES_FORMAT, Result
from utl.experiments.tables.figure_layout import (
    FigureOptions,
    Panel,
    format_coverage_suffixes,
    get_shared_values,
    write_figure,
)
from utl.experiments.tables.groups import RunGroup, format_shot_count
from utl.experiments.tables.line_styles import LineStyle, get_line_styles

FPR_GRID = np.linspace(0, 1, 1001)  # the false-positive rates at which curves are averaged
Y_LABELS = {"ROC": "TPR (%)", "OSCR": "CCR (%)"}
KNOWN_SOURCE = "known classes"
UNKNOWN_SOURCE = "unknown classes"
MARKER_SPACING = 0.2  # along a curve, as a fraction of the panel's diagonal
HISTOGRAM_BIN_COUNT = 40


class ImageScores(NamedTuple):
    source: str  # of the unknown images: "unknown classes", or the name of an outlier set
    known: np.ndarray  # [known_images]
    is_correct: np.ndarray  # bool [known_images]
    unknown: np.ndarray  # [unknown_images]


def read_scores(run: Result) -> Iterator[ImageScores]:
    """Yield the primary scores behind the run's metrics, for each source of unknown images."""
    content = run.get("scores") or SCORES_FORMAT.read_json(Path(run["folder"], SCORES_FILE))
    predictions = Predictions.from_dict(content)
    labels = np.asarray(content["labels"])
    is_known = labels != metrics.UNKNOWN
    sources = np.full(len(labels), "", dtype=object)
    if "by_outlier_set" in run:  # outlier images follow the data set's test images
        outlier_start = sum(entry["images"] for entry in run["by_class"].values())
        sources[outlier_start:] = content["classes"][outlier_start:]
    for source in dict.fromkeys(sources[~is_known]):
        source_predictions = predictions.get_for_outlier_set(source)
        scores = np.asarray(source_predictions.scores[run["score"]])
        is_correct = np.equal(source_predictions.predicted_labels, labels)
        yield ImageScores(
            source or UNKNOWN_SOURCE,
            scores[is_known],
            is_correct[is_known],
            scores[~is_known & (sources == source)],
        )


def average_curves(group: RunGroup) -> dict[tuple[str, str], np.ndarray]:
    """Return the mean y at FPR_GRID by (source, "ROC" or "OSCR"). Splits have equal weight."""
    curves = defaultdict(list)
    for run in group.runs:
        for scores in read_scores(run):
            for curve_name, is_counted in (("ROC", np.True_), ("OSCR", scores.is_correct)):
                points = metrics.compute_roc_curve(scores.known, scores.unknown, is_counted)
                curves[scores.source, curve_name].append(np.interp(FPR_GRID, *points))
    seed_counts = Counter(run["split"] for run in group.runs)
    weights = [1 / seed_counts[run["split"]] for run in group.runs]
    return {key: np.average(rows, axis=0, weights=weights) for key, rows in curves.items()}


def write_curves(path: Path, groups: Sequence[RunGroup], options: FigureOptions) -> None:
    """Plot an ROC and an OSCR panel for each data set and source of unknown images."""
    shared_values = get_shared_values(groups)
    labels = []
    curves: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)
    dataset_titles = [_format_dataset_title(group, groups) for group in groups]
    suffixes = format_coverage_suffixes(groups, dataset_titles)
    for group, dataset_title, suffix in zip(groups, dataset_titles, suffixes, strict=True):
        label = group.format_label() + suffix.line_label
        if "Score" not in shared_values:
            label += f", {group.first_run['score'].upper()}"
        labels.append(label)
        for (source, curve_name), curve in average_curves(group).items():
            title = dataset_title + suffix.panel_title
            if "by_outlier_set" in group.first_run:
                title += f", {source}"
            curves[f"{title}: {curve_name}", curve_name][label] = curve
    styles = get_line_styles(groups, labels, options.colors)
    panels = [
        Panel(title, "FPR (%)", Y_LABELS[curve_name], partial(_draw_curves, lines, styles))
        for (title, curve_name), lines in curves.items()
    ]
    write_figure(path, panels, groups, options, list(styles))


def _draw_curves(
    curves: Mapping[str, np.ndarray], styles: Mapping[str, LineStyle], axes: Axes
) -> dict[str, Any]:
    axes.set(xlim=(-2, 100), ylim=(0, 102))
    handles = {}
    for index, (label, curve) in enumerate(curves.items()):
        spacing = (MARKER_SPACING * index / len(curves), MARKER_SPACING)  # staggered by line
        (handles[label],) = axes.plot(
            100 * FPR_GRID, 100 * curve, markevery=spacing, **styles[label]
        )
    return handles


def write_histograms(path: Path, groups: Sequence[RunGroup], options: FigureOptions) -> None:
    """Plot the scores of each group's first run, as the scale of scores differs between runs."""
    source_colors = {KNOWN_SOURCE: "C0", UNKNOWN_SOURCE: "C1"}
    panels = []
    for group in groups:
        run = min(group.runs, key=lambda run: (run["split"], run["seed"]))
        by_source = _read_histogram_scores(run)
        for source in by_source:
            source_colors.setdefault(source, f"C{len(source_colors)}")
        title = (
            f"{_format_dataset_title(group, groups)}, split {run['split']}, seed {run['seed']}: "
            f"{group.format_label()}"
        )
        draw = partial(_draw_histograms, by_source, source_colors)
        panels.append(Panel(title, run["score"].upper(), "images of the set (%)", draw))
    write_figure(path, panels, groups, options)


def _draw_histograms(
    by_source: Mapping[str, np.ndarray], colors: Mapping[str, str], axes: Axes
) -> dict[str, Any]:
    all_scores = np.concatenate(list(by_source.values()))
    edges = np.histogram_bin_edges(all_scores[np.isfinite(all_scores)], HISTOGRAM_BIN_COUNT)
    handles = {}
    for source, scores in by_source.items():
        percentages = 100 * np.histogram(scores.clip(edges[0], edges[-1]), edges)[0] / len(scores)
        handles[source] = axes.stairs(
            percentages, edges, fill=True, alpha=0.5, color=colors[source]
        )
    return handles


def _read_histogram_scores(run: Result) -> dict[str, np.ndarray]:
    """Return the scores by source of images. MSP log-probabilities become probabilities."""
    image_scores = list(read_scores(run))
    by_source = {KNOWN_SOURCE: image_scores[0].known}
    by_source |= {scores.source: scores.unknown for scores in image_scores}
    if run["score"] == "msp" and max(map(np.max, by_source.values())) <= 0:
        return {source: np.exp(scores) for source, scores in by_source.items()}
    return by_source


def _format_dataset_title(group: RunGroup, groups: Sequence[RunGroup]) -> str:
    """Return the data set's name, with the shots and the data hash if `groups` differ in them."""
    run = group.first_run
    title = run["dataset"]
    if len({other.first_run["shots"] for other in groups}) > 1:
        title += f", {format_shot_count(run['shots'])}"
    data_hashes = {
        other.data_hash
        for other in groups
        if (other.first_run["dataset"], other.first_run["shots"]) == (run["dataset"], run["shots"])
    }
    return f"{title} ({group.data_hash})" if len(data_hashes) > 1 else title
