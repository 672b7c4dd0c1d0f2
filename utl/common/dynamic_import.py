"""Importing a user's files and modules, once per process, with their sibling modules."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from utl.common.errors import UTLError
from utl.common.files import hash_json

# The import root of each user module that has been imported.
_import_roots: WeakKeyDictionary[ModuleType, Path] = WeakKeyDictionary()


def import_sources(sources: Sequence[str]) -> dict[str, ModuleType]:
    """Import each FILE.py or module name in `sources`. Names that match no module are omitted.

    A module may be installed, or be in the working directory.
    """
    return {source: _import_source(source) for source in sources if is_source(source)}


def is_source(name: str) -> bool:
    """Return whether `name` is a FILE.py, or a module whose top-level package can be found."""
    if name.endswith(".py"):
        return True
    package = name.partition(".")[0]
    if not package.isidentifier():
        return False
    spec = PathFinder.find_spec(package, [str(Path.cwd())]) or importlib.util.find_spec(package)
    return spec is not None and (spec.has_location or package != name)


def is_user_file(file: Path) -> bool:
    """Return whether `file` is outside the standard library, site-packages and UTL."""
    library_roots = Path(traceback.__file__).parent, Path(__file__).parents[1]
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not is_installed and not any(map(file.is_relative_to, library_roots))


def _find_import_root(source: str) -> Path:
    """Return the `sys.path` entry for `source`: its directory, or the parent of its package."""
    if not source.endswith(".py"):
        return Path.cwd()
    file = Path(source).expanduser().resolve()
    if not file.is_file():
        raise UTLError(f"There is no file {source}. Check the path.")
    root = file.parent
    while root.name.isidentifier() and (root / "__init__.py").is_file():
        root = root.parent
    return root


def _import_source(source: str) -> ModuleType:
    """Import `source` with its root first in `sys.path`. The root stays last, for lazy imports."""
    root = _find_import_root(source)
    _check_name_conflicts(root)
    previous_modules = set(sys.modules)
    previous_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # cached bytecode can outlive an edit within the same second
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        if source.endswith(".py"):
            return _import_file(source, root)
        return importlib.import_module(source)
    except Exception as error:
        location = _format_location(error, root)
        raise UTLError(
            f"Cannot import {source}: {type(error).__name__}{location}: {error}"
        ) from error
    finally:
        sys.dont_write_bytecode = previous_flag
        sys.path.remove(str(root))
        for name in set(sys.modules) - previous_modules:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file.is_relative_to(root) and is_user_file(file):
                _import_roots[sys.modules[name]] = root
                if str(root) not in sys.path:
                    sys.path.append(str(root))


def _check_name_conflicts(root: Path) -> None:
    """Raise if a loaded user module would shadow a different file of the same name in `root`."""
    for module, module_root in list(_import_roots.items()):
        name = module.__name__
        file = Path(module.__file__ or "")
        if sys.modules.get(name) is not module or name.endswith(_get_name_suffix(file)):
            continue
        shadowed_file = root / file.relative_to(module_root)
        if shadowed_file.is_file() and (
            not file.is_file() or shadowed_file.read_bytes() != file.read_bytes()
        ):
            raise UTLError(
                f"{file} and {shadowed_file} are both the module '{name}', and a process can "
                "import only one. Rename one, or run the two methods in separate processes."
            )


def _format_location(error: Exception, root: Path) -> str:
    """Return " in line N of FILE" for the innermost module-level or user frame of `error`."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.name == "<module>" or frame.filename.startswith(str(root)):
            return f" in line {frame.lineno} of {frame.filename}"
    return ""


def _import_file(source: str, root: Path) -> ModuleType:
    file = Path(source).expanduser().resolve()
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if file.parent != root or getattr(sys.modules.get(name), "__file__", None) == str(file):
        module = importlib.import_module(name)
        if Path(module.__file__ or "").resolve() != file:
            raise ImportError(f"it is shadowed by {module.__file__}. Rename its package.")
        return module
    # A unique module name, so that a file named clip.py or method.py shadows no other module.
    name = name.replace(".", "_") + _get_name_suffix(file)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _get_name_suffix(file: Path) -> str:
    return f"_{hash_json(str(file), 8)}"
