"""Which of UTL's own files can affect the result of a run, and so are part of its identity."""

from __future__ import annotations

import re
from collections.abc import Collection

from utl.common.files import RESOURCES

PACKAGE_ROOT = RESOURCES.parents[1]
METHODS_DIRECTORY = "utl/methods"
# Every file that matches counts unless it is excluded below, so a new file counts by default.
ENGINE_PATTERNS = ("utl/**/*.py", "utl/methods/[!.]*.*", "utl/resources/**/[!.]*.*")
PLUGIN_PATTERN = "utl_dassl/*.py"
# Path prefixes of what no run executes, and of what only reports on a run.
NON_ENGINE_PREFIXES = (
    "utl/__init__.py",
    "utl/__main__.py",
    "utl/classifier/",
    "utl/cli/",
    "utl/common/progress.py",
    "utl/experiments/episodes/summary.py",
    "utl/experiments/explaining/",
    "utl/experiments/import_export.py",
    "utl/experiments/tables/",
    "utl/experiments/training_log.py",
    "utl/resources/published.tsv",
    "utl/resources/report.html",
    "utl/web/",
)
# The modules of `utl.methods` that the rest of the engine imports.
SHARED_METHOD_MODULES = (
    "__init__",
    "base",
    "context_init",
    "meta_learning",
    "registry",
    "settings",
)
_MODULE_IMPORT = re.compile(r"(?:utl\.methods|from )\.(\w+)")
# With these, a module can reach any method, for example by `get_method`.
_REGISTRY_IMPORT = re.compile(r"from (?:utl\.methods|\.)(?:\.?registry)? import|import methods")


def list_engine_files(method_modules: Collection[str] | None, include_plugin: bool) -> list[str]:
    """Return the POSIX paths, relative to `PACKAGE_ROOT`, of the files that can affect a run.

    `method_modules` names the modules of `utl.methods` that define the run's method, such as
    "coop". Other methods' modules count only if these import them. None makes all of them count.
    """
    patterns = (*ENGINE_PATTERNS, PLUGIN_PATTERN) if include_plugin else ENGINE_PATTERNS
    paths = {
        file.relative_to(PACKAGE_ROOT).as_posix()
        for pattern in patterns
        for file in PACKAGE_ROOT.glob(pattern)
    }
    if method_modules is not None:
        paths -= {f"{METHODS_DIRECTORY}/{name}.py" for name in _find_unused_modules(method_modules)}
    return sorted(path for path in paths if not path.startswith(NON_ENGINE_PREFIXES))


def _find_unused_modules(method_modules: Collection[str]) -> set[str]:
    """Return the modules of `utl.methods` that `method_modules` do not import, even indirectly."""
    files = {file.stem: file for file in (PACKAGE_ROOT / METHODS_DIRECTORY).glob("*.py")}
    if not files.keys() >= set(method_modules):  # a method in a subpackage
        return set()
    used_modules = list({*SHARED_METHOD_MODULES, *method_modules})
    for name in used_modules:  # the list grows by the transitive imports
        source = files[name].read_text("utf-8")
        if name not in SHARED_METHOD_MODULES and _REGISTRY_IMPORT.search(source):
            return set()
        used_modules += (files.keys() & _MODULE_IMPORT.findall(source)) - set(used_modules)
    return files.keys() - used_modules
