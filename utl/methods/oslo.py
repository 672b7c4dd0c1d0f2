"""OSLO (Boudiaf et al., CVPR 2023): transductive refinement of prototypes on all test images.

Paper: arXiv 2301.08390. Code: github.com/ebennequin/few-shot-open-set
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.methods.base import Classifier, Method, Problem, above_zero
from utl.scores import Decision


@dataclass(frozen=True)
class OSLOSettings:
    rounds: int = above_zero(2)
    inlier_temperature: float = above_zero(0.05)
    class_temperature: float = above_zero(0.1)


def classify_queries(
    support: Tensor, labels: Tensor, queries: Tensor, settings: OSLOSettings
) -> Decision:
    """Classify all `queries` jointly. The score is the log-odds of ξ, the inlier probability."""
    center = torch.cat([support, queries]).mean(dim=0)
    support = functional.normalize(support - center, dim=1)
    queries = functional.normalize(queries - center, dim=1)
    sums = functional.one_hot(labels).T.to(support) @ support  # [classes, dim]
    assignments = queries.new_full((len(queries), len(sums)), 1 / len(sums))
    cosines = queries @ functional.normalize(sums, dim=1).T
    for _ in range(settings.rounds):
        log_odds = (assignments * cosines).sum(dim=1) / settings.inlier_temperature
        inlier_probabilities = log_odds.sigmoid()[:, None]
        assignments = (inlier_probabilities * cosines / settings.class_temperature).softmax(dim=1)
        prototypes = sums + (inlier_probabilities * assignments).T @ queries
        cosines = queries @ functional.normalize(prototypes, dim=1).T
    return Decision(cosines, {"inlier": log_odds.double()})


class OSLO(Method):
    name = "oslo"
    trainer = "OSLO"
    Settings = OSLOSettings
    score_rules = ("inlier",)
    transductive = True
    needs_text = False
    support_features: Tensor  # [shots, dim]
    support_labels: Tensor

    def __init__(self, backbone: Backbone, problem: Problem, settings: OSLOSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.register_initial_buffers(problem, "support_features", "support_labels")

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        features = torch.cat([batch.features for batch in problem.shots.centres()])
        return {"support_features": features, "support_labels": problem.shots.labels}

    def classifier(self) -> Classifier:
        return lambda queries: classify_queries(
            self.support_features, self.support_labels, queries, self.settings
        )
