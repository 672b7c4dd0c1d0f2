"""The charts of an evaluation, as PNG data."""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from utl.classifier.evaluation.evaluator import Evaluation, Reliability
from utl.metrics import compute_roc_curve

KNOWN_COLOR = "#2a6fb0"
UNKNOWN_COLOR = "#d9730d"
REFERENCE_COLOR = "#222222"


def draw_charts(evaluation: Evaluation) -> dict[str, bytes]:
    """Return the PNG data of each chart, by title."""
    is_known = evaluation.samples.is_known
    known_scores = evaluation.samples.scores[is_known].numpy()
    unknown_scores = evaluation.samples.scores[~is_known].numpy()
    score_data = (known_scores, unknown_scores, evaluation.threshold)
    charts = {"Scores": _render_chart(_plot_histograms, *score_data)}
    if len(known_scores) and len(unknown_scores):
        is_correct = evaluation.is_correct[is_known].numpy()
        for title, is_counted, axis_label in [
            ("ROC curve", np.ones_like(is_correct), "accepted"),
            ("OSCR curve", is_correct, "accepted and correct"),
        ]:
            charts[title] = _render_chart(_plot_curve, *score_data, is_counted, axis_label)
    if reliability := evaluation.compute_reliability():
        charts["Reliability"] = _render_chart(_plot_reliability, reliability)
    return charts


def _render_chart(plot: Callable[..., None], *data: object) -> bytes:
    figure = Figure(figsize=(3.2, 2.9), dpi=170, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes, *data)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _plot_curve(
    axes: Axes,
    known_scores: np.ndarray,
    unknown_scores: np.ndarray,
    threshold: float,
    is_counted: np.ndarray,
    axis_label: str,
) -> None:
    """Plot the acceptance rate of the known samples with `is_counted` against the FPR."""
    fprs, tprs = compute_roc_curve(known_scores, unknown_scores, is_counted)
    axes.plot(100 * fprs, 100 * tprs, color=KNOWN_COLOR)
    fpr = np.mean(unknown_scores >= threshold)
    tpr = np.mean(is_counted & (known_scores >= threshold))
    axes.plot(100 * fpr, 100 * tpr, "o", color=REFERENCE_COLOR, label="threshold")
    axes.set(xlabel="unknown, accepted (%)", ylabel=f"known, {axis_label} (%)", ylim=(0, 102))
    axes.legend(fontsize=8, loc="lower right")


def _plot_reliability(axes: Axes, reliability: Reliability) -> None:
    diagonal = [0, 100]
    axes.plot(diagonal, diagonal, "--", color=REFERENCE_COLOR, linewidth=1, label="calibrated")
    axes.scatter(
        reliability.confidence,
        reliability.accuracy,
        s=10 + 150 * reliability.image_counts / reliability.image_counts.sum(),
        color=KNOWN_COLOR,
        clip_on=False,
        label=f"calibration error {reliability.error:.1f} points",
    )
    axes.set(xlabel="top probability (%)", ylabel="known, correct (%)")
    axes.set(xlim=(0, 102), ylim=(0, 102))
    axes.legend(fontsize=8, loc="lower right")


def _plot_histograms(
    axes: Axes, known_scores: np.ndarray, unknown_scores: np.ndarray, threshold: float
) -> None:
    bins = np.histogram_bin_edges(np.r_[known_scores, unknown_scores], bins=30).tolist()
    for scores, color, label in (
        (known_scores, KNOWN_COLOR, "known"),
        (unknown_scores, UNKNOWN_COLOR, "unknown"),
    ):
        if len(scores):
            axes.hist(scores, bins, color=color, alpha=0.6, label=label)
    axes.axvline(threshold, color=REFERENCE_COLOR, linestyle="--", label="threshold")
    axes.set(xlabel="score", ylabel="images")
    axes.legend(frameon=False, fontsize=8)
