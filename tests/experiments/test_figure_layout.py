"""The size, labels and colors of figures."""

from itertools import combinations

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from tests.conftest import assert_cli_error, invoke_cli
from tests.experiments.synthetic_results import DEFAULTS, make_result, write_results
from utl.experiments.tables.figure_layout import parse_size
from utl.experiments.tables.groups import group_runs
from utl.experiments.tables.line_styles import METHOD_COLORS, OTHER_COLORS, get_line_styles

KEY = "TRAINER.MINE.ENTROPY_WEIGHT"
DEFAULTS_FIELD = {"method": DEFAULTS | {KEY: 1}, "benchmark": {}}
RESULTS = [
    make_result(
        80 + weight, method="mine", settings=DEFAULTS | {KEY: weight}, defaults=DEFAULTS_FIELD
    )
    for weight in (0.001, 0.01, 0.1, 1, 10)
]
RESULTS += [make_result(70, method="coop"), make_result(75)]


@pytest.fixture
def plot(tmp_path, monkeypatch):
    """Return a function that runs `utl compare --plot`, and returns its outcome and figure."""
    figures = []
    save_figure = Figure.savefig

    def record_figure(figure, *args, **kwargs):
        figures.append(figure)
        save_figure(figure, *args, **kwargs)

    def run_command(*options):
        outcome = invoke_cli(
            "compare",
            write_results(tmp_path, RESULTS),
            "--plot",
            tmp_path / "plot.png",
            "--x",
            "ENTROPY_WEIGHT",
            *options,
        )
        return outcome, figures[-1] if figures else None

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return run_command


def get_legend_colors(figure):
    (legend,) = figure.legends
    entries = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): handle.get_color() for text, handle in entries}


def list_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_default_figure_fits_a_column_with_legible_disjoint_labels(plot):
    _, figure = plot()
    assert figure.get_figwidth() == 3.25
    assert list_texts(figure).count("ENTROPY_WEIGHT") == 1
    assert KEY not in list_texts(figure)
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 7
    figure.draw_without_rendering()
    artists = [*figure.legends, *figure.subfigs[0].texts, *(axes.title for axes in figure.axes)]
    artists += [label for axes in figure.axes for label in axes.get_xticklabels()]
    boxes = [artist.get_window_extent() for artist in artists]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_figure_has_the_requested_size_and_labels(plot, tmp_path):
    _, figure = plot(
        "--metric", "oscr", "--size", "3x2", "--xlabel", "λ $", "--ylabel", "Area", "--title", ""
    )
    with Image.open(tmp_path / "plot.png") as image:
        assert image.size == (900, 600)
    (axes,) = figure.axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("λ $", "Area")
    assert not any("Backbone" in text for text in list_texts(figure))


def test_method_keeps_its_color_under_any_selection_and_title(plot):
    colors = get_legend_colors(plot("--metric", "oscr")[1])
    assert len(set(colors.values())) == 3
    _, figure = plot("--metric", "oscr", "--row", "utl", "--row", "mine:Ours")
    assert list(get_legend_colors(figure).items()) == [
        ("utl", colors["utl"]),
        ("Ours", colors["mine"]),
    ]
    assert max(len(line.get_xdata()) for line in figure.axes[0].lines) == 5  # the whole sweep
    _, figure = plot("--metric", "oscr", "--row", "mine:Ours", "--color", "Ours=blue")
    assert get_legend_colors(figure) == {"Ours": "#0000ff"}


def test_methods_differ_in_color_and_their_variants_in_dashes_and_marker():
    all_colors = [*METHOD_COLORS.values(), *OTHER_COLORS]
    assert len(set(all_colors)) == len(all_colors)
    groups = group_runs(RESULTS[:5])
    styles = get_line_styles(groups, [group.format_label() for group in groups], {}).values()
    counts = [len({style[name] for style in styles}) for name in ("color", "linestyle", "marker")]
    assert counts == [1, 5, 5]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3.25", (3.25, None)), (" 3 X 2in", (3, 2)), ("7.62x5.08cm", (3, 2)), ("72.27pt", (1, None))],
)
def test_size_is_converted_to_inches(text, expected):
    assert parse_size(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "fragments"),
    [
        (["--size", "800x600"], ["--size", "800x600"]),
        (["--size", "3,25"], ["--size", "3,25"]),
        (["--size", "1x1"], ["--size", "1x1"]),
        (["--color", "utl=bleu"], ["--color", "bleu"]),
        (["--color", "clip=red"], ["--color", "clip", "coop"]),
    ],
)
def test_invalid_figure_option_raises(plot, tmp_path, options, fragments):
    assert_cli_error(plot(*options)[0], *fragments)
    assert not (tmp_path / "plot.png").exists()


def test_figure_option_requires_a_figure(tmp_path):
    assert_cli_error(invoke_cli("compare", tmp_path, "--size", 3), "--size", "--plot")
