"""`utl bench` records a run as it trains, and resumes an interrupted run to the same weights."""

import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.conftest import (
    are_state_dicts_equal,
    assert_cli_error,
    find_single_file,
    load_run_state_dict,
    read_all_results,
)
from tests.own_methods import write_file
from tests.user_modules import unload_user_modules
from utl.common.serialization import FileFormat
from utl.experiments import training_checkpoint
from utl.experiments.training_checkpoint import CHECKPOINT_FILE, CHECKPOINT_FORMAT, CheckpointWriter
from utl.methods import get_installed_methods

# Two stages of three epochs, whose losses use every kind of state that a checkpoint holds.
STATEFUL_METHOD = """
import random
import torch
from utl.methods.base import Stage
from utl.methods.coop import CoOp


class Stateful(CoOp):
    name = "stateful"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.adapter = torch.nn.Linear(32, 32)
        self.critic = torch.nn.Linear(32, 1)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters())
        self.register_buffer("queue", torch.zeros(0, 32), persistent=False)
        self.call_count = 0
        self.history = {"means": []}

    def loss(self, batch):
        self.call_count += 1
        self.queue = torch.cat([self.queue, batch.features[:1]])
        self.history["means"].append(batch.features.mean())
        self.critic_optimizer.zero_grad()
        self.critic(self.queue).square().mean().backward()
        self.critic_optimizer.step()
        noise = torch.rand((), generator=self.generator) + random.random() + torch.rand(())
        weight = noise + sum(self.history["means"]) + 1 / self.call_count
        features = self.adapter(batch.features) + self.queue.mean(dim=0)
        penalty = self.ctx.square().sum()
        loss = super().loss(batch._replace(features=features)) * weight / 10 + penalty
        return {"loss": loss, "penalty": penalty, "step": batch.step}

    def stages(self):
        return [Stage([self.ctx], self.loss), Stage(self.adapter.parameters(), self.loss)]
"""
STATEFUL_KEYS = ["DATALOADER.TRAIN_X.BATCH_SIZE", 12, "TRAIN.CHECKPOINT_FREQ", 1]
# Runs `utl`, and kills it after the step argv[2] of the run with the seed argv[1].
KILLED_PROGRAM = """
import os, runpy, signal, sys
from utl.experiments import training_checkpoint, training_log
from utl.training.loop import TrainingState

training_checkpoint.TRAIN_TO_SAVE_TIME_RATIO = 0
training_log.FLUSH_INTERVAL_SECONDS = 0
kill_position = int(sys.argv.pop(1)), int(sys.argv.pop(1))
record_step = TrainingState.record_step

def kill_or_record_step(state, *arguments):
    if (state.batch_source.support_set.seed, state.next_step.batch.step) == kill_position:
        os.kill(os.getpid(), signal.SIGKILL)
    record_step(state, *arguments)

TrainingState.record_step = kill_or_record_step
runpy.run_module("utl", run_name="__main__")
"""


