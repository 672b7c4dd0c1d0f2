"""The options that the classifier's commands share."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from utl.classifier.model import Model

PATH = click.Path(path_type=Path)
SOURCE_METAVAR = "DIRECTORY|FILE.csv"


def _validate_finite(
    _context: click.Context, _option: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"Expected a finite number, got {value}.")
    return value


def _parse_columns(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> list[str]:
    names = [name.strip() for name in text.split(",")] if text else []
    if len(names) not in (0, 2, 3) or not all(names):
        raise click.BadParameter(f"Expected the column names PATH,LABEL[,GROUP], got '{text}'.")
    return names


columns_option = click.option(
    "--columns",
    callback=_parse_columns,
    metavar="PATH,LABEL[,GROUP]",
    help="The column names of a CSV manifest.",
)
copies_option = click.option(
    "--copies",
    type=click.Choice(["near", "exact"]),
    help="With exact, only identical files count as duplicates.  [default: near]",
)
skip_broken_option = click.option("--skip-broken", is_flag=True, help="Skip unreadable files.")


def add_model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the argument and the options of `load_model_from_options`, except --device."""
    options = [
        click.option(
            "--threshold",
            type=float,
            callback=_validate_finite,
            help="The lowest accepted score.  [default: the model's]",
        ),
        click.option("--backbone", help="The model's weights, if they have moved."),
        click.option("--method", help="The model's method, if it is a FILE.py or a module."),
    ]
    for option in reversed(options):
        command = option(command)
    return click.argument("model_file", metavar="MODEL", type=PATH)(command)


def load_model_from_options(
    model_file: Path,
    threshold: float | None,
    backbone: str | None,
    method: str | None,
    device: str | None,
) -> Model:
    from utl.classifier.serialization import load_model

    model = load_model(model_file, backbone, device or "auto", method)
    return model if threshold is None else model.with_threshold(threshold)
