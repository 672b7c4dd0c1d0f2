"""`utl fit`, `update` and `calibrate`, which write a model file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from utl.cli.options import FILE_PATH, SEED_RANGE, device_option, get_backbone_overrides
from utl.common.escaping import to_printable

if TYPE_CHECKING:
    from utl.classifier.fitting.pipeline import FitResult

CONFIG_KEY_PATTERN = re.compile(r"[A-Z_]+|(?i:[a-z]+(\.\w+)*\.(?!csv$|tsv$|txt$)\w+)")

output_option = click.option(
    "-o", "--output", type=FILE_PATH, required=True, help="The model file to write."
)
names_option = click.option(
    "--names", type=FILE_PATH, help="A file with two columns: directory and class name."
)
false_accept_option = click.option(
    "--false-accept",
    type=float,
    metavar="RATE",
    help="Raise the threshold until it accepts only this fraction of reject images.",
)


def _parse_levels(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise click.BadParameter(f"Expected LOW,HIGH, such as 0,4095, got '{text}'.") from None
    return low, high


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar=f"{SOURCE_METAVAR}... [KEY VALUE]...")
@output_option
@click.option("--keep", type=float, help="The fraction of known images to accept.  [default: 0.95]")
@click.option("--reject", type=PATH, multiple=True, metavar="DIRECTORY", help="Images to reject.")
@click.option(
    "--unlabelled",
    type=PATH,
    multiple=True,
    metavar="DIRECTORY",
    help="An unlabelled pool of known and unknown images from the deployment domain.",
)
@false_accept_option
@names_option
@click.option("--method", default="utl+", show_default=True, help="A name, FILE.py or module.")
@click.option(
    "--backbone",
    help="As for utl bench.  [default: SigLIP2-B/16+DINOv2-B/14, or ViT-B/16 for CLIP's methods]",
)
@device_option
@click.option("--precision", help="auto (the default), float32, tf32, bfloat16 or int8.")
@click.option("--seed", type=SEED_RANGE, default=1, show_default=True)
@click.option("--report", type=FILE_PATH, help="Also write the label issues to this HTML file.")
@copies_option
@click.option(
    "--levels",
    callback=_parse_levels,
    metavar="LOW,HIGH",
    help="The intensity range of 16-bit images.  [default: their 0.1 and 99.9 percentiles]",
)
@click.option(
    "--crop",
    metavar="XMIN,YMIN,XMAX,YMAX",
    help="Use only this region of every image without a box, also in predictions.",
)
@columns_option
@skip_broken_option
def fit(
    arguments: tuple[str, ...],
    output: Path,
    reject: tuple[Path, ...],
    unlabelled: tuple[Path, ...],
    names: Path | None,
    method: str,
    report: Path | None,
    columns: list[str],
    copies: str | None,
    **options: Any,
) -> None:
    """Fit a classifier on DIRECTORY/<class>/, with a threshold for unknown images.

    A CSV manifest has the columns path and label, and optionally group.
    """
    from utl.classifier.fitting.config import FitConfig, FitOptions
    from utl.classifier.fitting.pipeline import fit_model
    from utl.classifier.inputs.training_inputs import TrainingInputs
    from utl.classifier.serialization import check_replaceable
    from utl.training.overrides import parse_key_value_pairs

    check_replaceable(output)
    if report:
        from utl.classifier.report import check_report_path

        check_report_path(report)
    sources, key_value_pairs = _split_arguments(arguments)
    model_flags = {name: options.pop(name) for name in ("backbone", "device", "precision")}
    overrides = parse_key_value_pairs([*get_backbone_overrides(model_flags), *key_value_pairs])
    fit_options = FitOptions(**options, copies=copies or "near", overrides=overrides)
    config = FitConfig.from_options(method, fit_options)
    inputs = TrainingInputs.from_paths(sources, names, reject, unlabelled, columns)
    _save_fit_result(fit_model(inputs, config), output, report)


def _save_fit_result(result: FitResult, output: Path, report: Path | None = None) -> None:
    """Write the model and the report, and print the summary."""
    from utl.classifier.console_output import (
        format_fit_summary,
        format_label_issues,
        format_unknown_summary,
    )
    from utl.classifier.serialization import save_model

    model, label_issues, pool = result
    save_model(model, output)
    click.echo(format_fit_summary(model))
    if len(pool):
        is_unknown = [
            prediction.label is None for prediction in model.predict_features(pool.features)
        ]
        click.echo(format_unknown_summary(is_unknown, model.metadata.keep, "unlabelled images"))
    if label_issues:
        click.echo(f"\n{format_label_issues(label_issues)}\n")
    if report:
        from utl.classifier.report import write_report

        write_report(report, f"Possible label issues of {output.name}", model, label_issues)
        click.echo(f"Wrote {to_printable(report)}")
    click.echo(f"Saved {to_printable(output)}")


def _split_arguments(arguments: Sequence[str]) -> tuple[list[Path], Sequence[str]]:
    """Return the sources and the KEY VALUE pairs, which start at the first key that is no path."""
    for index, argument in enumerate(arguments):
        if index and CONFIG_KEY_PATTERN.fullmatch(argument) and not os.path.exists(argument):
            return list(map(Path, arguments[:index])), arguments[index:]
    return list(map(Path, arguments)), ()


@click.command()
@add_model_options
@click.argument("sources", nargs=-1, metavar=f"[{SOURCE_METAVAR}]...", type=PATH)
@output_option
@click.option("--remove", multiple=True, metavar="LABEL", help="A class to remove. Repeatable.")
@names_option
@columns_option
@skip_broken_option
@device_option
def update(
    sources: tuple[Path, ...],
    output: Path,
    remove: tuple[str, ...],
    names: Path | None,
    columns: list[str],
    skip_broken: bool,
    **load_options: Any,
) -> None:
    """Add images or classes to a model, or remove classes, without its original images.

    The sources are as for utl fit. The result is a new fit, with the model's options.
    """
    if not sources and not remove:
        raise click.UsageError("Pass a directory or a CSV manifest to add, or --remove LABEL.")

    from utl.classifier.fitting.update import update_model
    from utl.classifier.inputs.update_inputs import read_additions
    from utl.classifier.serialization import check_replaceable

    check_replaceable(output)
    threshold = load_options.pop("threshold")  # applies to the result
    model = load_model_from_options(threshold=None, **load_options)
    additions = read_additions(model.metadata, sources, names, columns)
    result = update_model(model, additions, remove, skip_broken)
    if threshold is not None:
        result = result._replace(model=result.model.with_threshold(threshold))
    _save_fit_result(result, output)


@click.command()
@add_model_options
@click.argument("source", metavar=SOURCE_METAVAR, type=PATH)
@output_option
@click.option("--keep", type=float, help="The fraction to accept.  [default: the model's]")
@click.option(
    "--reject",
    type=PATH,
    multiple=True,
    metavar="DIRECTORY",
    help="Unknown images of the same domain, which measure the false-accept rate.",
)
@false_accept_option
@columns_option
@skip_broken_option
@device_option
def calibrate(
    source: Path,
    output: Path,
    keep: float | None,
    reject: tuple[Path, ...],
    false_accept: float | None,
    columns: list[str],
    skip_broken: bool,
    **load_options: Any,
) -> None:
    """Set a model's threshold from known images, such as those of a new camera.

    Every image must be of a known class, and every class needs images. Labels are optional.
    --keep 0.95 needs at least 19 images, and 100 are recommended.
    """
    from utl.classifier.console_output import format_calibration_summary
    from utl.classifier.evaluation.calibration_inputs import read_calibration_samples
    from utl.classifier.fitting.recalibration import recalibrate_model
    from utl.classifier.inputs.validation import find_images
    from utl.classifier.serialization import check_replaceable, save_model

    check_replaceable(output)
    old_model = load_model_from_options(**load_options)
    rejects = [image for path in reject for image in find_images(path)]
    samples = read_calibration_samples(old_model.metadata, source, columns, rejects)
    result = recalibrate_model(old_model, samples, keep, false_accept, skip_broken)
    save_model(result.model, output)
    click.echo(format_calibration_summary(result, old_model.metadata.threshold))
    click.echo(f"Saved {to_printable(output)}")
