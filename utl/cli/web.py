"""`utl review`, and the options that it shares with `utl serve`."""

from __future__ import annotations

import threading
import webbrowser
from pathlib import Path
from typing import Any

import click

from utl.cli.classifier import PATH, add_model_options, columns_option, load_model_from_options
from utl.cli.options import FILE_PATH, device_option
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.optional_dependencies import require_extra

REVIEW_PORT = 8765
PORT_RANGE = click.IntRange(0, 65535)

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
)


@click.command()
@add_model_options
@click.argument("paths", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", type=FILE_PATH, required=True, help="The CSV file of decisions.")
@host_option
@click.option(
    "--port", type=PORT_RANGE, help=f"[default: {REVIEW_PORT}, or a free port if that is in use]"
)
@click.option("--no-browser", is_flag=True, help="Only print the page's URL.")
@columns_option
@device_option
def review(
    paths: tuple[Path, ...],
    output: Path,
    host: str,
    port: int | None,
    no_browser: bool,
    columns: list[str],
    threshold: float | None,
    **load_options: Any,
) -> None:
    """Review a model's uncertain predictions for the images in PATHS, correct them, and refit.

    PATHS are images, directories and manifests. Include the training images to see those with
    suspect labels.
    """
    require_extra("web", "utl review")

    from utl.classifier.inputs.validation import find_images
    from utl.web.annotations import AnnotationFile
    from utl.web.review_app import create_review_app
    from utl.web.review_session import ReviewSession
    from utl.web.server import create_listener, get_url, run_server

    annotations = AnnotationFile(output)
    images = [image for path in paths for image in find_images(path, columns)]
    try:
        listener = create_listener(host, REVIEW_PORT if port is None else port)
    except UTLError:
        if port is not None:
            raise
        listener = create_listener(host, 0)
    with listener:
        model = load_model_from_options(threshold=None, **load_options)
        session = ReviewSession(model, load_options["model_file"], annotations, threshold)
        url = get_url(listener)
        with run_server(create_review_app(session, host), listener):
            click.echo(f"Review at {url}/")
            click.echo(f"Decisions are saved to {to_printable(output)}. Press Ctrl-C to stop.")
            if not no_browser:  # in a thread, since a terminal browser would block
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            session.load_images(images, [path for path in paths if path.is_dir()])
            while True:
                session.run_next_job()
