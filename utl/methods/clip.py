"""Zero-shot CLIP (Radford et al., 2021).

Paper: arXiv 2103.00020. Code: github.com/openai/CLIP
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.learning.heads import Head, TextHead
from utl.methods.base import Method, Problem


def encode_templates(
    backbone: Backbone, class_names: Sequence[str], templates: Sequence[str]
) -> Tensor:
    """Return each class's normalized mean text feature over `templates`, [classes, dim]."""
    features = [backbone.encode_names(class_names, template) for template in templates]
    return functional.normalize(torch.stack(features).mean(dim=0), dim=-1)


class ZeroShot(Method):
    name = "clip"
    trainer = "OpenCLIP"
    templates: ClassVar[Sequence[str]] = (DEFAULT_TEMPLATE,)

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        self.class_names = problem.class_names

    def text_features(self) -> Tensor:
        return encode_templates(self.backbone, self.class_names, self.templates)

    def head(self) -> Head:
        return TextHead(classes=self.backbone.logit_scale * self.text_features())
