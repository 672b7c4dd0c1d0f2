"""`utl predict`."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from utl.cli.classifier.options import (
    PATH,
    add_model_options,
    columns_option,
    load_model_from_options,
)
from utl.cli.options import device_option
from utl.common.errors import UTLError
from utl.common.escaping import to_printable

if TYPE_CHECKING:
    from utl.classifier.sorting.sorter import Sorter


@click.command()
@add_model_options
@click.argument("paths", nargs=-1, required=True, type=PATH)
@click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table"
)
@click.option(
    "--top", type=click.IntRange(1), metavar="K", help="Add the K most probable known classes."
)
@click.option(
    "--sort-into",
    type=PATH,
    metavar="DIRECTORY",
    help="Copy each image to the subdirectory for its prediction.",
)
@click.option("--adapt", is_flag=True, help="Use the inputs as an unlabelled pool, for this call.")
@click.option("--fast", is_flag=True, help="Use int8, and skip the second encoder when confident.")
@columns_option
@device_option
def predict(
    paths: tuple[Path, ...],
    output_format: str,
    top: int | None,
    sort_into: Path | None,
    adapt: bool,
    fast: bool,
    columns: list[str],
    **load_options: Any,
) -> None:
    """Predict the class of each image in PATHS, or "unknown".

    PATHS are images, directories and manifests. A manifest may list boxes.
    """
    from utl.classifier.cascade import quantize_backbone
    from utl.classifier.console_output import PredictionWriter, format_unknown_summary
    from utl.classifier.inputs.validation import find_images_in_paths
    from utl.classifier.sorting.sorter import Sorter
    from utl.common.progress import track_progress
    from utl.images.image_ref import group_by_frame

    if adapt and load_options["threshold"] is not None:
        raise UTLError(
            "--adapt and --threshold are mutually exclusive, because --adapt changes the scores. "
            "Pass one."
        )
    model = load_model_from_options(**load_options)
    top_k = top or 0
    if top_k:
        model.get_logit_factor()  # raises before any output if the model has no probabilities
    images, errors = find_images_in_paths(paths, columns)
    images = model.prepare_images(group_by_frame(images))
    sorter = Sorter(model, sort_into, images) if sort_into else None
    if adapt:
        from utl.classifier.fitting.adaptation import adapt_and_predict

        if fast:  # adaptation trains on the features of both encoders, so there is no cascade
            model = replace(model, backbone=quantize_backbone(model.backbone))
        model, results = adapt_and_predict(model, images, top_k)
    else:
        extractor = model.build_fast_extractor(encode_unknowns=bool(sorter)) if fast else None
        results = model.predict_images(images, top_k, extractor)

    has_boxes = any(image.box for image in images)
    writer = PredictionWriter(model, top_k, partial(click.echo, nl=False), has_boxes)
    open_output = {"table": writer.open_table, "csv": writer.open_csv, "json": writer.open_json}
    # Rows that stream to a terminal replace the progress bar.
    is_streaming = output_format != "table" and sys.stdout.isatty()
    is_unknown = []
    try:
        with open_output[output_format]() as write_prediction:
            for result in track_progress(
                results, "Predicting", len(images), "image", disable=is_streaming
            ):
                if isinstance(result, UTLError):
                    errors.append(result)
                    continue
                write_prediction(result.image, result.prediction)
                is_unknown.append(result.prediction.label is None)
                if sorter:
                    sorter.add_prediction(result)
    finally:
        for error in errors:
            lines = map(to_printable, str(error).split("\n  "))  # a summary, and its items
            click.echo("Error: " + "\n  ".join(lines), err=True)
    if sorter:
        sorter.flush_unknowns()
        _print_sorting_summary(sorter)
    if is_unknown and any(map(Path.is_dir, paths)):
        click.echo(format_unknown_summary(is_unknown, model.metadata.keep), err=True)
    if errors:
        raise SystemExit(1)


def _print_sorting_summary(sorter: Sorter) -> None:
    from utl.classifier.console_output import format_table

    counts = sorted(sorter.copy_counts.items())
    rows = [[sorter.output_directory / name, count] for name, count in counts]
    click.echo(f"\n{format_table(rows, ['Directory', 'Copied'], text_column_count=1)}", err=True)
    if any("(guess " in name for name in sorter.copy_counts):
        click.echo("A guessed name is unverified. Check it, and rename the directory.", err=True)
    if sorter.skipped_count:
        click.echo(f"Skipped as already sorted or as rejects: {sorter.skipped_count}", err=True)
