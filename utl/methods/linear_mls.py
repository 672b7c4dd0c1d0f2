"""Vaze et al.'s baseline (ICLR 2022), adapted: a linear classifier, scored by its largest logit.

Paper: Open-Set Recognition: a Good Closed-Set Classifier is All You Need?
Code: github.com/sgvaze/osr_closed_set_all_you_need
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Problem
from utl.methods.feature_baselines import StandardizedHead, StandardizedMethod
from utl.scores import Decision, compute_mls


class LinearHead(StandardizedHead):
    kind = "linear-mls"

    def forward(self, features: Tensor) -> Decision:
        logits = self.embed(features)
        return Decision(logits, {"mls": compute_mls(logits, len(self.bias))})


class LinearMLS(StandardizedMethod):
    name = "linear-mls"
    trainer = "OpenLinearMLS"
    score_rules = ("mls",)

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        self.linear = self.create_linear(backbone.dim, len(problem.class_names))

    def loss(self, batch: Batch) -> Tensor:
        logits = self.linear(self.standardize_features(batch.features))
        return functional.cross_entropy(logits, batch.labels)

    def head(self) -> Head:
        return LinearHead(**self.get_head_tensors(self.linear))
