"""`utl onnx`."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path
from typing import Any

import click

from utl.cli.classifier.options import add_model_options, load_model_from_options
from utl.cli.options import FILE_PATH
from utl.common.escaping import to_printable
from utl.common.optional_dependencies import require_extra


@click.command()
@add_model_options
@click.option("-o", "--output", type=FILE_PATH, required=True, help="The ONNX file to write.")
@click.option("--int8", is_flag=True, help="About a quarter of the size. A few predictions change.")
@click.option("--fixed-size", is_flag=True, help="Leave the resizing to the client.")
def onnx(output: Path, int8: bool, fixed_size: bool, **load_options: Any) -> None:
    """Export a model to one ONNX file, which maps pixels to a prediction."""
    require_extra("onnx", "utl onnx")

    from utl.classifier.export.onnx_export import export_onnx

    model = load_model_from_options(**load_options, device="cpu")
    click.echo("Exporting", err=True)
    # The exporter's warnings are not actionable, and `export_onnx` verifies the result.
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        export_onnx(model, output, int8, fixed_size)
    megabytes = output.stat().st_size / 1e6
    match = "approximately match" if int8 else "match"
    click.echo(
        f"Wrote {to_printable(output)} ({megabytes:,.0f} MB). Its outputs {match} the model's."
    )