@pytest.fixture
def run_killed_bench(weights_file, tmp_path):
    """Like `run_bench`, in a process that receives SIGKILL in the middle of a run."""

    def run_command(*arguments, seed, step):
        command = [sys.executable, "-c", KILLED_PROGRAM, seed, step, "bench", "digits", 4]
        command += ["--backbone", weights_file, "--output", tmp_path / "output", "--device", "cpu"]
        command += ["--split", 0, "OPTIM.MAX_EPOCH", 3, *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        process = subprocess.run(list(map(str, command)), env=environment, capture_output=True)
        assert process.returncode == -signal.SIGKILL, process.stderr

    return run_command


@pytest.fixture
def run_interrupted_bench(run_bench, monkeypatch):
    """Like `run_bench`, with Ctrl-C after the hooks of the epoch number `epoch`."""

    def run_command(*arguments, epoch=2, frequency=1, save_ratio=0):
        on_epoch_end = CheckpointWriter.on_epoch_end

        def save_and_interrupt(self, state):
            on_epoch_end(self, state)
            if len(state.epochs) == epoch:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(training_checkpoint, "TRAIN_TO_SAVE_TIME_RATIO", save_ratio)
            patch.setattr(CheckpointWriter, "on_epoch_end", save_and_interrupt)
            assert "Aborted" in run_bench(*arguments, "TRAIN.CHECKPOINT_FREQ", frequency).stderr

    return run_command


def read_epoch_lines(directory):
    lines = find_single_file(directory, "log.txt").read_text().splitlines()
    return [line for line in lines if line.startswith("epoch [")]


def read_scalars(directory):
    """Return the (step, value) pairs of each tag, as TensorBoard reads them."""
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = module.EventAccumulator(str(find_single_file(directory, "tensorboard"))).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def list_file_names(directory):
    return {path.name for path in find_single_file(directory, "results.json").parent.iterdir()}


def test_killed_run_resumes_in_its_second_stage(run_killed_bench, run_bench, tmp_path):
    arguments = ["--method", write_file(tmp_path / "stateful.py", STATEFUL_METHOD), *STATEFUL_KEYS]
    output_directory = tmp_path / "output"
    expected_directory = tmp_path / "expected"
    run_bench(*arguments, output="expected")
    expected_lines = read_epoch_lines(expected_directory)
    assert " step 0.5000 lr " in expected_lines[0]

    run_killed_bench(*arguments, seed=1, step=8)  # in the fifth epoch
    assert read_epoch_lines(output_directory) == expected_lines[:4]
    assert "epoch 4 of 6" in run_bench(*arguments).stderr
    assert are_state_dicts_equal(*map(load_run_state_dict, (output_directory, expected_directory)))
    assert read_epoch_lines(output_directory) == expected_lines
    assert "Resumed after epoch 4" in find_single_file(output_directory, "log.txt").read_text()
    assert list_file_names(output_directory) == list_file_names(expected_directory)
    assert CHECKPOINT_FILE not in list_file_names(output_directory)
    (result,), (expected,) = map(read_all_results, (output_directory, expected_directory))
    assert result | {"cost": None} == expected | {"cost": None}
    assert "already done" in run_bench(*arguments).stderr


def test_killed_batch_of_runs_resumes_within_rounding(run_killed_bench, run_bench, tmp_path):
    arguments = ["--method", "coop", "--seed", 1, "--seed", 2, "--seed", 3]
    arguments += ["OPTIM.MAX_EPOCH", 8, "TRAIN.CHECKPOINT_FREQ", 2]
    run_killed_bench(*arguments, seed=2, step=5)
    assert run_bench(*arguments).stderr.count(" of 8") == 3
    run_bench(*arguments, output="expected")
    actual, expected = (
        [load_file(path) for path in sorted((tmp_path / name).rglob("model.safetensors"))]
        for name in ("output", "expected")
    )
    assert_close(actual, expected, rtol=0, atol=1e-5)
    assert {run["cost"]["runs_in_batch"] for run in read_all_results(tmp_path / "output")} == {3}


@pytest.mark.parametrize("epochs", [[1], [3], [6], [2, 5]])
def test_run_resumes_after_any_epoch(run_interrupted_bench, run_bench, tmp_path, epochs):
    method_file = write_file(tmp_path / "stateful.py", STATEFUL_METHOD)
    arguments = ["--method", method_file, *STATEFUL_KEYS, "OPTIM.NAME", "adam", "INPUT.CROPS", -1]
    for epoch in epochs:
        run_interrupted_bench(*arguments, epoch=epoch)
    assert f"epoch {epochs[-1]} of 6" in run_bench(*arguments).stderr
    run_bench(*arguments, output="expected")
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "output"), load_run_state_dict(tmp_path / "expected")
    )


@pytest.mark.parametrize(
    "method",
    [name for name, cls in get_installed_methods().items() if cls.has_training_stages("ViT-B/16")],
)
def test_every_method_resumes_bitwise(run_interrupted_bench, run_bench, tmp_path, method):
    run_bench("--method", method, output="expected")
    epoch = len(read_epoch_lines(tmp_path / "expected")) - 1
    run_interrupted_bench("--method", method, epoch=epoch)
    assert f"epoch {epoch}" in run_bench("--method", method).stderr
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "output"), load_run_state_dict(tmp_path / "expected")
    )


