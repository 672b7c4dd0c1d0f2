"""GL-MCM (Miyai et al., 2023): the global MCM score plus the maximum over patches.

Paper: Global and Local Maximum Concept Matching for Zero-Shot Out-of-Distribution Detection.
Code: github.com/AtsuMiyai/GL-MCM
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from utl.learning.heads import Head
from utl.methods.clip import ZeroShot
from utl.methods.mcm import MCM, compute_mcm_score
from utl.scores import Decision

GLOBAL_LOCAL_RULES = ("gl-mcm", "mcm")


@dataclass(frozen=True)
class GLMCMSettings:
    local_weight: float = 1.0  # λ


def compute_gl_mcm_scores(cosines: Tensor, local_weight: Tensor | float) -> dict[str, Tensor]:
    """Return GL-MCM and MCM from `cosines` [images, 1 + patches, classes], the global one first."""
    scores = compute_mcm_score(cosines)
    global_scores = scores[:, 0]
    local_scores = scores[:, 1:].amax(dim=1)
    return {"gl-mcm": global_scores + local_weight * local_scores, "mcm": global_scores}


class GlobalLocalHead(Head):
    """Takes features with patches, [images, 1 + patches, dim]."""

    kind = "gl-mcm"
    classes: Tensor  # [classes, dim]
    scale: Tensor  # from cosines to logits
    local_weight: Tensor

    @classmethod
    def from_text_features(
        cls, classes: Tensor, scale: float, local_weight: float
    ) -> GlobalLocalHead:
        weight = classes.new_tensor(local_weight)
        return cls(classes=classes, scale=classes.new_tensor(scale), local_weight=weight)

    def forward(self, features: Tensor) -> Decision:
        cosines = features @ self.classes.T
        scores = compute_gl_mcm_scores(cosines, self.local_weight)
        return Decision(self.scale * cosines[:, 0], scores)


class GLMCM(ZeroShot):
    name = "gl-mcm"
    trainer = "OpenGLMCM"
    Settings = GLMCMSettings
    templates = MCM.templates
    score_rules = GLOBAL_LOCAL_RULES
    patches = True

    def head(self) -> Head:
        return GlobalLocalHead.from_text_features(
            self.text_features(), self.backbone.logit_scale, self.settings.local_weight
        )
