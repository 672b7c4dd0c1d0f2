import os
import subprocess
import sys

import pytest

from tests.conftest import PROJECT_ROOT, invoke_cli, read_all_results

SCRIPTS = sorted(
    set((PROJECT_ROOT / "scripts/tables").glob("*.sh"))
    - {PROJECT_ROOT / "scripts/tables/common.sh"}
)


def run_script(script, directory, *arguments, **variables):
    environment = {**os.environ, "UTL_PYTHON": sys.executable, "COOP": "", **variables}
    command = ["bash", PROJECT_ROOT / "scripts" / script, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, env=environment, text=True, capture_output=True)


def record_commands(script, directory, *arguments):
    """Return the argument lists with which `script` calls `utl`."""
    recorder = directory / "python"
    recorder.write_text('#!/bin/sh\nshift 2\nprintf "%s\\t" "$@" >> commands\necho >> commands\n')
    recorder.chmod(0o755)
    assert run_script(script, directory, *arguments, UTL_PYTHON=str(recorder)).returncode == 0
    return [line.split("\t")[:-1] for line in (directory / "commands").read_text().splitlines()]


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("clip-pe/main.sh", [], ["digits", "16", "--method", "clip-pe"]),
        (
            "utl/main.sh",
            ["My Images", "A.B", "1"],
            ["My Images", "16", "--method", "utl", "A.B", "1"],
        ),
        ("sweep.sh", ["a b"], ["a b", "1,2,4,8,16", "--seed=1", "--seed=2", "--seed=3"]),
    ],
)
def test_script_forwards_arguments_and_adds_defaults(tmp_path, script, arguments, expected):
    assert record_commands(script, tmp_path, *arguments) == [["bench", *expected]]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_every_command_is_valid_until_it_reads_data(script, tmp_path, monkeypatch):
    def raise_exit(*_):
        raise SystemExit(42)

    monkeypatch.setattr("utl.data.benchmarks.Benchmark.read_dataset", raise_exit)
    commands = record_commands(script, tmp_path)
    assert {
        invoke_cli(*arguments).exit_code for arguments in commands if arguments[0] != "compare"
    } == {42}


def test_table_is_printed_for_available_data_and_failures_are_named(weights_file, tmp_path):
    arguments = ["--backbone", weights_file, "--split", 0]
    (tmp_path / "utl").mkdir()  # must not shadow the package, as the clone or scripts/utl could
    process = run_script(
        "tables/s6.sh", tmp_path, *arguments, DATASETS="nowhere digits", METHODS="clip prototypes"
    )
    assert process.returncode == 1
    assert "nowhere" in process.stderr.splitlines()[-1]
    assert all(
        f"{result['oscr']:.2f}" in process.stdout
        for result in read_all_results(tmp_path / "output/s6")
    )
    assert "prototypes" in process.stdout
