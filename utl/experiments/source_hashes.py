"""Hashes of the source and data files that a run used, so that an edit invalidates the run."""

from __future__ import annotations

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from utl import vocabulary
from utl.common import csv_reader
from utl.common.dynamic_import import is_user_file
from utl.common.files import get_cache_directory, hash_file, hash_json
from utl.data import class_names
from utl.data.task import Task
from utl.experiments.engine_files import PACKAGE_ROOT, list_engine_files

HASH_LENGTH = 12
MAX_LISTED_CHANGES = 3
FRAMEWORK_PACKAGES = ("utl", "utl_dassl", "dassl")
METHOD_MODULE_PREFIX = "utl.methods."
# A file that these modules open for user code, such as a word list, is attributed to that code.
READER_MODULES = (vocabulary.__name__, csv_reader.__name__, class_names.__name__)
WRITE_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL

# A file's inode, size and times; a directory's entries; empty if the path does not exist.
type FileState = tuple[object, ...]
DIRECTORY_TAG = "folder"  # the first item of a directory's state; part of stored hashes

# For each user module: the files that it opened, with their state at the first access. The state
# is None if that access was a write, which makes the file an output.
_opened_files: dict[Path, dict[str, FileState | None]] = defaultdict(dict)


@dataclass(frozen=True)
class SourceHashes:
    """The hashes of the source files that a run is known to use before it starts."""

    file_hashes: Mapping[str, str]  # the hash of each file, by path
    user_files: Sequence[Path]  # the user's files among them

    @property
    def hash(self) -> str:
        """One hash of all contents. It does not depend on the paths."""
        return hash_json(sorted(self.file_hashes.values()), HASH_LENGTH)

    def collect_hashes(self) -> dict[str, str]:
        """Return the hashes of these files, and of every file that user code has read so far."""
        hashes = {}
        modules = list(self.user_files)
        for module in modules:  # the list grows by the modules that were imported at run time
            hashes[_format_path(module)] = _hash_path(module)
            imported_modules = set(_find_imported_files(module))
            for name, state in _opened_files[module].items():
                if state is None:
                    continue
                path = Path(name)
                is_unchanged = _get_file_state(path) == state
                hashes[_format_path(path)] = _hash_path(path) if is_unchanged else "edited"
                if name.endswith(".py"):
                    imported_modules.add(path.absolute())
            modules += imported_modules - set(modules)
        return hashes | dict(self.file_hashes)

    def find_changed_files(self, recorded: Mapping[str, str]) -> list[str]:
        """Return the paths whose current hash differs from the one that a run `recorded`."""
        if sorted(recorded.values()) == sorted(self.file_hashes.values()):
            return []  # the same contents, possibly at other paths
        current = {
            name: _hash_path(Path(name)) for name in recorded if name not in self.file_hashes
        }
        current |= self.file_hashes
        return [name for name in current if recorded.get(name) != current[name]]


def hash_source_files(
    *classes: type, include_engine: bool = True, include_plugin: bool = True
) -> SourceHashes:
    """Hash the files that define `classes`, the user modules that they import, and the engine.

    `include_plugin` makes `utl_dassl` part of the engine, for a run that Dassl executes.
    The result is cached, so an edit during a long job cannot relabel the code that is loaded.
    """
    return _hash_class_sources(classes, include_engine, include_plugin)


@cache
def _hash_class_sources(
    classes: tuple[type, ...], include_engine: bool, include_plugin: bool
) -> SourceHashes:
    user_files: list[Path] = []
    module_names = {base.__module__ for cls in classes for base in cls.__mro__}
    for module_name in module_names:
        package_name = module_name.partition(".")[0]
        if package_name in (*FRAMEWORK_PACKAGES, "torch", *sys.stdlib_module_names):
            continue
        # A class without a file, as in a notebook, gets a random path, so it is never reused.
        file = Path(getattr(sys.modules.get(module_name), "__file__", None) or os.urandom(8).hex())
        user_files.append(file)
        if not is_user_file(file):  # an installed package is hashed in full
            for directory in getattr(sys.modules[package_name], "__path__", ()):
                user_files += [
                    path for path in Path(directory).rglob("*.*") if path.suffix != ".pyc"
                ]
    for file in user_files:  # the list grows by the transitive imports
        user_files += set(_find_imported_files(file)) - set(user_files)
    hashes = {_format_path(file): _hash_path(file) for file in sorted(user_files)}
    if include_engine:
        method_modules = [
            name.removeprefix(METHOD_MODULE_PREFIX)
            for name in module_names
            if name.startswith(METHOD_MODULE_PREFIX)
        ]
        # A user's code may look up any method at run time.
        paths = list_engine_files(None if user_files else method_modules, include_plugin)
        hashes = {path: _hash_engine_file(path) for path in paths} | hashes
    return SourceHashes(hashes, user_files)


