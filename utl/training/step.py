"""The training step that `utl bench`, `utl fit` and the Dassl trainers share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from utl.learning.support_set import Batch
from utl.methods.base import LossOutput, Stage
from utl.methods.settings import OptimiserSettings, require_setting
from utl.training.loss_terms import LOSS_KEY, LossTerms, average_terms, split_loss_output
from utl.training.optimizers import build_optimizer, build_scheduler
from utl.training.rng_state import RngState


class TrainingStep(NamedTuple):
    trainer: StageTrainer
    batch: Batch


type LossFunction = Callable[[Sequence[TrainingStep]], list[LossOutput]]


def compute_losses(steps: Sequence[TrainingStep]) -> list[LossOutput]:
    """Return the loss of each step, computed under the RNG state of its run."""
    losses = []
    for trainer, batch in steps:
        with trainer.rng_state:
            losses.append(trainer.stage.loss(batch))
    return losses


class StepRunner:
    """Runs the steps of one or more runs: loss, backward pass and optimizer step."""

    def __init__(self, loss_function: LossFunction = compute_losses) -> None:
        self._loss_function = loss_function

    def run_step(self, steps: Sequence[TrainingStep]) -> list[LossTerms]:
        """Update each trainer's parameters on its batch, and return the terms of each loss."""
        losses, terms = zip(*map(split_loss_output, self._loss_function(steps)), strict=True)
        for step in steps:
            step.trainer.optimizer.zero_grad()
        parameters = [parameter for step in steps for parameter in step.trainer.parameters]
        torch.autograd.backward(losses, inputs=parameters)
        for step in steps:
            step.trainer.optimizer.step()
        return list(terms)


class StageTrainer:
    """A stage with its optimizer and schedule. `epochs` is counted across the method's stages."""

    def __init__(
        self, stage: Stage, settings: OptimiserSettings, first_epoch: int, seed: int | None
    ) -> None:
        self.stage = stage
        self.parameters = list(stage.parameters)
        self.seed = seed
        epoch_count = settings.max_epoch if stage.epochs is None else stage.epochs
        require_setting(epoch_count > 0, "Stage.epochs", epoch_count, "at least 0")
        require_setting(bool(self.parameters), "The length of Stage.parameters", 0, "at least 1")
        self.epochs = range(first_epoch, first_epoch + epoch_count)
        self.optimizer = build_optimizer(self.parameters, settings)
        self.scheduler = build_scheduler(self.optimizer, settings, epoch_count)
        self._runner = StepRunner()
        self.start_epoch(first_epoch)

    def start_epoch(self, epoch: int) -> None:
        """Seed the RNG state from the epoch, so that a resumed run draws the same numbers."""
        self.rng_state = RngState(self.seed, epoch)

    def forward_backward(self, batch: Batch) -> dict[str, float]:
        """Run one step for an external loop, such as Dassl's, and return the terms of the loss."""
        return average_terms(self._runner.run_step([TrainingStep(self, batch)]))

    def run_step(self, batch: Batch) -> float:
        """Like `forward_backward`, but return only the loss."""
        return self.forward_backward(batch)[LOSS_KEY]
