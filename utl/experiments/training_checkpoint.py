"""The checkpoint from which an interrupted run of `utl bench` resumes."""

from __future__ import annotations

import io
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from utl.common.errors import UTLError
from utl.common.serialization import FileFormat, NewerFormatError
from utl.common.timer import pause_timer
from utl.experiments.experiment import Run
from utl.experiments.resource_monitor import ResourceMonitor
from utl.experiments.source_hashes import describe_changes, hash_task_inputs
from utl.training.loop import TrainingHook, TrainingState

CHECKPOINT_FORMAT = FileFormat("training checkpoints")
CHECKPOINT_FILE = "checkpoint.safetensors"
# A save is skipped until the run has trained for this multiple of the previous save's duration.
TRAIN_TO_SAVE_TIME_RATIO = 100
ASSUMED_SAVE_SECONDS = 0.01  # the duration of a save, until the first has been timed
# After this much training without a save, the next epoch is saved whatever its number.
MAX_UNSAVED_SECONDS = 60

logger = logging.getLogger(__name__)


class TrainingCheckpoint(NamedTuple):
    """`TrainingState.state_dict()`, with what is needed to validate it and to report the run."""

    serialized_state: bytes  # from `torch.save`
    inputs: str  # from `hash_task_inputs`
    sources: Mapping[str, str]  # the hash of each file that the run has used so far
    device_type: str
    cost: Mapping[str, Any]

    def write(self, path: Path) -> None:
        metadata = self._asdict()
        state = torch.frombuffer(bytearray(metadata.pop("serialized_state")), dtype=torch.uint8)
        CHECKPOINT_FORMAT.write_tensors(path, {"state": state}, metadata)

    def load_state_dict(self) -> dict[str, Any]:
        """Return a new copy of the state dict, on the CPU."""
        return torch.load(io.BytesIO(self.serialized_state), map_location="cpu", weights_only=True)


def read_checkpoint(path: Path, run: Run, device: torch.device) -> TrainingCheckpoint | None:
    """Return the checkpoint at `path` if `run` can resume from it. Log why it cannot."""
    if not path.exists():
        return None
    try:
        tensors, metadata = CHECKPOINT_FORMAT.read_tensors(path)
        fields = {name: metadata[name] for name in TrainingCheckpoint._fields[1:]}
        checkpoint = TrainingCheckpoint(tensors["state"].numpy().tobytes(), **fields)
    except NewerFormatError:
        raise
    except (UTLError, KeyError):
        reason = "it is damaged"
    else:
        if checkpoint.inputs != hash_task_inputs(run.task):
            reason = "the images changed"
        elif changed_files := run.experiment.code.find_changed_files(checkpoint.sources):
            reason = describe_changes(changed_files)
        elif checkpoint.device_type != device.type:
            reason = f"it is from the device {checkpoint.device_type}, not {device.type}"
        else:
            return checkpoint
    logger.info("Not resuming from %s, as %s.", path, reason)
    return None


class CheckpointWriter(TrainingHook):
    """Replaces the checkpoint at `path` every TRAIN.CHECKPOINT_FREQ epochs.

    `earlier_sources` are the source hashes of the checkpoint that the run resumed from, if any.
    """

    def __init__(
        self, path: Path, run: Run, monitor: ResourceMonitor, earlier_sources: Mapping[str, str]
    ) -> None:
        self._path = path
        self._run = run
        self._monitor = monitor
        self._earlier_sources = earlier_sources
        self._saved_training_seconds = 0.0
        self._save_seconds = ASSUMED_SAVE_SECONDS

    def on_epoch_end(self, state: TrainingState) -> None:
        if not self._is_save_due(state):
            return
        start_time = time.perf_counter()
        with pause_timer():
            self._create_checkpoint(state).write(self._path)
        self._save_seconds = time.perf_counter() - start_time
        self._saved_training_seconds = state.seconds

    def _is_save_due(self, state: TrainingState) -> bool:
        frequency = self._run.run_config.checkpoint_freq
        unsaved_seconds = state.seconds - self._saved_training_seconds
        if frequency <= 0 or unsaved_seconds < TRAIN_TO_SAVE_TIME_RATIO * self._save_seconds:
            return False
        return len(state.epochs) % frequency == 0 or unsaved_seconds >= MAX_UNSAVED_SECONDS

    def _create_checkpoint(self, state: TrainingState) -> TrainingCheckpoint:
        buffer = io.BytesIO()
        torch.save(state.state_dict(), buffer)
        self._monitor.record_training(state)
        return TrainingCheckpoint(
            buffer.getvalue(),
            inputs=hash_task_inputs(self._run.task),
            sources={**self._earlier_sources, **self._run.experiment.code.collect_hashes()},
            device_type=self._monitor.device.type,
            cost=self._monitor.get_cost(),
        )
