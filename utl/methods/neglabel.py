"""NegLabel (Jiang et al., ICLR 2024): zero-shot CLIP with mined negative labels.

Paper: Negative Label Guided OOD Detection with Pretrained Vision-Language Models.
Code: github.com/XueJiang16/NegLabel
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from utl.cache.word_features import get_word_features
from utl.common.files import hash_json, read_resource_table
from utl.encoders.backbone import Backbone
from utl.learning.heads import Head
from utl.learning.support_set import create_generator
from utl.methods.base import Problem, above_zero, require_setting
from utl.methods.clip import ZeroShot, encode_templates
from utl.scores import Decision

TEMPLATES = {"n": "the nice {}", "a": "This is a {} photo"}  # for nouns and adjectives


@dataclass(frozen=True)
class NegLabelSettings:
    candidates: int = above_zero(100_000)  # the maximum per part of speech; 100,000 takes all
    quantile: float = above_zero(0.95, maximum=1)  # of a word's cosines with the class names
    share: float = above_zero(0.15, maximum=1)  # the fraction of candidates that is kept
    groups: int = above_zero(100)


def mine_negatives(candidates: Tensor, classes: Tensor, quantile: float, fraction: float) -> Tensor:
    """Return the `fraction` of `candidates` [words, dim] least similar to `classes` [classes, dim].

    A candidate's similarity is the `quantile` of its cosines with the classes.
    """
    similarities = torch.cat(
        [(chunk @ classes.T).quantile(quantile, dim=1) for chunk in candidates.split(4096)]
    )
    return candidates[similarities.argsort(stable=True)[: int(fraction * len(candidates))]]


def compute_known_probability(logits: Tensor, negative_logits: Tensor) -> Tensor:
    """Return the total probability of the classes [images], averaged over the groups of negatives.

    `logits` is [images, classes], and `negative_logits` is [images, groups, words].
    """
    log_odds = logits.double().logsumexp(dim=1, keepdim=True) - negative_logits.logsumexp(dim=2)
    return log_odds.sigmoid().mean(dim=1)


class NegLabelHead(Head):
    kind = "neglabel"
    classes: Tensor  # [classes, dim]
    negatives: Tensor  # [groups, words, dim], in float16
    scale: Tensor  # from cosines to logits

    def forward(self, features: Tensor) -> Decision:
        scaled = self.scale * features
        logits = scaled @ self.classes.T
        negative_logits = scaled @ self.negatives.float().flatten(0, 1).T
        score = compute_known_probability(
            logits, negative_logits.unflatten(1, self.negatives.shape[:2])
        )
        return Decision(logits, {"neglabel": score})


class NegLabel(ZeroShot):
    name = "neglabel"
    trainer = "OpenNegLabel"
    Settings = NegLabelSettings
    templates = (TEMPLATES["n"],)
    score_rules = ("neglabel",)
    negatives: Tensor  # [groups, words, dim]

    def __init__(self, backbone: Backbone, problem: Problem, settings: NegLabelSettings) -> None:
        super().__init__(backbone, problem, settings)
        negatives = problem.initial_state["negatives"]
        self.register_buffer("negatives", negatives.to(backbone.device, torch.float16))

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        classes = encode_templates(problem.backbone, problem.class_names, cls.templates)
        rows = read_resource_table("neglabel_words.tsv")
        mined = []
        for part_of_speech, template in TEMPLATES.items():
            words = sorted(
                (row["word"] for row in rows if row["kind"] == part_of_speech), key=hash_json
            )
            words = words[: settings.candidates]
            allowed = torch.tensor(problem.word_filter.are_unrelated(words))
            candidates = get_word_features(problem.backbone, words, template)[allowed]
            mined.append(mine_negatives(candidates, classes, settings.quantile, settings.share))
        negatives = torch.cat(mined)
        expected = f"at most {len(negatives)}, the number of mined negative words"
        require_setting(settings.groups <= len(negatives), "GROUPS", settings.groups, expected)
        word_count = len(negatives) - len(negatives) % settings.groups
        notes["negative_words"] = word_count
        order = torch.randperm(word_count, generator=create_generator("negative words"))
        return {"negatives": negatives[order].unflatten(0, (settings.groups, -1))}

    def head(self) -> Head:
        classes = self.text_features()
        scale = classes.new_tensor(self.backbone.logit_scale)
        return NegLabelHead(classes=classes, negatives=self.negatives, scale=scale)
