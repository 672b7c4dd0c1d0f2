"""Errors for a checkout's code that looks like the selected trainer, but would not run."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from utl.common.dynamic_import import is_user_file
from utl.common.errors import UTLError
from utl.methods.base import Method
from utl_dassl.trainer import MethodTrainer


def reject_ignored_code(trainer_class: type[MethodTrainer]) -> None:
    """Raise if the user has another definition of `trainer_class` or of its method."""
    _reject_unregistered_method(trainer_class)
    _reject_unimported_copy(trainer_class)


def _reject_unregistered_method(trainer_class: type[MethodTrainer]) -> None:
    """Find an imported copy of a file in utl/methods/, which defines a model but no trainer."""
    method = trainer_class.method
    for candidate in _iter_subclasses(Method):
        module = sys.modules.get(candidate.__module__)
        file = getattr(module, "__file__", None)
        if (
            vars(candidate).get("trainer") == trainer_class.__name__
            and not issubclass(method, candidate)
            and file
            and is_user_file(Path(file))
        ):
            raise UTLError(
                f"--trainer {trainer_class.__name__} would run {method.__module__}, and ignore "
                f"the method {candidate.__name__} in {file}. Give that method its own `name` and "
                f"`trainer`, and run it with: utl dassl train.py --trainer {file}\n"
                f"`utl new NAME --from {method.name}` writes such a file."
            )


def _reject_unimported_copy(trainer_class: type[MethodTrainer]) -> None:
    """Find an edited copy of the installed trainer's file, which the script does not import."""
    script = Path(sys.argv[0])
    if not trainer_class.__module__.startswith("utl_dassl.") or script.suffix != ".py":
        return
    installed_path = Path(inspect.getfile(trainer_class))
    path = script.parent / "trainers" / installed_path.name
    if not path.is_file():
        return
    source = path.read_text("utf-8", "replace")
    defines_trainer = re.search(rf"^class {trainer_class.__name__}\b", source, re.MULTILINE)
    if defines_trainer and source != installed_path.read_text("utf-8"):
        raise UTLError(
            f"--trainer {trainer_class.__name__} would run the installed trainer, and ignore "
            f"{path}, which differs from it. Add `import trainers.{path.stem}` to the imports of "
            f"{script}, or remove the file."
        )


def _iter_subclasses(cls: type[Method]) -> Iterator[type[Method]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)
