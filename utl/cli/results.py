"""`utl compare` and `utl export`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from utl.cli.options import (
    ALLOW_NEGATIVE_NUMBERS,
    FILE_PATH,
    SEED_RANGE,
    format_option,
    names_option,
    outliers_option,
    parse_shots,
    reject_unknown_options,
    resolve_benchmark,
    root_option,
)
from utl.common.errors import UTLError
from utl.metrics import METRICS

if TYPE_CHECKING:
    from utl.experiments.results import Result
    from utl.experiments.tables.groups import RunGroup

FIGURE_NAMES = ("plot", "curves", "histograms")


@click.command()
@click.argument(
    "directories",
    metavar="DIRECTORY...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option("--scores", type=FILE_PATH, multiple=True, help="Per-image scores from other code.")
@format_option
@click.option(
    "--metric",
    "metrics",
    type=click.Choice([*METRICS, "aupr", "fpr95_unknown_positive"], False),
    multiple=True,
    help="Show this metric for each data set. Repeatable. The last is OpenOOD's FPR95.",
)
@click.option(
    "--row",
    "row_specs",
    multiple=True,
    metavar="SELECTOR[:TITLE]",
    help="Show only these rows, in this order, as in 'utl, LR=0.01:Ours'. Repeatable.",
)
@click.option("--baseline", help="The row to subtract, such as 'coop, LR=0.01'.  [default: utl]")
@click.option("--score", "rule", help="One score rule: mls, energy, knn, mahalanobis...; or all.")
@click.option(
    "--group",
    "group_specs",
    multiple=True,
    metavar="NAME=SET,SET",
    help="Add the mean over these outlier sets.",
)
@click.option("--groups-only", is_flag=True, help="Of the outlier columns, only the groups' means.")
@click.option("--cost", is_flag=True, help="Time, parameters and memory, beside OSCR or --metric.")
@click.option("--by-class", is_flag=True, help="Per-class metrics instead of the summary.")
@click.option("--plot", type=FILE_PATH, help="Also plot each metric: .png, .pdf or .svg.")
@click.option(
    "--x", "x_name", metavar="KEY", help="The plot's x axis: shots, any key, or openness."
)
@click.option("--curves", type=FILE_PATH, help="Also plot the ROC and OSCR curves.")
@click.option(
    "--histograms", type=FILE_PATH, help="Also plot the scores of known and unknown images."
)
@click.option(
    "--size",
    metavar="WIDTH[xHEIGHT]",
    help="Of a figure, in inches or as 8x5cm.  [default: 3.25, or 6.875 for over four panels]",
)
@click.option("--title", help="Of a figure; '' for none.  [default: the values that rows share]")
@click.option("--xlabel", help="Of the first of --plot, --curves and --histograms.")
@click.option("--ylabel", help="Of the first of --plot, --curves and --histograms.")
@click.option(
    "--color", multiple=True, metavar="NAME=COLOR", help="Of a method or a row. Repeatable."
)
def compare(
    directories: tuple[Path, ...],
    scores: tuple[Path, ...],
    output_format: str,
    metrics: tuple[str, ...],
    row_specs: tuple[str, ...],
    baseline: str | None,
    rule: str | None,
    group_specs: tuple[str, ...],
    groups_only: bool,
    cost: bool,
    by_class: bool,
    x_name: str | None,
    **figure_arguments: Any,
) -> None:
    """Print one table of all runs under each DIRECTORY."""
    from utl.common.escaping import to_printable
    from utl.experiments.import_export import import_scores
    from utl.experiments.tables.comparison import (
        add_outlier_groups,
        get_published_position,
        render_groups,
        select_score_rule,
    )
    from utl.experiments.tables.groups import group_runs, list_missing_runs
    from utl.experiments.tables.row_selection import select_rows

    has_figures = any(figure_arguments[name] for name in FIGURE_NAMES)
    for name, value in figure_arguments.items():
        if value not in (None, ()) and not has_figures:
            raise UTLError(f"--{name} requires --plot, --curves or --histograms.")
    if x_name and not figure_arguments["plot"]:
        raise UTLError(f"--x {x_name} requires --plot FILE.")
    if by_class and (metrics or baseline or cost or group_specs or groups_only):
        raise UTLError(
            "--by-class cannot be combined with --metric, --baseline, --cost, --group or "
            "--groups-only."
        )
    if cost and baseline:
        raise UTLError(f"--cost and --baseline ({baseline}) are mutually exclusive. Pass one.")
    if rule and (by_class or (x_name or "").lower() == "openness"):
        raise UTLError(
            f"--score {rule} cannot be combined with --by-class or --x openness: those values are "
            "recorded only for a run's TEST.SCORE. Remove --score."
        )
    results = [
        *_read_directories(directories, allow_empty=bool(scores)),
        *map(import_scores, scores),
    ]
    if rule:
        results = select_score_rule(results, rule.lower())
    groups = group_runs(add_outlier_groups(results, group_specs, groups_only))
    x_key = ""
    if x_name:
        from utl.experiments.tables.plot import resolve_x_key

        x_key = resolve_x_key(x_name, groups)
    groups = select_rows(groups, row_specs, x_key)
    metrics = tuple(dict.fromkeys(metrics))
    table = render_groups(
        groups,
        output_format,
        baseline=baseline,
        metrics=metrics,
        by_class=by_class,
        cost=cost,
        published_position=get_published_position(row_specs),
    )
    if has_figures:
        _write_figures(groups, x_name or "shots", metrics, figure_arguments)
    click.echo(table)
    for line in list_missing_runs(groups):
        click.echo(to_printable(line), err=output_format != "text")


def _read_directories(directories: Sequence[Path], allow_empty: bool) -> list[Result]:
    """Return the results under `directories`. A run under two of them is read once."""
    from utl.common.escaping import to_printable
    from utl.experiments.results import read_results

    results, errors = read_results(*directories)
    for error in errors:
        click.echo(to_printable(f"Skipping a run: {error}"), err=True)
    run_directories = [Path(result["folder"]).resolve() for result in results]
    for directory in directories:
        real_path = directory.resolve()
        if not allow_empty and not any(path.is_relative_to(real_path) for path in run_directories):
            raise UTLError(
                f"There is no finished run under {directory}. Create one with utl bench."
            )
    return results


def _write_figures(
    groups: Sequence[RunGroup], x_name: str, metrics: Sequence[str], arguments: Mapping[str, Any]
) -> None:
    """Write each figure in `arguments`. --xlabel and --ylabel apply to the first only."""
    from utl.experiments.tables.curves import write_curves, write_histograms
    from utl.experiments.tables.figure_layout import FigureOptions, parse_colors, parse_size
    from utl.experiments.tables.plot import write_plot

    width, height = (None, None) if arguments["size"] is None else parse_size(arguments["size"])
    colors = parse_colors(arguments["color"], groups)
    shared_options = FigureOptions(width, height, arguments["title"], colors=colors)
    options = replace(shared_options, x_label=arguments["xlabel"], y_label=arguments["ylabel"])
    if path := arguments["plot"]:
        write_plot(path, groups, x_name, metrics, options)
        options = shared_options
    if path := arguments["curves"]:
        write_curves(path, groups, options)
        options = shared_options
    if path := arguments["histograms"]:
        write_histograms(path, groups, options)


@click.command(context_settings=ALLOW_NEGATIVE_NUMBERS)
@click.argument("dataset", metavar="DATASET|DIRECTORY")
@click.argument("shots")
@click.argument("overrides", nargs=-1, metavar="[DATASET.NUM_KNOWN N]")
@click.option("-o", "--output", type=FILE_PATH, required=True, help="The JSON file to write.")
@root_option
@names_option
@outliers_option
@click.option("--split", type=int, default=0, show_default=True)
@click.option("--seed", type=SEED_RANGE, default=1, show_default=True)
def export(
    dataset: str,
    shots: str,
    overrides: tuple[str, ...],
    output: Path,
    root: str,
    names: Path | None,
    outliers: tuple[Path, ...],
    split: int,
    seed: int,
) -> None:
    """Write a run's image lists as JSON, for other code to train and test on."""
    from utl.experiments.import_export import check_lists_file, export_lists

    reject_unknown_options("export", shots)
    benchmark = resolve_benchmark("export", dataset, names, outliers, overrides)
    shot_counts = parse_shots(shots)
    if len(shot_counts) > 1:
        raise UTLError(f"A list file holds one run: expected one number of shots, got '{shots}'.")
    check_lists_file(output)
    (task,) = benchmark.make_tasks(root, benchmark.choose_splits([split]), shot_counts, [seed])
    export_lists(task, output)
    click.echo(f"Wrote {len(task.train):,} shots and {len(task.test):,} test images to {output}")
