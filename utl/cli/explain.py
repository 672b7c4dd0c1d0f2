"""`utl explain`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from utl.cli.options import DIRECTORY_PATH, device_option, names_option, outliers_option


@click.command()
@click.argument("run_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="Rows per word.")
@click.option("--method", help="FILE.py or MODULE, for a run of a method that is not installed.")
@click.option("--backbone", help="The run's weights file, if it has moved.")
@device_option
@click.option("--root", help="The run's data root, if it has moved.")
@click.option(
    "--data", "dataset", type=DIRECTORY_PATH, help="The run's image directory, if it has moved."
)
@click.option("--known", metavar="base|FILE", help="The run's DATASET.KNOWN, if it is not found.")
@names_option
@outliers_option
def explain(
    run_directory: Path,
    top: int,
    method: str | None,
    backbone: str | None,
    device: str | None,
    **data_options: Any,
) -> None:
    """Show the names, test images and tokens nearest to a run's learned prompts."""
    from utl.experiments.explaining.nearest_neighbors import (
        build_explanation_tables,
        check_explainable,
    )
    from utl.experiments.explaining.run_loader import (
        find_run,
        find_task,
        load_feature_extractor,
        load_run_model,
    )
    from utl.experiments.explaining.stored_run import read_stored_run, resolve_method
    from utl.experiments.tables.formatters import format_text

    directory = find_run(run_directory)
    result, state_dict, data_source = read_stored_run(directory)
    method_class = resolve_method(result, method)
    check_explainable(method_class)
    data_source = data_source or {"root": os.environ.get("DATA", "")}
    data_source |= {name: value for name, value in data_options.items() if value}
    task = find_task(result, data_source)
    feature_extractor = load_feature_extractor(
        result, method_class.patches, backbone, device or "auto"
    )
    model = load_run_model(directory, method_class, state_dict, task, feature_extractor)
    tables = build_explanation_tables(model, task, feature_extractor, top)
    click.echo("\n\n".join(map(format_text, tables)))
