"""The size, labels, panel grid and legend of a figure. Text has its printed size, 7 or 8 points."""

from __future__ import annotations

import io
import logging
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, to_hex
from matplotlib.figure import Figure, SubFigure

from utl.common.errors import UTLError, make_choice_error
from utl.common.escaping import to_printable
from utl.common.files import write_atomically
from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.line_styles import list_color_names

FILE_SUFFIXES = (".png", ".pdf", ".svg")
# Lengths are in inches. The two widths are CVPR's.
COLUMN_WIDTH = 3.25
PAGE_WIDTH = 6.875
MAX_COLUMN_PANELS = 4  # more panels default to PAGE_WIDTH
MIN_PANEL_WIDTH = 1.6
PANEL_HEIGHT = 1.55
MIN_AXES_LENGTH = 0.5  # a smaller plot area is illegible
MAX_LENGTH = 30
LINE_HEIGHT = 0.135  # of text
CHARACTERS_PER_INCH = 15  # at 7 to 8 points
LEGEND_HANDLE_WIDTH = 0.45
MARGIN = 0.05
UNITS_PER_INCH = {"": 1, "in": 1, "cm": 2.54, "mm": 25.4, "pt": 72.27}
SIZE_PATTERN = re.compile(r"(\d*\.?\d+) *(?:[x×] *(\d*\.?\d+) *)?(in|cm|mm|pt|)")  # noqa: RUF001
RC_PARAMS: Any = {
    "text.parse_math": False,  # a `$` in a user's label must not start math mode
    "pdf.fonttype": 42,  # conferences reject Type 3 fonts
    "savefig.bbox": "standard",  # keeps the size exact
    "savefig.dpi": 300,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titlepad": 3,
    "axes.labelsize": 8,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "figure.titlesize": 7,
    "figure.labelsize": 8,
    "legend.fontsize": 7,
    "legend.columnspacing": 1,
    "legend.handlelength": 2.5,
    "legend.labelspacing": 0.3,
    "legend.borderpad": 0,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FigureOptions:
    """The user's choices for a figure. None selects the default, and "" omits a text."""

    width: float | None = None
    height: float | None = None
    title: str | None = None
    x_label: str | None = None
    y_label: str | None = None
    colors: Mapping[str, str] = field(default_factory=dict)  # from `parse_colors`


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    draw: Callable[[Axes], Mapping[str, Any]]  # returns the legend's handles by label


class CoverageSuffixes(NamedTuple):
    panel_title: str
    line_label: str


def parse_size(text: str) -> tuple[float, float | None]:
    """Return the width and the optional height in inches, from `WIDTH[xHEIGHT][UNIT]`."""
    if match := SIZE_PATTERN.fullmatch(text.strip().lower()):
        lengths = [float(part) / UNITS_PER_INCH[match[3]] for part in match.groups()[:2] if part]
        if all(1 <= length <= MAX_LENGTH for length in lengths):
            return lengths[0], lengths[1] if len(lengths) > 1 else None
    raise UTLError(
        f"--size expects WIDTH or WIDTHxHEIGHT of 1 to {MAX_LENGTH} inches, such as 3.25x2 or "
        f"8.3x5cm, got '{text}'."
    )


def parse_colors(specs: Sequence[str], groups: Sequence[RunGroup]) -> dict[str, str]:
    """Return the colors in `specs`, each `NAME=COLOR`, by row label, title or method name."""
    names = [name for group in groups for name in list_color_names(group)]
    colors = {}
    for spec in specs:
        name, _, color = map(str.strip, spec.rpartition("="))
        if not is_color_like(color):
            raise UTLError(f"--color expects NAME=COLOR, such as utl=red or #d62728, got '{spec}'.")
        if name not in names:
            raise make_choice_error("--color name", name, dict.fromkeys(names))
        colors[name] = to_hex(color)
    return colors


def get_shared_values(groups: Sequence[RunGroup]) -> dict[str, str]:
    """Return the values that are equal in all `groups`, and so appear in the figure's title."""
    descriptions = [group.describe_row() for group in groups]
    return {
        column: str(descriptions[0][column])
        for column in ("Shots", "Backbone", "Score", "Partial")
        if len({description[column] for description in descriptions}) == 1
    }


def format_coverage_suffixes(
    groups: Sequence[RunGroup], panel_names: Sequence[str]
) -> list[CoverageSuffixes]:
    """Return the texts that name the partial coverage of each `groups[i]`, in `panel_names[i]`.

    Coverage that a panel's groups share goes in its title, so that a method has one legend entry
    for all panels. Coverage that all groups share is in the figure's title instead.
    """
    is_in_figure_title = "Partial" in get_shared_values(groups)
    coverages = [group.partial_coverage for group in groups]
    coverage_counts = Counter(name for name, _ in set(zip(panel_names, coverages, strict=True)))
    suffixes = []
    for name, coverage in zip(panel_names, coverages, strict=True):
        text = f" ({coverage})" if coverage and not is_in_figure_title else ""
        is_shared = coverage_counts[name] == 1
        suffixes.append(CoverageSuffixes(text, "") if is_shared else CoverageSuffixes("", text))
    return suffixes


def write_figure(
    path: Path,
    panels: Sequence[Panel],
    groups: Sequence[RunGroup],
    options: FigureOptions,
    labels: Sequence[str] = (),
) -> None:
    """Write `panels` in a grid above one legend. `labels` gives the order of the legend."""
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise make_choice_error("plot file suffix", path.suffix, FILE_SUFFIXES)
    shared_values = get_shared_values(groups)
    title = "   ".join(f"{column}: {value}" for column, value in shared_values.items() if value)
    content = io.BytesIO()
    with rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("error", "constrained_layout not applied")
        figure = _draw_figure(panels, _get_text(options.title, title), labels, options)
        try:
            _rotate_overlapping_ticks(figure)
            figure.savefig(content, format=path.suffix[1:].lower())
        except UserWarning as error:
            width, height = figure.get_size_inches()
            raise UTLError(
                f"{path}: {len(panels)} panels and the legend do not fit in {width:g}x{height:g} "
                "inches. Increase --size, or select fewer with --metric and --row."
            ) from error
    write_atomically(path, content.getvalue())
    if min(figure.axes[0].bbox.size) < MIN_AXES_LENGTH * figure.dpi:
        message = "The %d panels of %s are under %g inches. Increase --size, or plot fewer."
        logger.warning(message, len(panels), path, MIN_AXES_LENGTH)


def _get_text(override: str | None, default: str) -> str:
    return default if override is None else override


def _wrap_text(text: str, width: float) -> str:
    max_length = max(8, int(CHARACTERS_PER_INCH * width))
    return textwrap.fill(to_printable(text), max_length, break_on_hyphens=False)


def _choose_grid(panel_count: int, width: float, height: float | None) -> tuple[int, int]:
    """Return the row and column counts. With a fixed `height`, they give the largest panels."""

    def get_panel_side(row_count: int) -> float:
        return min(width / math.ceil(panel_count / row_count), (height or 0) / row_count)

    if height:
        row_count = max(range(1, panel_count + 1), key=get_panel_side)
    else:
        row_count = math.ceil(panel_count / max(1, int(width / MIN_PANEL_WIDTH)))
    return row_count, math.ceil(panel_count / row_count)


def _draw_figure(
    panels: Sequence[Panel], title: str, labels: Sequence[str], options: FigureOptions
) -> Figure:
    width = options.width or (COLUMN_WIDTH if len(panels) <= MAX_COLUMN_PANELS else PAGE_WIDTH)
    row_count, column_count = _choose_grid(len(panels), width, options.height)
    figure = Figure(figsize=(width, width), layout="constrained")  # the height is set last
    grid = figure.add_subfigure(figure.add_gridspec()[0])  # its labels stay clear of the legend
    handles: dict[str, Any] = dict.fromkeys(labels)
    for index, panel in enumerate(panels, 1):
        axes = grid.add_subplot(row_count, column_count, index)
        axes.set_title(_wrap_text(panel.title, width / column_count - 0.15))
        axes.grid(alpha=0.25, linewidth=0.5)
        axes.tick_params(length=2, width=0.6, pad=2)
        handles |= panel.draw(axes)
    _set_axis_labels(grid, panels, options, width)
    title = _wrap_text(title, width)
    if title:
        grid.suptitle(title)
    handles = {label: handle for label, handle in handles.items() if handle is not None}
    legend_height = _add_legend(figure, handles)

    title_line_count = max(axes.get_title().count("\n") for axes in grid.axes)
    line_count = len(title.splitlines()) + row_count * title_line_count + 1
    panel_height = PANEL_HEIGHT * (1.2 if len(panels) == 1 else 1)
    height = options.height or row_count * panel_height + line_count * LINE_HEIGHT + legend_height
    figure.set_size_inches(width, height)
    return figure


def _rotate_overlapping_ticks(figure: Figure) -> None:
    figure.draw_without_rendering()  # applies the layout
    for axes in figure.axes:
        boxes = [label.get_window_extent().padded(1) for label in axes.get_xticklabels()]
        if any(left.overlaps(right) for left, right in pairwise(boxes)):
            axes.tick_params("x", labelrotation=90)


def _set_axis_labels(
    grid: SubFigure, panels: Sequence[Panel], options: FigureOptions, width: float
) -> None:
    """Label each panel's axes. A label that several panels all share appears once."""
    x_labels = [_get_text(options.x_label, panel.x_label) for panel in panels]
    y_labels = [_get_text(options.y_label, panel.y_label) for panel in panels]
    for texts, set_label, set_shared_label in (
        (x_labels, Axes.set_xlabel, grid.supxlabel),
        (y_labels, Axes.set_ylabel, grid.supylabel),
    ):
        if len(panels) == 1 or len(set(texts)) > 1:
            for axes, text in zip(grid.axes, texts, strict=True):
                set_label(axes, _wrap_text(text, width - 0.5))
        elif texts[0]:
            set_shared_label(_wrap_text(texts[0], width))


def _add_legend(figure: Figure, handles: Mapping[str, Any]) -> float:
    """Add the legend below the panels, in as many columns as fit. Return its height in inches."""
    width = figure.get_figwidth()
    texts = [_wrap_text(label, width - LEGEND_HANDLE_WIDTH) for label in handles]
    column_count = min(len(texts), int(width / LEGEND_HANDLE_WIDTH))
    while True:
        legend = figure.legend(
            handles.values(), texts, ncols=column_count, frameon=False, loc="outside lower center"
        )
        box = legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
        if box.width <= width - 2 * MARGIN or column_count == 1:
            return box.height
        legend.remove()
        column_count -= 1
