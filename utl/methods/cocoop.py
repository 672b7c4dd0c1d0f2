"""CoCoOp (Zhou et al., CVPR 2022): a context plus an image-conditioned offset.

Paper: arXiv 2203.05557. Code: github.com/KaiyangZhou/CoOp
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_CONTEXT
from utl.learning.support_set import Batch
from utl.methods.base import Classifier, Method, Problem, Stage
from utl.methods.settings import OptimiserSettings
from utl.scores import decide

REDUCTION_RATIO = 16  # the meta-network's input dim over its hidden dim
CHUNK_SIZE = 32  # images per text encoder call at inference


class CoCoOp(Method):
    name = "cocoop"
    trainer = "OpenCoCoOp"
    encodes_text_per_image = True
    default_optimiser = OptimiserSettings(max_epoch=10)
    default_batch_size = 1

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        self.ctx = nn.Parameter(backbone.embed(backbone.tokenize(DEFAULT_CONTEXT)))
        self.names = backbone.embed_names(problem.class_names, len(self.ctx))
        hidden_dim = backbone.dim // REDUCTION_RATIO
        self.meta_net = nn.Sequential(
            self.create_linear(backbone.dim, hidden_dim),
            nn.ReLU(),
            self.create_linear(hidden_dim, backbone.width),
        )

    def logits(self, features: Tensor) -> Tensor:
        """Return logits [images, classes], each row from the context of its own image."""
        contexts = self.ctx + self.meta_net(features)[:, None]  # [images, tokens, width]
        prompts = [self.backbone.prompts(context, self.names) for context in contexts]
        text_features = torch.stack(self.backbone.text_tower(*prompts))  # [images, classes, dim]
        return self.backbone.logit_scale * (text_features @ features[..., None])[..., 0]

    def loss(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.logits(batch.features), batch.labels)

    def stages(self) -> list[Stage]:
        return [Stage(list(self.parameters()), self.loss)]

    def classifier(self) -> Classifier:
        return lambda features: decide(
            torch.cat([self.logits(chunk) for chunk in features.split(CHUNK_SIZE)])
        )
