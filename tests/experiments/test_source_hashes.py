"""A run is not reused after an edit to any file that it used."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.conftest import (
    PROJECT_ROOT,
    assert_cli_error,
    find_single_file,
    invoke_cli,
    read_all_results,
)
from tests.experiments.synthetic_results import (
    USER_METHOD_SOURCE,
    parse_measured_rows,
    write_user_method,
)
from tests.own_methods import write_file
from tests.user_modules import unload_user_modules
from utl.data.benchmarks import BENCHMARKS
from utl.experiments.experiment import make_experiments
from utl.experiments.results import read_results
from utl.experiments.source_hashes import hash_source_files, hash_task_inputs
from utl.methods import load_method
from utl.training.config_keys import Scope, select_keys
from utl.vocabulary.word_filter import read_words


@pytest.fixture
def fresh_bench(run_bench, tmp_path):
    """`utl bench` that imports the user's modules again, as a new process would."""

    def run_in_fresh_state(*arguments, **options):
        unload_user_modules(tmp_path)
        return run_bench(*arguments, **options)

    return run_in_fresh_state


def write_method_with_line(directory, line, anchor="        (batch,) ="):
    """Write a user method with `line` inserted before `anchor`, by default in its constructor."""
    method = write_user_method(directory)
    indent = anchor[: len(anchor) - len(anchor.lstrip())]
    code = USER_METHOD_SOURCE.replace(anchor, f"{indent}{line}\n{anchor}")
    method.write_text(
        code.replace("import torch", "import torch, pathlib, numpy, safetensors.torch")
    )
    return method


def test_engine_edit_invalidates_a_run_and_tables_edit_does_not(weights_file, tmp_path):
    for package in ("utl", "utl_dassl"):
        shutil.copytree(PROJECT_ROOT / package, tmp_path / package)

    def run_after_editing(*names):
        for name in names:
            with (tmp_path / "utl" / name).open("a") as file:
                file.write("\n")
        arguments = ["digits", "1", "--method", "clip", "--split", "0", "--backbone", weights_file]
        command = [sys.executable, "-m", "utl", "bench", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    assert "running, in" in run_after_editing("scores.py")
    assert "already done" in run_after_editing(
        "experiments/tables/__init__.py", "web/server.py", "methods/arpl.py", "../utl_dassl/api.py"
    )
    assert "again, as utl/images/__init__.py changed" in run_after_editing("images/__init__.py")


def test_run_records_engine_files_word_lists_and_library_versions(fresh_bench, tmp_path):
    fresh_bench("--method", "clip")
    (result,) = read_all_results(tmp_path / "output")
    assert {Path(name).parts[1] for name in result["sources"] if name.startswith("utl/")} >= {
        *("cache", "data", "encoders", "experiments", "images", "learning", "methods"),
        *("training", read_words.__module__.split(".")[1], "metrics.py", "scores.py"),
    }
    assert "utl/resources/basis_words.txt" in result["sources"]
    assert torch.__version__.startswith(result["libraries"]["torch"].partition("+")[0])


@pytest.mark.parametrize(
    ("line", "anchor", "name"),
    [
        ("open('wo' + 'rds.txt').read()", "class Means", "words.txt"),
        ("pathlib.Path(__file__).with_name('words.txt').read_text()", None, "lab/words.txt"),
        ("numpy.loadtxt(f'split{problem.shots.seed}.txt')", None, "split1.txt"),
        ("__import__('la' + 'zy')", None, "lab/lazy.py"),
        ("from inner.deep import NUMBER", "class Means", "lab/inner/deep.py"),
        ("safetensors.torch.load_file('means.safetensors')", None, "means.safetensors"),
    ],
)
def test_edit_to_a_file_that_a_method_reads_is_logged(
    fresh_bench, tmp_path, monkeypatch, line, anchor, name
):
    def set_content(number):
        write_file(tmp_path / name, f"NUMBER = {number}" if name.endswith(".py") else str(number))
        if name.endswith(".safetensors"):
            save_file({"number": torch.tensor(number)}, tmp_path / name)

    monkeypatch.chdir(tmp_path)
    method = write_method_with_line(tmp_path / "lab", line, *filter(None, [anchor]))
    set_content(1)
    assert fresh_bench("--method", method, "--method", "clip").exit_code == 0
    write_file(tmp_path / "lab/unrelated.py", "")
    assert "already done" in fresh_bench("--method", method).stderr
    set_content(22)
    log = fresh_bench("--method", method, "--method", "clip").stderr
    assert (f"as {name} changed" in log, log.count("already done")) == (True, 1)
    assert "already done" in fresh_bench("--method", method).stderr


@pytest.mark.parametrize(
    "line",
    [
        f"import {read_words.__module__} as lists; lists.read_words(pathlib.Path('words/a.txt'))",
        "list(__import__('pathlib').Path('words').glob('*.txt'))",
    ],
)
def test_listed_directory_and_file_read_through_utl_are_inputs(
    fresh_bench, tmp_path, monkeypatch, line
):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "words" / "a.txt", "cat")
    method = write_method_with_line(tmp_path / "lab", line)
    assert fresh_bench("--method", method).exit_code == 0
    assert "already done" in fresh_bench("--method", method).stderr
    for name in ("a.txt", "b.txt"):
        write_file(tmp_path / "words" / name, "owls")
    assert "changed" in fresh_bench("--method", method).stderr


