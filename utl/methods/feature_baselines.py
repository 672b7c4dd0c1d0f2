"""Base classes of the traditional methods, adapted from whole networks to frozen features."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from utl.encoders.backbone import Backbone
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Method, Problem, Stage, above_zero, at_least_zero
from utl.methods.settings import OptimiserSettings

POINT_STD = 0.1
# Names of the standardization buffers in stored files.
MEAN_NAME = "centre"  # [dim]
STD_NAME = "spread"  # scalar


def standardize_features(module: nn.Module, features: Tensor) -> Tensor:
    """Return (features - mean) / std, with the standardization buffers of `module`."""
    return (features - getattr(module, MEAN_NAME)) / getattr(module, STD_NAME)


class StandardizedMethod(Method):
    """A method that trains a small network on image features, and uses no text.

    Encoder features lie in a narrow cone, so they are centered and scaled to unit variance.
    """

    adapted = True
    needs_text = False
    default_optimiser = OptimiserSettings(
        lr=0.1, max_epoch=100, warmup_epoch=0, lr_scheduler="single_step", stepsize=(30,)
    )
    default_batch_size = 64

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        self.register_initial_buffers(problem, MEAN_NAME, STD_NAME)

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        backbone = problem.backbone
        mean = torch.zeros(backbone.dim, device=backbone.device)
        for batch in problem.shots.centres():
            global_features = batch.features[:, 0] if cls.patches else batch.features
            mean += global_features.sum(dim=0) / len(problem.shots.samples)
        variance = (1 - mean.square().sum()) / backbone.dim  # the features have unit length
        return {MEAN_NAME: mean, STD_NAME: variance.clamp_min(1e-8).sqrt()}

    def standardize_features(self, features: Tensor) -> Tensor:
        return standardize_features(self, features)

    def get_head_tensors(self, linear: nn.Linear) -> dict[str, Tensor]:
        """Return the buffers of a `StandardizedHead` whose first layer is `linear`."""
        statistics = {name: self.get_buffer(name) for name in (MEAN_NAME, STD_NAME)}
        return {**statistics, **dict(linear.named_parameters())}

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    def stages(self) -> list[Stage]:
        return [Stage(list(self.parameters()), self.loss)]


class StandardizedHead(Head):
    """A head that first standardizes the features and applies a linear layer."""

    weight: Tensor  # [outputs, dim]
    bias: Tensor  # [outputs]

    def embed(self, features: Tensor) -> Tensor:
        return nn.functional.linear(standardize_features(self, features), self.weight, self.bias)


@dataclass(frozen=True)
class PointSettings:
    dim: int = above_zero(128)  # of the embedding
    weight: float = at_least_zero(0.1)  # λ, the weight of the regularization term


def compute_distances(embeddings: Tensor, points: Tensor) -> Tensor:
    """Return the mean squared difference of each embedding and each point, [images, classes]."""
    squared_norms = embeddings.square().sum(dim=1, keepdim=True) + points.square().sum(dim=1)
    return (squared_norms - 2 * embeddings @ points.T) / points.shape[1]


def gather_targets(values: Tensor, labels: Tensor) -> Tensor:
    """Return values[i, labels[i]] for each image i, from `values` [images, classes]."""
    return values.gather(1, labels[:, None])[:, 0]


class PointHead(StandardizedHead):
    points: Tensor  # [classes, outputs]


class PointMethod(StandardizedMethod):
    """A method that learns a linear embedding, and one point per class in its space."""

    Settings = PointSettings
    head_type: ClassVar[type[PointHead]]

    def __init__(self, backbone: Backbone, problem: Problem, settings: PointSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.linear = self.create_linear(backbone.dim, settings.dim)
        class_count = len(problem.class_names)
        self.points = self.random_parameter(class_count, settings.dim, std=POINT_STD)

    def embed(self, features: Tensor) -> Tensor:
        return self.linear(self.standardize_features(features))

    def head(self) -> Head:
        return self.head_type(points=self.points, **self.get_head_tensors(self.linear))
