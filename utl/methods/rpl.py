"""RPL (Chen et al., ECCV 2020), adapted: classification by distance from reciprocal points.

Paper: Learning Open Set Network with Discriminative Reciprocal Points. Code: github.com/iCGY96/ARPL
"""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.learning.support_set import Batch
from utl.methods.base import Problem
from utl.methods.feature_baselines import (
    PointHead,
    PointMethod,
    PointSettings,
    compute_distances,
    gather_targets,
)
from utl.scores import Decision, compute_msp


def compute_rpl_loss(distances: Tensor, labels: Tensor, radius: Tensor, weight: float) -> Tensor:
    """Return CE(d, y) + λ (d_y - R)², for `distances` d [images, classes]."""
    radius_loss = (gather_targets(distances, labels) - radius).square().mean()
    return functional.cross_entropy(distances, labels) + weight * radius_loss


class RPLHead(PointHead):
    kind = "rpl"

    def forward(self, features: Tensor) -> Decision:
        logits = compute_distances(self.embed(features), self.points)
        return Decision(logits, {"msp": compute_msp(logits, len(self.points))})


class RPL(PointMethod):
    name = "rpl"
    trainer = "OpenRPL"
    score_rules = ("msp",)
    head_type: ClassVar[type[PointHead]] = RPLHead

    def __init__(self, backbone: Backbone, problem: Problem, settings: PointSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.radius = self.random_parameter(1, std=0)

    def loss(self, batch: Batch) -> Tensor:
        distances = compute_distances(self.embed(batch.features), self.points)
        return compute_rpl_loss(distances, batch.labels, self.radius, self.settings.weight)
