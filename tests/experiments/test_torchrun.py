import subprocess
import sys

from tests.conftest import invoke_cli, read_all_results
from utl.cache.feature_extractor import FeatureExtractor

# Rank 1 is killed on its first attempt, once it has finished a run.
PROGRAM = """
import os, runpy, signal
from pathlib import Path
from utl.experiments import training_session

save_run = training_session.evaluate_and_save_run
marker_file = Path("killed")

def save_run_and_kill(*arguments):
    result = save_run(*arguments)
    if os.environ["RANK"] == "1" and not marker_file.exists():
        marker_file.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return result

training_session.evaluate_and_save_run = save_run_and_kill
runpy.run_module("utl", run_name="__main__")
"""


def run_torchrun(directory, *arguments):
    (directory / "program.py").write_text(PROGRAM)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [
        *launcher,
        "--nproc-per-node=2",
        "--max-restarts=1",
        "program.py",
        *map(str, arguments),
    ]
    return subprocess.run(command, cwd=directory, text=True, capture_output=True, check=True).stdout


def test_ranks_encode_disjoint_shards(weights_file, backbone, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        invoke_cli("encode", "digits", "--shots", 4, "--split", 0, "--backbone", weights_file)
        assert len(FeatureExtractor(backbone).store) == 112 * (rank + 1)


def test_killed_process_restarts_and_loses_no_run(weights_file, backbone, run_bench, tmp_path):
    arguments = [
        "digits",
        4,
        "--method",
        "prototypes",
        "--backbone",
        weights_file,
        "--device",
        "cpu",
    ]
    table = run_torchrun(tmp_path, "bench", *arguments)
    assert (tmp_path / "killed").exists()
    assert len(FeatureExtractor(backbone).store) == 240
    single_process = run_bench("--method", "prototypes", output="alone", splits=range(5))
    assert single_process.stdout in table
    assert len(read_all_results(tmp_path / "output")) == 5
