"""The color and marker of a method, which depend on its name alone, and the dashes of its lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from utl.common.files import hash_json
from utl.experiments.tables.groups import RunGroup

# The most frequently compared methods have the most distinct colors.
METHOD_COLORS = {
    "utl": "#1f77b4",
    "utl+": "#ff7f0e",
    "coop": "#2ca02c",
    "clip": "#7f7f7f",
    "prototypes": "#9467bd",
    "prototypes+": "#8c564b",
    "mcm": "#17becf",
    "cocoop": "#bcbd22",
    "locoop": "#004400",
    "neglabel": "#0000aa",
    "tip-adapter": "#ff88ff",
    "tip-adapter-f": "#333355",
    "linear-mls": "#bb4477",
    "gl-mcm": "#dd00ff",
    "negprompt": "#2255ff",
    "id-like": "#00dd00",
    "adaneg": "#550088",
    "clip-pe": "#99aaff",
    "arpl": "#007755",
    "arpl-cs": "#990099",
    "rpl": "#33dd99",
    "cpn": "#ff6688",
    "pmal": "#887700",
    "lmc": "#553300",
    "m-tuning": "#99bb99",
    "oslo": "#ddaabb",
    "gel": "#5544bb",
    "seman-g": "#bb66ff",
}
# For any other method, by the hash of its name. No built-in method has one of these.
OTHER_COLORS = ("#d62728", "#e6009e", "#000000", "#7a00e6", "#800040", "#b8860b")
MARKERS = "osD^v<>PX*h"  # the count is coprime with that of OTHER_COLORS
DASH_PATTERNS = ((), (1, 1), (4, 1, 1, 1), (7, 2), (1, 2.5), (4, 1, 1, 1, 1, 1), (3, 3))

type LineStyle = dict[str, Any]  # keyword arguments of Matplotlib's `Line2D`


def list_color_names(group: RunGroup) -> list[str]:
    """Return the names by which --color selects `group`, the most specific first."""
    return [group.format_label(), group.terms["method"], group.first_run["method"]]


def get_line_styles(
    groups: Sequence[RunGroup], labels: Sequence[str], color_overrides: Mapping[str, str]
) -> dict[str, LineStyle]:
    """Return the style of the line `labels[i]` of each `groups[i]`, in the order of --row.

    Lines of equal color differ in dashes and marker.
    """
    color_counts: Counter[str] = Counter()
    styles = {}
    for group, label in sorted(zip(groups, labels, strict=True), key=lambda pair: pair[0].position):
        if label in styles:
            continue
        method = group.first_run["method"]
        if method in METHOD_COLORS:
            method_index = list(METHOD_COLORS).index(method)
        else:
            method_index = int(hash_json(method, 8), 16)
        color = METHOD_COLORS.get(method, OTHER_COLORS[method_index % len(OTHER_COLORS)])
        color = next(filter(None, map(color_overrides.get, list_color_names(group))), color)
        repeat_index = color_counts[color]
        color_counts[color] += 1
        dashes = DASH_PATTERNS[repeat_index % len(DASH_PATTERNS)]
        styles[label] = {
            "color": color,
            "linestyle": (0, dashes) if dashes else "-",
            "marker": MARKERS[(method_index + repeat_index) % len(MARKERS)],
        }
    return styles
