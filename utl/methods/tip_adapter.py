"""Tip-Adapter (Zhang et al., ECCV 2022): zero-shot logits plus a key-value cache model.

Paper: arXiv 2207.09519. Code: github.com/gaopengcuhk/Tip-Adapter
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Method, OutOfFoldOutput, Problem, Stage, above_zero, at_least_zero
from utl.methods.clip_pe import PromptEnsemble
from utl.methods.settings import OptimiserSettings
from utl.scores import Decision, decide


@dataclass(frozen=True)
class TipAdapterSettings:
    """The authors' initial values for ImageNet. Their hyperparameter search is not run."""

    cache_weight: float = at_least_zero(1.17)  # the paper's alpha
    sharpness: float = above_zero(1.0)  # the paper's beta


def compute_tip_adapter_logits(features: Tensor, model: TipAdapter | TipAdapterHead) -> Tensor:
    """Return the zero-shot logits plus alpha Σ exp(-beta (1 - cosine)) over each class's keys."""
    affinities = (model.sharpness * (features @ model.shot_keys.T - 1)).exp()  # [images, shots]
    return features @ model.classes.T + affinities @ model.votes


class TipAdapterHead(Head):
    kind = "tip-adapter"
    classes: Tensor  # [classes, dim], multiplied by the logit scale
    shot_keys: Tensor  # [shots, dim]
    votes: Tensor  # [shots, classes]: the cache values, multiplied by `cache_weight`
    sharpness: Tensor

    def forward(self, features: Tensor) -> Decision:
        return decide(compute_tip_adapter_logits(features, self))


class TipAdapter(PromptEnsemble):
    name = "tip-adapter"
    trainer = "OpenTipAdapter"
    Settings = TipAdapterSettings
    classes: Tensor
    shot_keys: Tensor
    votes: Tensor
    sharpness: Tensor

    def __init__(self, backbone: Backbone, problem: Problem, settings: TipAdapterSettings) -> None:
        super().__init__(backbone, problem, settings)
        keys = problem.initial_state["shot_keys"].to(backbone.device)
        self.shot_keys = nn.Parameter(
            keys.clone(), requires_grad=self.has_training_stages(backbone.name)
        )
        self.register_initial_buffers(problem, "votes")
        self.register_buffer("classes", backbone.logit_scale * self.text_features())
        self.register_buffer("sharpness", keys.new_tensor(settings.sharpness))

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        keys = torch.cat([batch.features for batch in problem.shots.centres()])
        values = functional.one_hot(problem.shots.labels, len(problem.class_names)).float()
        # The values of every class get the same sum, which removes the bias to large classes.
        class_sizes = values.sum(dim=0)
        values *= settings.cache_weight * class_sizes.mean() / class_sizes.clamp_min(1)
        return {"shot_keys": keys, "votes": values}

    def head(self) -> Head:
        return TipAdapterHead(**self.state_dict())

    def held_out(self, problem: Problem, fit: Callable[[Problem], Method]) -> OutOfFoldOutput:
        def fit_with_rescaled_values(fold_problem: Problem) -> Method:
            """Compensate for the smaller cache, which would lower the logits and the threshold."""
            model = fit(fold_problem)
            size_ratio = len(problem.shots.samples) / len(fold_problem.shots.samples)
            model.get_buffer("votes").mul_(size_ratio)
            return model

        return super().held_out(problem, fit_with_rescaled_values)


class TipAdapterF(TipAdapter):
    name = "tip-adapter-f"
    trainer = "OpenTipAdapterF"
    default_optimiser = OptimiserSettings(
        name="adamw", lr=0.001, max_epoch=20, warmup_epoch=0, weight_decay=0.01
    )
    default_batch_size = 256

    def loss(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(
            compute_tip_adapter_logits(batch.features, self), batch.labels
        )

    def stages(self) -> list[Stage]:
        return [Stage(list(self.parameters()), self.loss)]
