"""LMC (Qu et al., NeurIPS 2023), adapted: a text softmax with virtual classes, plus an image one.

The authors get similar "virtual" classes from ChatGPT, and images of every class from DALL-E.
Here the virtual classes are the nearest nouns, and the images are the support set.

Paper: arXiv 2309.12780. Code: github.com/Harryqu123/LMC
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from utl.cache.word_features import get_word_features
from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.learning.heads import Head
from utl.methods.base import Problem, above_zero, at_least_zero
from utl.methods.clip import ZeroShot
from utl.scores import Decision
from utl.vocabulary.word_filter import WordFilter
from utl.vocabulary.wordnet import load_nouns

TEMPLATE = "This is a photo of a {}"
IMAGE_SCALE = 100


@dataclass(frozen=True)
class LMCSettings:
    virtual_classes: int = at_least_zero(2)  # per known class
    candidates: int = above_zero(4000)  # taken from the start of the noun list, then filtered
    text_weight: float = at_least_zero(0.6, maximum=1)  # of P; Q has 1 - text_weight


def find_nearest_words(classes: Tensor, words: Tensor, top_k: int) -> Tensor:
    """Return the unique indices of the `words` that are among the `top_k` nearest to a class."""
    return (classes @ words.T).topk(min(top_k, len(words)), dim=1).indices.unique()


def encode_virtual_classes(
    problem: Problem, settings: LMCSettings, notes: dict[str, Any]
) -> Tensor:
    """Return the text features [virtual classes, text dim] of the nouns nearest to the classes."""
    backbone = problem.backbone
    words = load_nouns().negative_words[: settings.candidates]
    is_negative = torch.tensor(WordFilter.from_names(problem.class_names).are_unrelated(words))
    allowed = is_negative & torch.tensor(problem.word_filter.are_unrelated(words))
    # The search uses the template for which other methods also cache word features.
    candidates = get_word_features(backbone, words, DEFAULT_TEMPLATE)[allowed]
    name_features = backbone.encode_names(problem.class_names, DEFAULT_TEMPLATE)
    nearest = find_nearest_words(name_features, candidates, settings.virtual_classes)
    virtual_names = [words[index] for index in allowed.nonzero()[nearest.cpu(), 0].tolist()]
    notes["virtual_classes"] = virtual_names
    return backbone.encode_names(virtual_names, TEMPLATE)


def compute_class_means(problem: Problem) -> Tensor:
    """Return the mean support feature of each class, [classes, dim]."""
    class_count = len(problem.class_names)
    sums = torch.zeros(class_count, problem.backbone.dim, device=problem.backbone.device)
    for batch in problem.shots.centres():
        sums.index_add_(0, batch.labels, batch.features)
    return sums / problem.shots.labels.bincount(minlength=class_count).clamp_min(1)[:, None]


def combine_probabilities(text_logits: Tensor, image_logits: Tensor, weight: Tensor) -> Decision:
    """Return weight · P + (1 - weight) · Q, as log-probabilities and as the score `lmc`.

    P is the softmax of `text_logits` [images, classes + virtual classes], and Q that of
    `image_logits` [images, classes]. The virtual classes affect only the score.
    """
    class_count = image_logits.shape[1]
    text_logits = text_logits.double()
    image_term = (1 - weight) * image_logits.double().softmax(dim=1)
    closed_p = weight * text_logits[:, :class_count].softmax(dim=1) + image_term
    open_p = weight * text_logits.softmax(dim=1)[:, :class_count] + image_term
    return Decision(closed_p.clamp_min(1e-300).log().float(), {"lmc": open_p.amax(dim=1)})


class LMCHead(Head):
    kind = "lmc"
    texts: Tensor  # [classes + virtual classes, dim of the first encoder], scaled to give logits
    means: Tensor  # [classes, dim of the image encoders], scaled likewise
    text_weight: Tensor

    def forward(self, features: Tensor) -> Decision:
        text_logits = features[:, : self.texts.shape[1]] @ self.texts.T
        image_logits = features[:, -self.means.shape[1] :] @ self.means.T
        return combine_probabilities(text_logits, image_logits, self.text_weight)


class LMC(ZeroShot):
    """The first encoder gives P. The other encoders give Q, or the first if it is the only one."""

    name = "lmc"
    trainer = "OpenLMC"
    Settings = LMCSettings
    templates = (TEMPLATE,)
    score_rules = ("lmc",)
    adapted = True
    joins_encoders = True
    default_backbone = "ViT-B/16+DINOv2-B/14"
    virtual: Tensor  # [virtual classes, text dim]
    means: Tensor  # [classes, dim], not normalized, so a dot product is a mean cosine

    def __init__(self, backbone: Backbone, problem: Problem, settings: LMCSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.register_initial_buffers(problem, "virtual", "means")

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        virtual = encode_virtual_classes(problem, settings, notes)
        return {"virtual": virtual, "means": compute_class_means(problem)}

    def head(self) -> Head:
        # In concatenated features, each encoder's span has the norm 1 / sqrt(encoders).
        spans = self.backbone.spans
        image_spans = spans[1:] or spans
        texts = torch.cat([self.text_features(), self.virtual])
        return LMCHead(
            texts=self.backbone.logit_scale * math.sqrt(len(spans)) * texts,
            means=IMAGE_SCALE
            * len(spans)
            / len(image_spans)
            * self.means[:, image_spans[0].start :],
            text_weight=texts.new_tensor(self.settings.text_weight, dtype=torch.float64),
        )
