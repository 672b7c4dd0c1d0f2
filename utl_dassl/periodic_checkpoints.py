"""Periodic checkpoints, from which an interrupted external trainer resumes to the same weights.

By default Dassl saves only the last epoch. It never saves the RNG state, or trainer attributes
outside the model, such as PromptSRC's running average.
"""

from __future__ import annotations

import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

TRAIN_TO_SAVE_TIME_RATIO = 10  # minimum training time between saves, in units of the last save


class PeriodicCheckpointer:
    """Wraps `after_epoch` and `save_model` of `trainer`. Keeps only the latest interim-* files."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.initial_attributes = dict(vars(trainer))
        self.next_save_time = 0.0
        self._original_after_epoch = trainer.after_epoch
        self._original_save = trainer.save_model
        trainer.after_epoch = self.after_epoch
        trainer.save_model = self.save_model

    def after_epoch(self) -> None:
        self._original_after_epoch()
        epoch = self.trainer.epoch
        if time.monotonic() >= self.next_save_time and epoch + 1 < self.trainer.max_epoch:
            file_name = f"interim-{epoch + 1}.pth.tar"
            self.trainer.save_model(epoch, self.trainer.output_dir, model_name=file_name)

    def save_model(self, epoch: int, directory: str, *args: Any, **kwargs: Any) -> None:
        start_time = time.monotonic()
        stem = f"interim-{epoch + 1}"
        if epoch + 1 < self.trainer.max_epoch:
            # Written without an in-memory buffer, which would count toward the peak memory.
            Path(directory).mkdir(parents=True, exist_ok=True)
            temporary_path = Path(directory, f"{stem}.partial")
            torch.save(self._get_state(), temporary_path)
            temporary_path.replace(temporary_path.with_suffix(".state"))
        self._original_save(epoch, directory, *args, **kwargs)
        for path in Path(directory).glob("**/interim-*.*"):
            if not path.name.startswith(f"{stem}."):
                path.unlink()
        end_time = time.monotonic()
        self.next_save_time = end_time + TRAIN_TO_SAVE_TIME_RATIO * (end_time - start_time)

    def restore_state(self, directory: str, epoch: int) -> None:
        """Restore the trainer attributes and RNG states after `epoch`, if they were saved."""
        path = Path(directory, f"interim-{epoch}.state")
        if not path.is_file():
            return
        state = torch.load(path, weights_only=True)
        vars(self.trainer).update(state["attributes"])
        random.setstate(state["python"])
        np.random.set_state(tuple(state["numpy"]))
        for generator, rng_state in zip(_get_generators(), state["torch"], strict=False):
            generator.set_state(rng_state)

    def _get_state(self) -> dict[str, Any]:
        changed_attributes = {
            name: value
            for name, value in vars(self.trainer).items()
            if value is not self.initial_attributes.get(name) and _is_numeric(value)
        }
        return {
            "attributes": changed_attributes,
            "python": random.getstate(),
            "numpy": [np.asarray(field).tolist() for field in np.random.get_state()],
            "torch": [generator.get_state() for generator in _get_generators()],
        }


def _get_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _is_numeric(value: object) -> bool:
    """Return whether `value` is a number, a tensor, or a nested container of those."""
    if isinstance(value, dict):
        return all(map(_is_numeric, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return type(value) in (bool, int, float, torch.Tensor)
