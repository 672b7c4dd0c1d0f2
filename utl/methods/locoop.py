"""LoCoOp (Miyai et al., NeurIPS 2023): CoOp with entropy maximization on background patches.

Paper: arXiv 2306.01293. Code: github.com/AtsuMiyai/LoCoOp
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import above_zero, at_least_zero
from utl.methods.coop import CoOp, CoOpSettings
from utl.methods.gl_mcm import GLOBAL_LOCAL_RULES, GlobalLocalHead


@dataclass(frozen=True)
class LoCoOpSettings(CoOpSettings):
    entropy_weight: float = at_least_zero(0.25)  # λ
    top_share: float = above_zero(0.2, maximum=1)  # k, as a fraction of the class count
    local_weight: float = 1.0  # GL-MCM's λ


def compute_background_entropy(patch_logits: Tensor, labels: Tensor, top_k: int) -> Tensor:
    """Return the mean entropy of the patches whose `top_k` classes exclude the image's label.

    `patch_logits` is [images, patches, classes].
    """
    is_background = (patch_logits.topk(top_k, dim=2).indices != labels[:, None, None]).all(dim=2)
    probabilities = patch_logits[is_background].softmax(dim=1)
    return -(probabilities * (probabilities + 1e-5).log()).sum() / max(1, len(probabilities))


class LoCoOp(CoOp):
    name = "locoop"
    trainer = "OpenLoCoOp"
    Settings = LoCoOpSettings
    score_rules = GLOBAL_LOCAL_RULES
    patches = True

    def loss(self, batch: Batch) -> Tensor:
        logits = self.backbone.logits(batch.features, self.text_features())
        top_k = max(1, round(self.settings.top_share * len(self.names)))
        entropy = compute_background_entropy(logits[:, 1:], batch.labels, top_k)
        closed_loss = functional.cross_entropy(logits[:, 0], batch.labels)
        return closed_loss - self.settings.entropy_weight * entropy

    def head(self) -> Head:
        return GlobalLocalHead.from_text_features(
            self.text_features(), self.backbone.logit_scale, self.settings.local_weight
        )
