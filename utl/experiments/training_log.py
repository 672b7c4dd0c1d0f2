"""The hooks that record the epochs of a run as it trains: in log.txt, and for TensorBoard."""

from __future__ import annotations

import io
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path

from utl.common.files import convert_write_errors
from utl.data.task import Task
from utl.experiments.results import RunInfo
from utl.training.loop import EpochLog, TrainingHook, TrainingState
from utl.training.loss_terms import LEARNING_RATE_KEY, format_terms

TENSORBOARD_DIRECTORY = "tensorboard"  # as in Dassl
TAG_PREFIX = "train/"  # as in Dassl
FLUSH_INTERVAL_SECONDS = 0.5  # faster epochs are written together, which takes less time


def format_training_log(info: RunInfo, task: Task, state: TrainingState) -> list[str]:
    """Return the lines of log.txt up to the latest epoch of `state`."""
    lines = [
        f"{info.method} on {task.dataset}, split {task.split}, seed {task.seed}",
        f"Classes: {', '.join(task.class_names)}",
        f"Code: {info.code}",
    ]
    lines += [f"{key}: {value}" for key, value in {**info.settings, **info.notes}.items()]
    for number, epoch in enumerate(state.epochs, start=1):
        lines.append(_format_epoch(number, state.epoch_count, epoch))
        if number in state.resumed_epochs:
            lines.append(f"Resumed after epoch {number}")
    return lines


def _format_epoch(number: int, epoch_count: int, epoch: EpochLog) -> str:
    return (
        f"epoch [{number}/{epoch_count}] {format_terms(epoch.terms)} "
        f"{LEARNING_RATE_KEY} {epoch.learning_rate:.4e}"
    )


def encode_log_lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


class _EpochWriter(TrainingHook, ABC):
    """Writes a record of each epoch to a new file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending_epochs: list[tuple[int, EpochLog]] = []
        self._next_flush_time = 0.0
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)

    @abstractmethod
    def _encode_epoch(self, number: int, epoch: EpochLog) -> bytes: ...

    def on_epoch_end(self, state: TrainingState) -> None:
        self._pending_epochs.append((len(state.epochs), state.epochs[-1]))
        if time.monotonic() >= self._next_flush_time:
            self._flush()
            self._next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS

    def close(self) -> None:
        with self._file:
            self._flush()

    def _flush(self) -> None:
        epochs = self._pending_epochs
        self._pending_epochs = []
        self._write(b"".join(starmap(self._encode_epoch, epochs)))

    def _write(self, content: bytes) -> None:
        with convert_write_errors(self._path):
            self._file.write(content)


class LogWriter(_EpochWriter):
    """Writes `initial_lines`, and then a line for each of the remaining epochs."""

    def __init__(self, path: Path, initial_lines: Sequence[str], epoch_count: int) -> None:
        super().__init__(path)
        self._epoch_count = epoch_count
        self._write(encode_log_lines(initial_lines))

    def _encode_epoch(self, number: int, epoch: EpochLog) -> bytes:
        return encode_log_lines([_format_epoch(number, self._epoch_count, epoch)])


class ScalarWriter(_EpochWriter):
    """Writes the terms and the learning rate of each epoch as TensorBoard scalars.

    PyTorch's `SummaryWriter` takes three times the CPU time, in a thread for each run.
    """

    def __init__(self, directory: Path, restored_epochs: Sequence[EpochLog]) -> None:
        """Replace the events in `directory` by those of `restored_epochs`."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        shutil.rmtree(directory, ignore_errors=True)
        super().__init__(directory / f"events.out.tfevents.{time.time_ns()}")
        self._event_class = Event
        self._record_writer_class = RecordWriter
        self._write(self._encode_event(file_version="brain.Event:2"))
        # This makes a running TensorBoard discard the points of an earlier attempt.
        self._write(self._encode_event(session_log={"status": SessionLog.START}))
        self._pending_epochs += enumerate(restored_epochs, start=1)

    def _encode_epoch(self, number: int, epoch: EpochLog) -> bytes:
        scalars = epoch.terms | {LEARNING_RATE_KEY: epoch.learning_rate}
        values = [
            {"tag": TAG_PREFIX + name, "simple_value": value} for name, value in scalars.items()
        ]
        return self._encode_event(step=number, summary={"value": values})

    def _encode_event(self, **fields: object) -> bytes:
        event = self._event_class(wall_time=time.time(), **fields)
        buffer = io.BytesIO()
        self._record_writer_class(buffer).write(event.SerializeToString())
        return buffer.getvalue()
