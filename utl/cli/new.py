"""`utl new`."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import click

from utl.cli.options import FILE_PATH
from utl.common.dynamic_import import is_user_file
from utl.common.errors import UTLError
from utl.common.files import write_atomically


@click.command()
@click.argument("name")
@click.option("--from", "original", default="utl", show_default=True, help="The method to copy.")
@click.option("-o", "--output", type=FILE_PATH, help="A new FILE.py.  [default: NAME.py]")
def new(name: str, original: str, output: Path | None) -> None:
    """Write an editable copy of a method's source, as a new method called NAME."""
    from utl.methods.source_copy import copy_method

    path = output or Path(name.lower().replace("-", "_").replace("+", "_plus") + ".py")
    file_argument = shlex.quote(str(path))
    copy = copy_method(name, original, file_argument)
    if path.suffix != ".py":
        raise UTLError(f"--output must end in .py, got {path}.")
    if os.path.lexists(path):
        raise UTLError(f"{path} exists. Remove it, or pass another --output.")
    if _is_library_module(path.stem) and not path.with_name("__init__.py").exists():
        raise UTLError(
            f"{path} would shadow the Python module '{path.stem}'. Pass another --output, such as "
            f"{path.with_stem(f'{path.stem}_method')}."
        )
    write_atomically(path, copy.source.encode())
    click.echo(
        f"Wrote {path}. Run it with --method {file_argument}, or in Dassl with --trainer "
        f"{file_argument}. Its config keys are TRAINER.{copy.trainer.upper()}.*."
    )


def _is_library_module(name: str) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    is_installed = spec and spec.origin and not is_user_file(Path(spec.origin))
    return name in sys.stdlib_module_names or bool(is_installed)
