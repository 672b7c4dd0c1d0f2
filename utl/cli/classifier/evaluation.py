"""`utl evaluate`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from utl.cli.classifier.options import (
    PATH,
    SOURCE_METAVAR,
    add_model_options,
    columns_option,
    copies_option,
    load_model_from_options,
    skip_broken_option,
)
from utl.cli.options import FILE_PATH, device_option
from utl.common.escaping import to_printable


@click.command()
@add_model_options
@click.argument("source", metavar=SOURCE_METAVAR, type=PATH)
@click.option("--format", "output_format", type=click.Choice(["table", "json"]), default="table")
@click.option("--report", type=FILE_PATH, help="Also write charts and errors to this HTML file.")
@click.option(
    "--unknown",
    multiple=True,
    metavar="NAME",
    help="A directory or label of unknown images. Repeatable.",
)
@copies_option
@columns_option
@skip_broken_option
@device_option
def evaluate(
    source: Path,
    output_format: str,
    report: Path | None,
    unknown: tuple[str, ...],
    copies: str | None,
    columns: list[str],
    skip_broken: bool,
    **load_options: Any,
) -> None:
    """Evaluate a model on DIRECTORY/<class>/. A directory of no known class is unknown."""
    from utl.classifier.console_output import format_evaluation
    from utl.classifier.evaluation.evaluator import METRIC_TITLES, evaluate_model

    if report:
        from utl.classifier.report import check_report_path, write_report

        check_report_path(report)
    model = load_model_from_options(**load_options)
    evaluation = evaluate_model(model, source, columns, unknown, copies, skip_broken)
    if output_format == "json":
        click.echo(json.dumps(evaluation.to_dict(), indent=1))
    else:
        click.echo(format_evaluation(evaluation, METRIC_TITLES))
    if report:
        title = f"{load_options['model_file'].name} on {source.resolve().name}"
        write_report(report, title, model, evaluation.find_errors(), evaluation)
        click.echo(f"Wrote {to_printable(report)}", err=True)
