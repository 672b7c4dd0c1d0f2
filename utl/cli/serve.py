"""`utl serve`."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path
from typing import Any

import click

from utl.cli.classifier import add_model_options, load_model_from_options
from utl.cli.options import device_option
from utl.cli.web import PORT_RANGE, host_option
from utl.common.optional_dependencies import require_extra

SERVE_PORT = 8000


@click.command()
@add_model_options
@host_option
@click.option(
    "--port", type=PORT_RANGE, default=SERVE_PORT, show_default=True, help="0 selects a free port."
)
@click.option("--fast", is_flag=True, help="Use int8, and skip the second encoder when confident.")
@device_option
def serve(model_file: Path, host: str, port: int, fast: bool, **load_options: Any) -> None:
    """Serve POST /predict, which takes one image and predicts like utl predict."""
    require_extra("web", "utl serve")

    from utl.web.serve_app import create_serve_app
    from utl.web.server import create_listener, get_url, run_server

    with create_listener(host, port) as listener:
        model = load_model_from_options(model_file, **load_options)
        with model_file.open("rb") as file:
            model_hash = hashlib.file_digest(file, "sha256").hexdigest()
        with run_server(create_serve_app(model, model_hash, host, fast), listener):
            click.echo(f"Serving at {get_url(listener)}/predict\nPress Ctrl-C to stop.")
            while True:
                time.sleep(3600)
