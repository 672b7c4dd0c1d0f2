"""Measuring the cost of a run: time, trainable parameters and peak memory."""

from __future__ import annotations

import ctypes
import mmap
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from utl.common.timer import read_timer
from utl.training.loop import TrainingState

STATM_FILE = Path("/proc/self/statm")  # Linux only
SAMPLING_INTERVAL_SECONDS = 0.05


class ResourceMonitor:
    """Measures a run from its construction on.

    `encoding_phases` lists the phases ("train", "test") whose time includes the image encoder.
    """

    def __init__(self, device: torch.device, encoding_phases: Sequence[str] = ()) -> None:
        self.device = device
        self.encoding_phases = list(encoding_phases)
        self.on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
        self.device_name = torch.cuda.get_device_name(device) if self.on_gpu else device.type
        self.seconds = {"train": 0.0, "test": 0.0}
        self.parameter_count = 0
        self.peak_bytes = 0
        self.runs_in_batch = 1
        self._checkpoint_cost: Mapping[str, Any] = {"train_seconds": 0.0, "peak_megabytes": 0.0}
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        elif STATM_FILE.exists():
            with suppress(AttributeError):  # not glibc
                ctypes.CDLL(None).malloc_trim(0)  # release the memory that earlier runs freed
            # The kernel's own peak would include earlier runs, so the resident size is polled.
            threading.Thread(target=_poll_memory, args=[weakref.ref(self)], daemon=True).start()

    def count_parameters(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Set `parameter_count` to the number of scalars that `optimizers` update."""
        parameters = {
            parameter
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        }
        self.parameter_count = sum(parameter.numel() for parameter in parameters)

    def record_training(self, state: TrainingState) -> None:
        """Take the training time, the parameter count and the batch size in runs from `state`."""
        self.count_parameters(trainer.optimizer for trainer in state.trainers)
        self.seconds["train"] = state.seconds
        self.runs_in_batch = state.runs_in_batch

    @contextmanager
    def time_phase(self, phase: str) -> Iterator[None]:
        """Add the duration of the block, or of each decorated call, to `seconds[phase]`."""
        start_time = read_timer()
        yield
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        self.seconds[phase] += read_timer() - start_time

    def sample_memory(self) -> None:
        if self.on_gpu:
            self.peak_bytes = torch.cuda.max_memory_allocated(self.device)
        elif STATM_FILE.exists():
            resident_bytes = mmap.PAGESIZE * int(STATM_FILE.read_bytes().split()[1])
            self.peak_bytes = max(self.peak_bytes, resident_bytes)

    def resume_from_checkpoint(self, checkpoint_cost: Mapping[str, Any] | None) -> None:
        """Continue from a checkpoint's cost.

        If that is None or from another device, the training time and peak memory become unknown.
        """
        if checkpoint_cost and checkpoint_cost["device"] == self.device_name:
            self._checkpoint_cost = checkpoint_cost
        else:
            self._checkpoint_cost = {}
        self.seconds["train"] = 0

    def get_cost(self, test_images: int = 0) -> dict[str, Any]:
        """Return the `cost` field of results.json. An unknown value is None."""
        train_seconds = self._checkpoint_cost.get("train_seconds")
        if train_seconds is not None:
            train_seconds += self.seconds["train"]
            if not train_seconds and self.parameter_count:
                train_seconds = None  # an external trainer with its own loop was not timed

        self.sample_memory()
        checkpoint_megabytes = self._checkpoint_cost.get("peak_megabytes")
        peak_megabytes = None
        if self.peak_bytes and checkpoint_megabytes is not None:
            peak_megabytes = max(checkpoint_megabytes, self.peak_bytes / 1e6)
        return {
            "train_seconds": train_seconds,
            "parameters": self._checkpoint_cost.get("parameters", self.parameter_count),
            "peak_megabytes": peak_megabytes,
            "test_milliseconds": 1000 * self.seconds["test"] / test_images if test_images else None,
            "image_encoder": self.encoding_phases,
            "runs_in_batch": self.runs_in_batch,
            "device": self.device_name,
        }


def _poll_memory(monitor_reference: weakref.ref[ResourceMonitor]) -> None:
    """Sample the memory until the monitor is garbage-collected."""
    while monitor := monitor_reference():
        monitor.sample_memory()
        del monitor
        time.sleep(SAMPLING_INTERVAL_SECONDS)