@cache
def _hash_engine_file(relative_path: str) -> str:
    return _hash_path(PACKAGE_ROOT / relative_path)


def describe_changes(paths: Sequence[str]) -> str:
    description = ", ".join(paths[:MAX_LISTED_CHANGES])
    if len(paths) > MAX_LISTED_CHANGES:
        description += f" and {len(paths) - MAX_LISTED_CHANGES} more files"
    return f"{description} changed"


def hash_task_inputs(task: Task) -> str:
    """Hash a task's fingerprint, its shot order, its class names and its unlabelled images."""
    images = [*(sample.image for sample in task.train), *task.unlabelled]
    image_keys = [image.key for image in images]
    return hash_json([task.fingerprint, image_keys, task.known, sorted(task.unknown)])


def track_opened_files() -> None:
    """Start a new record of the files that user code opens. Call it before importing that code."""
    _opened_files.clear()
    _install_audit_hook()


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_file_access)


def _record_file_access(event: str, arguments: tuple[Any, ...]) -> None:
    """Attribute an access to the innermost user module on the stack.

    It is ignored if a frame of UTL or Dassl is further in, unless that is in `READER_MODULES`.
    """
    if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
        return
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        module_name = str(frame.f_globals.get("__name__"))
        if _is_reader_module(module_name):
            continue
        is_import_search = event != "open" and "importlib" in module_name
        if is_import_search or module_name.partition(".")[0] in FRAMEWORK_PACKAGES:
            return
        if module_file := _to_user_file(frame.f_globals.get("__file__")):
            name = os.fsdecode(arguments[0] or ".")
            with suppress(ValueError):  # not a bytecode file
                name = source_from_cache(name)
            if _to_user_file(os.path.abspath(name)):
                is_write = event == "open" and arguments[2] & WRITE_FLAGS
                state = None if is_write else _get_file_state(name)
                _opened_files[module_file].setdefault(name, state)
            return


@cache
def _is_reader_module(module_name: str) -> bool:
    return any(f"{module_name}.".startswith(f"{reader}.") for reader in READER_MODULES)


@cache
def _to_user_file(name: str | None) -> Path | None:
    """Return `name` as a path, or None if it is a library's, the system's or in UTL's cache."""
    if not name or name.startswith(("/proc/", "/sys/")):
        return None
    path = Path(name)
    return path if is_user_file(path) and not path.is_relative_to(get_cache_directory()) else None


def _find_imported_files(file: Path) -> Iterator[Path]:
    """Yield the loaded user modules and the safetensors files that the source of `file` names.

    The audit hook misses both: Python opens no file for a module that is already loaded, and
    safetensors opens files in native code.
    """
    if file.suffix != ".py" or not file.is_file():
        return
    source = file.read_text("utf-8", "replace")
    if not source:
        return
    identifiers = {*re.findall(r"\w+", source), *file.parts} - {"__main__", *FRAMEWORK_PACKAGES}
    for module_name, module in list(sys.modules.items()):
        if identifiers.issuperset(module_name.split(".")) and (
            module_file := _to_user_file(vars(module).get("__file__"))
        ):
            yield module_file
    for name in re.findall(r"""["']([^"'\n]+\.safetensors)["']""", source):
        yield from filter(Path.is_file, (Path(name), file.parent / name))


def _format_path(path: Path) -> str:
    """Return `path` in POSIX form, relative to the working directory if it is inside it."""
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def _get_file_state(path: str | Path) -> FileState:
    if os.path.isdir(path):
        return (DIRECTORY_TAG, *sorted(os.listdir(path)))
    if not os.path.isfile(path):
        return ()
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_path(path: Path) -> str:
    return _hash_path_in_state(path, _get_file_state(path))


@cache
def _hash_path_in_state(path: Path, state: FileState) -> str:
    if not state:
        return f"no {path.name}"
    if state[0] == DIRECTORY_TAG:
        return hash_json(state, HASH_LENGTH)
    return hash_file(path)[:HASH_LENGTH]
