"""The `utl` command group. Results go to standard output, and progress to standard error."""

from __future__ import annotations

import ctypes
import io
import logging
import platform
import sys

import click
from PIL import Image

import utl
from utl.cli import classifier, experiments, explain, new, results, serve, web
from utl.cli.options import report_errors

MAX_IMAGE_PIXELS = 250_000_000
# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 2**30, M_MMAP_THRESHOLD: 2**25}


def configure_process() -> None:
    """Apply the process-wide settings that the library leaves to its caller."""
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    # By default glibc returns activation memory to the kernel after each layer, which takes up to
    # 30% of the run time.
    if platform.libc_ver()[0] == "glibc":
        for option, byte_count in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, byte_count)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(utl.__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Few-shot open-set recognition: classify the known classes, and reject the rest."""
    configure_process()
    context.with_resource(report_errors())
    logger = logging.getLogger("utl")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False
    logger.setLevel(logging.INFO)


for _module in (new, experiments, explain, classifier, results, serve, web):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            main.add_command(_command)
