"""ARPL (Chen et al., TPAMI 2021), adapted: RPL with an angular term and a margin.

Paper: Adversarial Reciprocal Points Learning for Open Set Recognition. Code: github.com/iCGY96/ARPL
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from utl.learning.support_set import Batch
from utl.methods.feature_baselines import PointHead, compute_distances, gather_targets
from utl.methods.rpl import RPL
from utl.scores import Decision, compute_mls


def compute_arpl_logits(embeddings: Tensor, points: Tensor) -> Tensor:
    """Return e = d - z·m [images, classes], for `embeddings` z and reciprocal `points` m."""
    return compute_distances(embeddings, points) - embeddings @ points.T


def compute_arpl_loss(
    embeddings: Tensor, points: Tensor, labels: Tensor, radius: Tensor, weight: float
) -> Tensor:
    """Return CE(e, y) + λ max(0, d_y - R + 1)."""
    target_distances = gather_targets(compute_distances(embeddings, points), labels)
    margin_loss = (target_distances - radius + 1).relu().mean()
    logits = compute_arpl_logits(embeddings, points)
    return functional.cross_entropy(logits, labels) + weight * margin_loss


class ARPLHead(PointHead):
    kind = "arpl"

    def forward(self, features: Tensor) -> Decision:
        logits = compute_arpl_logits(self.embed(features), self.points)
        return Decision(logits, {"mls": compute_mls(logits, len(self.points))})


class ARPL(RPL):
    name = "arpl"
    trainer = "OpenARPL"
    score_rules = ("mls",)
    head_type = ARPLHead

    def loss(self, batch: Batch) -> Tensor:
        embeddings = self.embed(batch.features)
        weight = self.settings.weight
        return compute_arpl_loss(embeddings, self.points, batch.labels, self.radius, weight)
