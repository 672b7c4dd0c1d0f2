"""The training loop of one run: stages, epochs and hooks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from utl.common.errors import UTLError
from utl.common.progress import track_progress
from utl.common.timer import read_timer
from utl.learning.batch_source import BatchSource
from utl.methods.base import Method, Stage
from utl.methods.settings import OptimiserSettings
from utl.training.loss_terms import LOSS_KEY, LossTerms, average_terms, format_terms
from utl.training.model_state import capture_attributes, check_attributes, restore_attributes
from utl.training.step import StageTrainer as StageTrainer
from utl.training.step import StepRunner, TrainingStep


class EpochLog(NamedTuple):
    terms: dict[str, float]  # the mean over the epoch of "loss", and of each other named term
    learning_rate: float

    @property
    def loss(self) -> float:
        return self.terms[LOSS_KEY]


class TrainingHook:
    """A callback for logging or checkpoints. Append it to `TrainingState.hooks`."""

    def on_epoch_end(self, state: TrainingState) -> None:
        """Called after the scheduler's step. `state.epochs[-1]` is the finished epoch."""


def plan_stages(
    stages: Sequence[Stage], settings: OptimiserSettings, seed: int | None = None
) -> list[StageTrainer]:
    """Return a trainer for each stage whose `epochs` is not 0."""
    trainers: list[StageTrainer] = []
    for stage in stages:
        if stage.epochs != 0:
            first_epoch = trainers[-1].epochs.stop if trainers else 0
            trainers.append(StageTrainer(stage, settings, first_epoch, seed))
    return trainers


class TrainingState:
    """The state of a run during training."""

    def __init__(
        self,
        model: Method,
        trainers: Sequence[StageTrainer],
        batch_source: BatchSource,
        seconds: float = 0,
    ) -> None:
        self.model = model
        self.trainers = trainers
        self.batch_source = batch_source
        self.seconds = seconds  # training time, with this run's fraction of each batched step
        self.runs_in_batch = 1  # the maximum over all steps
        self.epoch_count = trainers[-1].epochs.stop if trainers else 0
        self.epochs: list[EpochLog] = []
        self.resumed_epochs: list[int] = []  # the epoch count of each state that was restored
        self.hooks: list[TrainingHook] = []
        self._epoch_terms: list[LossTerms] = []
        self._steps = self._iter_steps()

    @cached_property
    def next_step(self) -> TrainingStep | None:
        """The step to run next, or None when the model is trained."""
        return self._fetch_step()

    def record_step(self, terms: LossTerms, seconds: float) -> None:
        """Record the result of `next_step`, and advance to the following step."""
        self._epoch_terms.append(terms)
        self.seconds += seconds
        self.next_step = self._fetch_step()

    def state_dict(self) -> dict[str, Any]:
        """Return the state at the end of an epoch, as data that loads with `weights_only`.

        It has no batch order and no global RNG state, which depend only on the seed and the epoch.
        """
        return {
            "parameters": [parameter.detach() for parameter in self._list_parameters()],
            "attributes": capture_attributes(self.model),
            "optimizers": [trainer.optimizer.state_dict() for trainer in self.trainers],
            "schedulers": [trainer.scheduler.state_dict() for trainer in self.trainers],
            "epochs": [tuple(epoch) for epoch in self.epochs],
            "resumed_epochs": self.resumed_epochs,
            "runs_in_batch": self.runs_in_batch,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore `state_dict` before the first step. After a `UTLError`, nothing has changed."""
        parameters = self._list_parameters()
        saved_shapes = [parameter.shape for parameter in state_dict["parameters"]]
        if saved_shapes != [parameter.shape for parameter in parameters]:
            raise UTLError("The method adds or resizes parameters during training.")
        check_attributes(self.model, state_dict["attributes"])
        with torch.no_grad():
            for parameter, saved in zip(parameters, state_dict["parameters"], strict=True):
                parameter.copy_(saved)
        restore_attributes(self.model, state_dict["attributes"], self.model.backbone.device)
        for index, trainer in enumerate(self.trainers):
            trainer.optimizer.load_state_dict(state_dict["optimizers"][index])
            trainer.scheduler.load_state_dict(state_dict["schedulers"][index])
        self.epochs = [EpochLog(*fields) for fields in state_dict["epochs"]]
        self.resumed_epochs = [*state_dict["resumed_epochs"], len(self.epochs)]
        self.runs_in_batch = state_dict["runs_in_batch"]

    def _list_parameters(self) -> list[torch.nn.Parameter]:
        """Return the model's parameters, and any unregistered ones that a stage trains."""
        trained = [parameter for trainer in self.trainers for parameter in trainer.parameters]
        return list(dict.fromkeys([*self.model.parameters(), *trained]))

    def _fetch_step(self) -> TrainingStep | None:
        start_time = read_timer()
        step = next(self._steps, None)
        self.seconds += read_timer() - start_time
        return step

    def _iter_steps(self) -> Iterator[TrainingStep]:
        for trainer in self.trainers:
            self.batch_source.prepare()
            for epoch in range(len(self.epochs), trainer.epochs.stop):  # skips restored epochs
                trainer.start_epoch(epoch)
                learning_rate = trainer.optimizer.param_groups[0]["lr"]
                for batch in self.batch_source.iter_batches(epoch):
                    yield TrainingStep(trainer, batch)
                trainer.scheduler.step()
                self.epochs.append(EpochLog(average_terms(self._epoch_terms), learning_rate))
                self._epoch_terms = []
                for hook in self.hooks:
                    hook.on_epoch_end(self)
        self.model.eval()
        self.model.finalize()


class ProgressBar(TrainingHook):
    """Shows the epochs and the latest loss of `state` for the duration of a `with` block."""

    def __init__(self, state: TrainingState, title: str = "Training") -> None:
        self._state = state
        self._bar = track_progress(
            None, title, state.epoch_count, "epoch", initial=len(state.epochs)
        )

    def __enter__(self) -> None:
        self._state.hooks.append(self)

    def __exit__(self, *exception_info: object) -> None:
        self._state.hooks.remove(self)
        self._bar.close()

    def on_epoch_end(self, state: TrainingState) -> None:
        self._bar.set_postfix_str(format_terms(state.epochs[-1].terms), refresh=False)
        self._bar.update()


def train(state: TrainingState) -> TrainingState:
    """Train one run to its end, and return `state`."""
    runner = StepRunner()
    with ProgressBar(state):
        while step := state.next_step:
            start_time = read_timer()
            (terms,) = runner.run_step([step])
            state.record_step(terms, read_timer() - start_time)
    return state