def test_tensorboard_has_each_epoch_once(run_interrupted_bench, run_bench, tmp_path):
    arguments = ["--method", write_file(tmp_path / "stateful.py", STATEFUL_METHOD), *STATEFUL_KEYS]
    run_interrupted_bench(*arguments, epoch=3, frequency=2)
    assert read_scalars(tmp_path)["train/step"] == [(1, 0.5), (2, 2.5), (3, 4.5)]
    for options in ([], ["--force"]):
        run_bench(*arguments, *options)
        scalars = read_scalars(tmp_path)
        assert scalars.keys() == {"train/loss", "train/penalty", "train/step", "train/lr"}
        assert scalars["train/step"] == [(index + 1, 2 * index + 0.5) for index in range(6)]


def test_run_needs_no_tensorboard(run_bench, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert run_bench("--method", "coop").exit_code == 0
    assert "tensorboard" not in list_file_names(tmp_path / "output")


@pytest.mark.parametrize(
    ("frequency", "save_ratio", "max_unsaved_seconds", "expected_epoch"),
    [(2, 0, 60, 4), (1, 1e9, 60, 1), (10, 0, 0, 5), (10, 0, 60, None), (0, 0, 0, None)],
)
def test_checkpoint_schedule(
    run_interrupted_bench,
    run_bench,
    monkeypatch,
    frequency,
    save_ratio,
    max_unsaved_seconds,
    expected_epoch,
):
    monkeypatch.setattr(training_checkpoint, "MAX_UNSAVED_SECONDS", max_unsaved_seconds)
    monkeypatch.setattr(training_checkpoint, "ASSUMED_SAVE_SECONDS", 0)
    arguments = ["--method", "cpn", "OPTIM.MAX_EPOCH", 6]
    run_interrupted_bench(*arguments, epoch=5, frequency=frequency, save_ratio=save_ratio)
    stderr = run_bench(*arguments).stderr
    assert f"epoch {expected_epoch} " in stderr if expected_epoch else " of 6" not in stderr


def test_negative_checkpoint_frequency_is_rejected(run_bench):
    assert_cli_error(run_bench("TRAIN.CHECKPOINT_FREQ", -1), "TRAIN.CHECKPOINT_FREQ", "-1")


def rewrite_checkpoint(directory, file_format=CHECKPOINT_FORMAT, **changes):
    path = find_single_file(directory, CHECKPOINT_FILE)
    tensors, metadata = CHECKPOINT_FORMAT.read_tensors(path)
    file_format.write_tensors(path, tensors, metadata | changes)
    return metadata


def test_resumed_cost_includes_the_time_before_the_interruption(
    run_interrupted_bench, run_bench, tmp_path
):
    run_interrupted_bench("--method", "coop")
    cost = rewrite_checkpoint(tmp_path)["cost"]
    assert cost["train_seconds"] > 0
    rewrite_checkpoint(tmp_path, cost=cost | {"train_seconds": 1000})
    run_bench("--method", "coop")
    (result,) = read_all_results(tmp_path / "output")
    assert 1000 < result["cost"]["train_seconds"] < 1100
    assert result["cost"]["parameters"] == load_run_state_dict(tmp_path / "output")["ctx"].numel()


@pytest.mark.parametrize("cause", ["damaged", "images", "device", "force"])
def test_invalid_checkpoint_is_not_resumed(run_interrupted_bench, run_bench, tmp_path, cause):
    run_interrupted_bench("--method", "cpn")
    if cause == "damaged":
        path = find_single_file(tmp_path, CHECKPOINT_FILE)
        path.write_bytes(path.read_bytes()[:-500] + b"\xff" * 500)
    changes = {"images": {"inputs": "other"}, "device": {"device_type": "cuda"}}
    if cause in changes:
        rewrite_checkpoint(tmp_path, **changes[cause])
    cli_result = run_bench("--method", "cpn", *(["--force"] if cause == "force" else []))
    assert cli_result.exit_code == 0
    assert not re.search(r"epoch \d+ of", cli_result.stderr)
    assert cause == "force" or cause in cli_result.stderr.partition(f"{CHECKPOINT_FILE}, as")[2]


def test_checkpoint_of_a_later_release_is_kept(run_interrupted_bench, run_bench, tmp_path):
    run_interrupted_bench("--method", "cpn")
    rewrite_checkpoint(tmp_path, FileFormat("training checkpoints", 99))
    assert_cli_error(run_bench("--method", "cpn"), CHECKPOINT_FILE, "99")
    assert find_single_file(tmp_path, CHECKPOINT_FILE)


def write_method_with_first_step(directory, statement):
    """Write the stateful method, with `statement` in its first step."""
    anchor = "        self.call_count += 1\n"
    source = STATEFUL_METHOD.replace(anchor, f"{anchor}        if not batch.step: {statement}\n")
    return write_file(directory / "stateful.py", source)


def test_file_read_before_the_interruption_stays_an_input(
    run_interrupted_bench, run_bench, tmp_path
):
    data_file = write_file(tmp_path / "prior.txt", "1")
    statement = f"__import__('pathlib').Path({str(data_file)!r}).read_text()"
    arguments = ["--method", write_method_with_first_step(tmp_path, statement)]
    run_interrupted_bench(*arguments)
    Path(data_file).write_text("22")
    assert "prior.txt changed" in run_bench(*arguments).stderr

    Path(data_file).write_text("333")
    run_interrupted_bench(*arguments)  # the finished run is kept meanwhile
    assert "Finish training" in min(tmp_path.rglob("split0_seed1/log.txt")).read_text()
    unload_user_modules(tmp_path)
    assert "epoch 2" in run_bench(*arguments).stderr
    assert ".draft" not in list_file_names(tmp_path / "output")
    Path(data_file).write_text("4444")
    assert "prior.txt changed" in run_bench(*arguments).stderr


@pytest.mark.parametrize(
    "statement",
    [
        "self.teacher = torch.nn.Linear(2, 2)",
        "self.norm = torch.nn.BatchNorm1d(2, affine=False)",
        "self.second_generator = torch.Generator()",
    ],
)
def test_method_that_adds_members_in_training_restarts(
    run_interrupted_bench, run_bench, tmp_path, statement
):
    arguments = ["--method", write_method_with_first_step(tmp_path, statement)]
    run_interrupted_bench(*arguments)
    assert CHECKPOINT_FILE in run_bench(*arguments).stderr
    run_bench(*arguments, output="expected")
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "output"), load_run_state_dict(tmp_path / "expected")
    )


