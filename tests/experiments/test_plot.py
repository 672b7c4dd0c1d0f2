"""The grouping of rows into plot lines, and the legend."""

import pytest

from tests.conftest import assert_cli_error, invoke_cli
from tests.experiments.synthetic_results import (
    DEFAULTS,
    make_result,
    make_split_results,
    override_settings,
)
from utl.experiments.tables.curves import write_curves
from utl.experiments.tables.figure_layout import FigureOptions
from utl.experiments.tables.groups import group_runs
from utl.experiments.tables.plot import collect_panels, write_plot


def collect_lines(runs, key):
    """Return the points (x, mean) of each line, keyed by label."""
    (panel,) = collect_panels(group_runs(runs), key, ["oscr"]).values()
    return {label: [(x, cell.mean) for x, cell in line] for label, line in panel.items()}


def make_custom_result(value=80, **changes):
    return make_result(value, dataset="mine", **changes)


def test_line_joins_rows_that_differ_only_in_shots():
    runs = [
        make_custom_result(60, shots=1),
        make_custom_result(70, shots=4),
        make_custom_result(75, shots=4, settings=override_settings(LR=2)),
    ]
    assert collect_lines(runs, "shots") == {"utl": [(1, 60), (4, 70)], "utl, LR=2": [(4, 75)]}


def test_line_joins_the_values_of_one_key_and_labels_other_overrides():
    runs = [
        make_custom_result(
            70 + learning_rate, settings=override_settings(LR=learning_rate, MAX_EPOCH=3)
        )
        for learning_rate in (1, 2)
    ]
    runs += [
        make_custom_result(shots=4),
        make_custom_result(50, method="clip", augmentation="none"),
    ]
    assert collect_lines(runs, "OPTIM.LR") == {
        "utl, 4 shots": [(1, 80)],
        "utl, MAX_EPOCH=3, 16 shots": [(1, 71), (2, 72)],
        "clip, 16 shots": [(None, 50)],
    }


def test_points_with_different_splits_or_code_are_not_joined():
    runs = [
        make_custom_result(shots=1),
        make_custom_result(shots=4, split=1),
        *make_split_results([1, 3], dataset="mine", shots=8),
    ]
    assert list(collect_lines(runs, "shots")) == [
        "utl (1 of 2 splits [0])",
        "utl (1 of 2 splits [1])",
        "utl",
    ]
    assert (
        len(
            collect_lines(
                [make_custom_result(shots=1), make_custom_result(shots=4, code="edited")], "shots"
            )
        )
        == 2
    )


@pytest.mark.parametrize("option", ["plot", "curves"])
def test_coverage_of_a_whole_panel_is_in_its_title_and_not_in_the_legend(tmp_path, option):
    scores = {"labels": [0, -1], "predictions": [0, 0], "scores": {"msp": [1, 0]}}
    groups = group_runs(
        make_result(dataset=dataset, split_count=split_count, method="mine", scores=scores)
        for dataset, split_count in (("a", 1), ("b", 3))
    )
    path = tmp_path / "figure.svg"
    if option == "plot":
        write_plot(path, groups, "shots", ["oscr"], FigureOptions(width=10))
    else:
        write_curves(path, groups, FigureOptions(width=12))
    assert "b (1 of 3 splits [0])" in path.read_text()
    assert path.read_text().count("<!-- mine") == 1


def test_x_axis_accepts_backbone_and_num_known():
    runs = [
        make_custom_result(backbone=name, settings=DEFAULTS | {"WEIGHTS": name}) for name in "AB"
    ]
    assert collect_lines(runs, "MODEL.BACKBONE.NAME") == {"utl": [("A", 80), ("B", 80)]}
    runs = [make_result(dataset=f"mine-{count}known", classes=["a"] * count) for count in (2, 3)]
    assert collect_lines(runs, "DATASET.NUM_KNOWN") == {"utl": [(2, 80), (3, 80)]}


def test_plot_file_names_metric_settings_and_shared_values(run_bench, tmp_path):
    run_bench("--method", "coop", shots="1,2")
    output = tmp_path / "output"
    plot = tmp_path / "shots.svg"
    invoke_cli("compare", output, "--plot", plot, "--score", "mls", "--size", 30)  # no wrapping
    phrases = "digits: OSCR", "coop, MAX_EPOCH=3", "1 of 5 splits", "Score: MLS", "Backbone:"
    assert all(phrase in plot.read_text() for phrase in phrases)
    assert_cli_error(
        invoke_cli("compare", output, "--plot", plot, "--x", "size"), "OPTIM.MAX_EPOCH"
    )
    assert_cli_error(invoke_cli("compare", output, "--plot", plot, "--x", "name"), "OPTIM.NAME")


@pytest.mark.parametrize(
    "learning_rates", [(0, 0.001, 0.1), (1, 2), ("a long name", "another", "the third one")]
)
def test_every_value_has_a_tick_on_log_linear_and_categorical_axes(tmp_path, learning_rates):
    groups = group_runs(
        [
            make_custom_result(settings=override_settings(LR=learning_rate))
            for learning_rate in learning_rates
        ]
    )
    write_plot(tmp_path / "learning_rate.svg", groups, "lr", ["oscr"], FigureOptions())
    assert all(
        f"<!-- {learning_rate} -->" in (tmp_path / "learning_rate.svg").read_text()
        for learning_rate in learning_rates
    )
