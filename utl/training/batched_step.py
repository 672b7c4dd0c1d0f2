"""Shares text tower calls between the losses of several runs, with no change to their methods.

Each loss runs in a greenlet, a coroutine that can be suspended anywhere. It is suspended when it
calls the tower. When all are suspended or finished, one tower call encodes all their prompts.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from utl.common.errors import UTLError
from utl.encoders.fast.text_tower import INTERCEPTOR, Prompts, TextTower
from utl.methods.base import LossOutput
from utl.training.loss_terms import LossTerms
from utl.training.step import StepRunner, TrainingStep


class _TowerCall(NamedTuple):
    tower: TextTower
    groups: Sequence[Prompts]


class BatchedStepRunner(StepRunner):
    """`token_utilizations[i]` is the number of micro-batches that run i filled in the last step."""

    def __init__(self) -> None:
        super().__init__(self._compute_batched_losses)
        self.token_utilizations: list[float] = []
        self._unused_calls: set[object] = set()

    def run_step(self, steps: Sequence[TrainingStep]) -> list[LossTerms]:
        terms = super().run_step(steps)
        # Unbatched, their parameters get no gradient. Here they get zeros, and weight decay acts.
        if self._unused_calls:
            raise UTLError("A method computes text features that its loss does not use.")
        return terms

    def _compute_batched_losses(self, steps: Sequence[TrainingStep]) -> list[LossOutput]:
        self.token_utilizations = [0.0] * len(steps)
        coroutines = [greenlet(partial(self._compute_loss, index)) for index in range(len(steps))]

        def resume(index: int, value: object) -> Any:
            """Return the run's next `_TowerCall`, or its loss."""
            with steps[index].trainer.rng_state:
                return coroutines[index].switch(value)

        outputs = [resume(index, step) for index, step in enumerate(steps)]
        while calls := _select_calls(outputs):
            tower = next(iter(calls.values())).tower
            groups = [group for call in calls.values() for group in call.groups]
            features = iter(tower.encode(groups))
            for index, call in calls.items():
                run_features = tuple(islice(features, len(call.groups)))
                if len(calls) > 1 and run_features[0].requires_grad:
                    self._track_gradient_use(run_features)
                outputs[index] = resume(index, run_features)
        return outputs

    def _compute_loss(self, run_index: int, step: TrainingStep) -> LossOutput:
        INTERCEPTOR.set(partial(self._intercept_call, run_index, getcurrent().parent))
        return step.trainer.stage.loss(step.batch)

    def _intercept_call(
        self, run_index: int, scheduler: greenlet, tower: TextTower, groups: Sequence[Prompts]
    ) -> tuple[Tensor, ...]:
        # Grad and autocast modes are thread-local, so a run that changed one cannot be suspended.
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(tower.runtime.device.type):
            return tower.encode(groups)
        self.token_utilizations[run_index] += tower.get_token_utilization(groups)
        return scheduler.switch(_TowerCall(tower, groups))

    def _track_gradient_use(self, features: Sequence[Tensor]) -> None:
        """Keep an entry in `_unused_calls` until a gradient reaches one of `features`."""
        call_id = object()
        self._unused_calls.add(call_id)

        def mark_used(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._unused_calls.discard(call_id)

        for group_features in features:
            group_features.register_hook(mark_used)


def _select_calls(outputs: Sequence[object]) -> dict[int, _TowerCall]:
    """Return the pending calls to the first requested tower, by run index."""
    calls = {index: call for index, call in enumerate(outputs) if isinstance(call, _TowerCall)}
    if not calls:
        return {}
    tower = next(iter(calls.values())).tower
    return {index: call for index, call in calls.items() if call.tower is tower}
