"""The files that count in a run's identity, checked against the import graph."""

import grimp
import pytest

from utl.experiments import engine_files
from utl.experiments.engine_files import (
    ENGINE_PATTERNS,
    NON_ENGINE_PREFIXES,
    PACKAGE_ROOT,
    PLUGIN_PATTERN,
    SHARED_METHOD_MODULES,
    list_engine_files,
)
from utl.experiments.source_hashes import hash_source_files
from utl.methods import get_installed_methods
from utl.methods.coop import CoOp

# The engine imports these only to report on a run, or for the version number.
REPORTING_MODULES = {
    "utl",
    "utl.common.progress",
    "utl.experiments.episodes.summary",
    "utl.experiments.tables.metric_columns",
    "utl.experiments.tables.table",
    "utl.experiments.training_log",
}


@pytest.fixture(scope="module")
def graph():
    graph = grimp.build_graph("utl", cache_dir=None)
    for module in REPORTING_MODULES:
        for importer in graph.find_modules_that_directly_import(module):
            graph.remove_import(importer=importer, imported=module)
    return graph


def to_module_names(paths):
    python_paths = [path for path in paths if path.endswith(".py")]
    return {path[:-3].removesuffix("/__init__").replace("/", ".") for path in python_paths}


def test_every_pattern_and_prefix_matches_a_file():
    for pattern in (*ENGINE_PATTERNS, PLUGIN_PATTERN):
        assert any(PACKAGE_ROOT.glob(pattern)), pattern
    for prefix in NON_ENGINE_PREFIXES:
        assert (PACKAGE_ROOT / prefix).exists(), prefix


def test_every_module_that_a_run_imports_counts(graph):
    entry_points = {"utl.experiments.bench", "utl.experiments.episodes.runner"}
    for method in get_installed_methods(True).values():
        roots = {*entry_points, method.__module__}
        expected = roots.union(*map(graph.find_upstream_modules, roots))
        code = hash_source_files(method, include_plugin=False)
        assert expected - to_module_names(code.file_hashes) == set(), method.name


def test_other_methods_and_the_plugin_count_only_if_used():
    class UserMethod(CoOp):
        pass

    paths = hash_source_files(CoOp, include_plugin=False).file_hashes
    assert "utl/methods/coop.py" in paths
    assert not [path for path in paths if path.startswith(("utl/web", "utl_dassl"))]
    assert "utl/methods/arpl.py" not in paths
    assert "utl_dassl/trainer.py" in hash_source_files(CoOp).file_hashes
    assert "utl/methods/arpl.py" in hash_source_files(UserMethod).file_hashes


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch", set()),
        ("from utl.methods.second import Second", {"second", "third"}),
        ("from .third import Third", {"third"}),
        ("from utl.methods import get_method", {"second", "third", "fourth"}),
        ("from . import third", {"second", "third", "fourth"}),
    ],
)
def test_imports_between_methods_are_followed(tmp_path, monkeypatch, source, expected):
    sources = dict.fromkeys([*SHARED_METHOD_MODULES, "third", "fourth"], "")
    sources |= {"first": source, "second": "import utl.methods.third"}
    (tmp_path / "utl/methods").mkdir(parents=True)
    for name, text in sources.items():
        (tmp_path / f"utl/methods/{name}.py").write_text(text)
    monkeypatch.setattr(engine_files, "PACKAGE_ROOT", tmp_path)
    names = {"first", *SHARED_METHOD_MODULES, *expected}
    assert set(list_engine_files(["first"], False)) == {f"utl/methods/{name}.py" for name in names}