def test_failed_batch_ignores_its_own_checkpoints(run_bench, tmp_path, monkeypatch):
    monkeypatch.setattr(training_checkpoint, "TRAIN_TO_SAVE_TIME_RATIO", 0)
    arguments = ["--method", "coop", "OPTIM.MAX_EPOCH", 6, "TRAIN.CHECKPOINT_FREQ", 1]
    cli_result = run_bench(*arguments, "--sweep", "OPTIM.LR=0.002,1e30")
    assert cli_result.stderr.count("OPTIM.LR=0.002, 4 shots, split 0, seed 1: running") == 2
    assert not re.search(r"epoch \d+ of", cli_result.stderr)
    run_bench(*arguments, "OPTIM.LR", 0.002, output="expected")
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "output"), load_run_state_dict(tmp_path / "expected")
    )


def test_full_disk_during_a_save_keeps_the_earlier_checkpoint(
    run_interrupted_bench, run_bench, monkeypatch
):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    arguments = ["--method", "cpn", "TRAIN.CHECKPOINT_FREQ", 1]
    run_interrupted_bench(*arguments, epoch=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        patch.setattr(training_checkpoint, "TRAIN_TO_SAVE_TIME_RATIO", 0)
        assert_cli_error(run_bench(*arguments), CHECKPOINT_FILE, os.strerror(errno.ENOSPC))
    assert "epoch 1" in run_bench(*arguments).stderr