def test_helper_module_invalidates_only_the_methods_that_import_it(fresh_bench, tmp_path):
    first = write_user_method(tmp_path / "lab")
    second = write_file(first.with_name("other.py"), USER_METHOD_SOURCE.replace("eans", "edians"))
    methods = ["--method", first, "--method", second]
    fresh_bench(*methods)
    assert "already done" in fresh_bench("--method", second).stderr
    write_file(first, f"{USER_METHOD_SOURCE}# edited")
    assert fresh_bench(*methods).stderr.count("already done") == 1
    write_file(first.with_name("helper.py"), "SIGN = -1")
    assert fresh_bench(*methods).stderr.count("helper.py changed") == 2


@pytest.mark.parametrize(
    "line",
    [
        "open('debug.log', 'a').write('built')",
        "open('debug.log', 'a').write('built'); open('debug.log').read()",
        "torch.save(torch.rand(9), 'dump.pt')",
    ],
)
def test_file_that_a_method_writes_is_not_an_input(fresh_bench, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    method = write_method_with_line(tmp_path / "lab", line)
    assert fresh_bench("--method", method, splits=(0, 1)).exit_code == 0
    assert fresh_bench("--method", method, splits=(0, 1)).stderr.count("already done") == 2


def test_runs_that_read_different_versions_of_a_file_are_not_averaged(
    fresh_bench, tmp_path, monkeypatch
):
    def count_code_hashes():
        return len({run["code"] for run in read_results(tmp_path / "output")[0]})

    monkeypatch.chdir(tmp_path)
    method = write_method_with_line(tmp_path / "lab", "open('words.txt').read()")
    for content, splits, expected in (("cat", (0, 1), 1), ("owls", (0,), 2), ("owls", (1,), 1)):
        write_file(tmp_path / "words.txt", content)
        fresh_bench("--method", method, splits=splits)
        assert count_code_hashes() == expected


def test_copied_method_with_different_data_files_is_not_reused(fresh_bench, tmp_path):
    line = "pathlib.Path(__file__).with_name('words.txt').read_text()"
    for directory in ("here", "there"):
        write_file(tmp_path / directory / "words.txt", directory)
        assert (
            "running"
            in fresh_bench("--method", write_method_with_line(tmp_path / directory, line)).stderr
        )


def test_file_edited_during_a_run_invalidates_it(fresh_bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "words.txt", "cat")
    write_file(tmp_path / "next.txt", "owl")
    edit = "os.path.exists('next.txt') and os.replace('next.txt', 'words.txt')"
    method = write_method_with_line(
        tmp_path / "lab", f"import os; open('words.txt').read(); {edit}"
    )
    logs = [fresh_bench("--method", method).stderr for _ in range(3)]
    assert ["already done" in log for log in logs] == [False, False, True]
    assert not os.path.exists("next.txt")


def test_source_hash_is_independent_of_the_path(tmp_path):
    here = write_user_method(tmp_path / "here")
    there = write_user_method(tmp_path / "there")
    there = there.rename(there.with_name("renamed.py"))
    first = hash_source_files(load_method(str(here)))
    unload_user_modules(tmp_path)
    second = hash_source_files(load_method(str(there)))
    assert (first.hash, second.find_changed_files(first.file_hashes)) == (second.hash, [])


@pytest.mark.parametrize("name", ["utl", "utl+", "prototypes", "negprompt"])
def test_every_key_that_affects_a_result_changes_the_directory(name, backbone):
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [1], [1])
    (experiment,) = make_experiments([name], "")

    def get_directory(backbone=backbone, keys=()):
        variant = replace(
            experiment, run_config=experiment.run_config.with_keys(dict.fromkeys(keys, "other"))
        )
        return variant.get_directory(Path(), task, backbone, "bench").path

    # The precision is read from the backbone, and the task keys are hashed with the task.
    keys = experiment.run_config.keys.keys() - select_keys(affects_result=False).keys()
    keys -= {"MODEL.PRECISION", *select_keys(scope=Scope.TASK)}
    directories = [get_directory(keys=[key]) for key in keys if not key.endswith("_FILE")]
    directories += [
        get_directory(),
        get_directory(SimpleNamespace(fingerprint=backbone.fingerprint, precision="int8")),
    ]
    assert len(set(directories)) == len(directories)


