"""MCM (Ming et al., NeurIPS 2022): zero-shot CLIP, scored by the softmax of the raw cosines.

Paper: arXiv 2211.13445. Reference code: github.com/AtsuMiyai/GL-MCM
"""

from __future__ import annotations

from torch import Tensor

from utl.learning.heads import Head
from utl.methods.clip import ZeroShot
from utl.scores import Decision


def compute_mcm_score(cosines: Tensor) -> Tensor:
    """Return the maximum softmax probability over the last axis, at a temperature of 1."""
    return cosines.double().softmax(dim=-1).amax(dim=-1)


class MCMHead(Head):
    kind = "mcm"
    classes: Tensor  # [classes, dim]
    scale: Tensor  # from cosines to logits

    def forward(self, features: Tensor) -> Decision:
        cosines = features @ self.classes.T
        return Decision(self.scale * cosines, {"mcm": compute_mcm_score(cosines)})


class MCM(ZeroShot):
    name = "mcm"
    trainer = "OpenMCM"
    templates = ("a photo of a {}",)
    score_rules = ("mcm",)

    def head(self) -> Head:
        classes = self.text_features()
        return MCMHead(classes=classes, scale=classes.new_tensor(self.backbone.logit_scale))
