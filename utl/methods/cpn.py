"""CPN (Yang et al., TPAMI 2020), adapted: classification by distance to learned prototypes.

Paper: Convolutional Prototype Network for Open Set Recognition.
Code: github.com/iCGY96/ARPL, which reimplements it.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from utl.learning.support_set import Batch
from utl.methods.feature_baselines import PointHead, PointMethod, compute_distances, gather_targets
from utl.scores import Decision, compute_msp


def compute_cpn_loss(distances: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Return CE(-d, y) + λ d_y / 2, for `distances` d [images, classes]."""
    prototype_loss = gather_targets(distances, labels).mean() / 2
    return functional.cross_entropy(-distances, labels) + weight * prototype_loss


class CPNHead(PointHead):
    kind = "cpn"

    def forward(self, features: Tensor) -> Decision:
        logits = -compute_distances(self.embed(features), self.points)
        return Decision(logits, {"msp": compute_msp(logits, len(self.points))})


class CPN(PointMethod):
    name = "cpn"
    trainer = "OpenCPN"
    score_rules = ("msp",)
    head_type = CPNHead

    def loss(self, batch: Batch) -> Tensor:
        distances = compute_distances(self.embed(batch.features), self.points)
        return compute_cpn_loss(distances, batch.labels, self.settings.weight)