def test_shot_order_and_unknown_names_are_inputs():
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [2], [1])
    renamed = [task.unknown[0]._replace(name="goldfish"), *task.unknown[1:]]
    variants = replace(task, train=task.train[::-1]), replace(task, unknown=renamed)
    assert {variant.fingerprint for variant in variants} == {task.fingerprint}
    assert len({hash_task_inputs(variant) for variant in (task, *variants)}) == 3


def test_edited_code_is_rerun_and_the_older_run_is_kept(fresh_bench, tmp_path):
    method = write_user_method(tmp_path / "lab")
    fresh_bench("--method", method)
    method.with_name("helper.py").write_text("SIGN = -1\n")
    assert fresh_bench("--method", method, splits=(0, 1)).stderr.count("running") == 2

    rows = parse_measured_rows(invoke_cli("compare", tmp_path / "output", "--format", "csv").stdout)
    older, newer = sorted((row for row in rows if row["Score"] == "MSP"), key=lambda r: r["Runs"])
    assert (newer["Runs"], older["Runs"]) == ("2", "1")
    assert float(newer["Accuracy"]) < 10 < 30 < float(older["Accuracy"])


def test_episodes_are_rerun_after_an_edit_corruption_or_force(weights_file, tmp_path):
    method = write_user_method(tmp_path / "lab")

    def run_command(*arguments):
        unload_user_modules(tmp_path)
        options = ["--backbone", weights_file, "--output", tmp_path / "output", "--method", method]
        return invoke_cli("episodes", "digits", 1, "--episodes", 2, *options, *arguments)

    def set_metric(metric, value):
        saved = json.loads(file.read_text())
        for figures in saved["episodes"].values():
            figures[metric] = value
        file.write_text(json.dumps(saved))

    first = run_command().stdout
    file = find_single_file(tmp_path / "output", "episodes.json")
    set_metric("auroc", None)
    assert run_command().stdout == first
    set_metric("auroc", 12.34)
    assert "12.34" in run_command().stdout
    assert run_command("--force").stdout == first
    file.write_text('{"format_version": 99}')
    assert_cli_error(run_command(), "episodes.json", "99")
    method.with_name("helper.py").write_text("SIGN = -1\n")
    assert run_command().stdout not in ("", first)


def test_corrupt_or_forced_runs_are_rerun_and_newer_formats_rejected(fresh_bench, tmp_path):
    def run_command(*arguments):
        return fresh_bench("--method", "prototypes", *arguments)

    first = run_command().stdout
    directory = find_single_file(tmp_path / "output", "results.json").parent
    for file in list(directory.iterdir()):
        original = file.read_bytes()
        for corrupted in (b"", original[:-40] + bytes(40), b'{"format_version": 1}'):
            file.write_bytes(corrupted)
            rerun = run_command()
            assert ("running" in rerun.stderr, rerun.stdout) == (True, first), file.name
    assert "already done" in run_command().stderr
    assert "running" in run_command("--force").stderr

    newer = json.dumps(read_all_results(directory)[0] | {"format_version": 99})
    (directory / "results.json").write_text(newer)
    assert_cli_error(run_command("--force"), "results.json", "99")
    assert (directory / "results.json").read_text() == newer


def test_runs_of_older_releases_are_not_averaged_with_others(fresh_bench, tmp_path):
    fresh_bench("--method", "prototypes", splits=(0, 1, 2))
    files = sorted((tmp_path / "output").rglob("results.json"))
    for file, release in zip(files, ("0.1.0", "0.2.1"), strict=False):
        old = {
            k: v
            for k, v in json.loads(file.read_text()).items()
            if k not in ("code", "defaults", "sources")
        }
        file.write_text(json.dumps(old | {"utl_version": release}))
    rows = parse_measured_rows(invoke_cli("compare", tmp_path / "output", "--format", "csv").stdout)
    assert {row["Runs"] for row in rows} == {"1"}


def test_unwritable_output_is_rejected_before_the_backbone_loads(fresh_bench, tmp_path):
    shutil.copy(__file__, tmp_path / "file")
    cli_result = fresh_bench(output="file/runs")
    assert_cli_error(cli_result, str(tmp_path / "file"))
    assert "Loading" not in cli_result.stderr
