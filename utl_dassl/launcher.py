"""`utl dassl`: run an unedited script of a checkout with the plugin registered."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from utl.common.dynamic_import import is_source
from utl.common.errors import UTLError
from utl_dassl import import_dassl, patch_clip


def check_script(script: Path) -> None:
    """Raise `UTLError` unless `script` exists and Dassl can be imported."""
    if not script.is_file():
        raise UTLError(f"{script} does not exist. Pass a CoOp checkout, which has a train.py.")
    import_dassl("dassl")


def prepare_checkout(checkout_directory: Path) -> None:
    """Prepare this process to import the modules of the checkout in `checkout_directory`."""
    import_dassl("dassl")
    sys.path.insert(0, str(checkout_directory.resolve()))
    import_dassl("dassl.engine")

    from utl_dassl.process_setup import prepare_process

    logging.getLogger("utl").handlers.clear()  # so that records are printed, and reach log.txt
    prepare_process()
    _disable_bytecode_until_build()
    if (checkout_directory / "clip" / "clip.py").is_file():
        importlib.import_module("clip")  # a script may call `clip.load` at module level
        patch_clip()


def launch_script(script: Path, flags: Sequence[str]) -> None:
    """Run `script` as `__main__`, with the command-line arguments `flags`."""
    check_script(script)
    prepare_checkout(script.parent)
    _patch_argument_help()
    sys.argv = [str(script), *_resolve_trainer_flag(flags)]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except (AssertionError, KeyError, ValueError) as error:
        raising_file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if raising_file.parent.name != "yacs":
            raise
        raise UTLError(f"Invalid Dassl config: {error.args[0]}") from error


def _disable_bytecode_until_build() -> None:
    """Write no __pycache__ into the checkout. Libraries that load later are cached as normal."""
    import dassl.engine

    original = dassl.engine.build_trainer
    was_disabled = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # spawned loader workers import the script again

    def build_trainer(cfg: Any) -> Any:
        sys.dont_write_bytecode = was_disabled
        return original(cfg)

    dassl.engine.build_trainer = build_trainer


def _patch_argument_help() -> None:
    """Escape a bare % in help strings. Python 3.14 rejects the one in CoOp's parse_test_res.py."""
    original = argparse.ArgumentParser.add_argument

    def add_argument(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> argparse.Action:
        if kwargs.get("help") and "%" in kwargs["help"]:
            kwargs["help"] = re.sub(r"%%|%(?!\()", "%%", kwargs["help"])
        return original(parser, *args, **kwargs)

    argparse.ArgumentParser.add_argument = add_argument  # type: ignore[assignment,method-assign]


def _resolve_trainer_flag(flags: Sequence[str]) -> list[str]:
    """If `--trainer` is a method's file or module, register it and substitute its trainer name."""
    from utl.methods import load_method, split_source
    from utl_dassl.registration import add_methods

    arguments = []
    for flag in flags:
        arguments += flag.split("=", 1) if flag.startswith("--trainer=") else [flag]
    for value_index, (flag, value) in enumerate(pairwise(arguments), start=1):
        is_class_name = value.isidentifier() and not value.islower()
        if flag == "--trainer" and not is_class_name and is_source(split_source(value)[0]):
            (method,) = add_methods(load_method(value, for_classifier=False))
            arguments[value_index] = method.trainer
    return arguments
