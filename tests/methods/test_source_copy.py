"""`utl new`. tests/plugin runs the copies as Dassl trainers."""

import json
import subprocess
import sys

import pytest

from tests.conftest import (
    are_state_dicts_equal,
    assert_cli_error,
    find_single_file,
    invoke_cli,
    load_run_state_dict,
)
from tests.own_methods import ENTROPY_UTL, get_copy_overrides, write_copy, write_file
from utl.common.errors import UTLError
from utl.learning.heads import HEAD_CLASSES
from utl.methods import get_installed_methods, get_method, load_method, load_methods
from utl.training.overrides import build_default_config, build_run_configs


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_scores(directory):
    return json.loads(find_single_file(directory, "scores.json").read_text())


@pytest.mark.parametrize("original", get_installed_methods())
def test_an_unedited_copy_gives_the_weights_and_scores_of_the_original(
    run_bench, tmp_path, original
):
    file = write_copy(tmp_path, original)
    result = run_bench("--method", original, "--method", file, *get_copy_overrides(original))
    assert result.exit_code == 0, result.output
    expected, actual = (tmp_path / "output/digits" / name for name in (original, "my-idea"))
    assert are_state_dicts_equal(load_run_state_dict(actual), load_run_state_dict(expected))
    assert read_scores(actual) == read_scores(expected)


def test_each_copy_is_one_method_with_the_originals_defaults_and_its_own_heads(tmp_path):
    built_in_heads = {
        kind: head for kind, head in HEAD_CLASSES.items() if head.__module__.startswith("utl.")
    }
    for original in get_installed_methods(episodic=True).values():
        (copy,) = load_methods([write_copy(tmp_path / original.name, original.name)], episodic=True)
        assert (copy.name, copy.trainer, copy.__name__) == ("my-idea", "OpenMyIdea", "MyIdea")
        assert not issubclass(copy, original)
        copy_keys, original_keys = (
            build_default_config(method, "imagenet200").keys for method in (copy, original)
        )
        assert list(copy_keys.values()) == list(original_keys.values())
    assert built_in_heads.items() <= HEAD_CLASSES.items()
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F8", tmp_path]
    subprocess.run(command, check=True)


def test_an_edit_of_the_loss_changes_only_the_copy(run_bench, tmp_path):
    assert invoke_cli("new", "my-idea").exit_code == 0
    path = tmp_path / "my_idea.py"
    path.write_text(path.read_text().replace("target_losses - smoothing", "target_losses - 5"))
    run_bench("--method", "utl", "--method", path, *get_copy_overrides("utl"))
    original, copy = (tmp_path / "output/digits" / name for name in ("utl", "my-idea"))
    assert not are_state_dicts_equal(load_run_state_dict(copy), load_run_state_dict(original))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("MyUTL2", "OpenMyUTL2"), ("head", "OpenHeadMethod"), ("none", "OpenNoneMethod")],
)
def test_a_name_becomes_a_class_name_that_shadows_nothing(name, expected):
    invoke_cli("new", name)
    method = load_method(f"{name.lower()}.py")
    assert (method.name, method.trainer) == (name.lower(), expected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["utl"], "NAME 'utl'"),
        (["utl-plus"], "utl+"),
        (["my idea"], "'my idea'"),
        (["idea.py"], "--output"),
        (["idea", "--from", "maple"], "'maple'"),
        (["idea", "-o", "idea.txt"], "idea.txt"),
        (["idea", "-o", "utl.py"], "'utl'"),
        (["random"], "'random'"),
        (["existing"], "existing.py"),
    ],
)
def test_an_invalid_argument_writes_nothing(tmp_path, arguments, expected):
    path = tmp_path / "existing.py"
    path.write_text("# edited")
    assert_cli_error(invoke_cli("new", *arguments), expected)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "# edited"


@pytest.mark.parametrize("node", ["OPENENTROPYUTL", "OPENMYIDEA"], ids=["subclass", "copy"])
def test_a_key_of_the_baseline_alone_is_rejected(tmp_path, node):
    is_copy = node == "OPENMYIDEA"
    file = write_copy(tmp_path, "utl") if is_copy else write_file(tmp_path / "a.py", ENTROPY_UTL)
    methods = [load_method(file), get_method("utl")]
    derived_key = f"TRAINER.{node}.SMOOTHING"
    baseline = {"TRAINER.UTL.SMOOTHING": 0.01}
    for options in ({"overrides": baseline}, {"sweep": [baseline]}):
        with pytest.raises(UTLError, match=rf"TRAINER\.UTL\.SMOOTHING \(0\.01\).*{derived_key}"):
            build_run_configs(methods, **options)
    for overrides, expected in (
        (baseline | {derived_key: 0.01}, [0.01, 0.01]),
        (baseline | {derived_key: 0.1}, [0.1, 0.01]),
        ({derived_key: 0.5}, [0.5, 0.1]),
    ):
        configs = build_run_configs(methods, overrides)
        assert [config.settings.smoothing for config in configs] == expected
