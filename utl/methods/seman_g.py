"""SEMAN-G (Huang et al., CVPR 2022), adapted: a negative prototype generated per episode.

The base weights are the base classes' mean image features, and word vectors are text features.

Paper: Task-Adaptive Negative Envision for Few-Shot Open-Set Recognition.
Code: github.com/shiyuanh/TANE
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.methods.base import Classifier, Problem
from utl.methods.id_like import compute_known_log_odds
from utl.methods.meta_learning import WAY_COUNT, Episode, MetaLearner, make_query_labels
from utl.methods.settings import OptimiserSettings
from utl.scores import Decision

INITIAL_SCALE = 10.0


class ClassEmbeddings(NamedTuple):
    visual: Tensor  # [classes, dim]
    words: Tensor  # [classes, word dim]


def compute_cosines(queries: Tensor, prototypes: Tensor) -> Tensor:
    return functional.normalize(queries, dim=1) @ functional.normalize(prototypes, dim=1).T


def compute_open_logits(
    queries: Tensor, prototypes: Tensor, negatives: Tensor, scale: Tensor
) -> Tensor:
    """Return logits [queries, classes + 1]. The last column is for the mean of `negatives`."""
    return scale * compute_cosines(
        queries, torch.cat([prototypes, negatives.mean(dim=0, keepdim=True)])
    )


def compute_task_loss(
    queries: Tensor, labels: Tensor, prototypes: Tensor, negatives: Tensor, scale: Tensor
) -> Tensor:
    """Return the cross-entropy with one unknown label, plus a loss on the per-class negatives."""
    logits = compute_open_logits(queries, prototypes, negatives, scale)
    one_hot = functional.one_hot(labels, logits.shape[1])[:, :-1].to(logits)
    distances = 1 - scale * compute_cosines(queries, negatives)
    separation_loss = functional.binary_cross_entropy_with_logits(distances, one_hot)
    return functional.cross_entropy(logits, labels) + separation_loss


class BaseAttention(nn.Module):
    """Adds to each class a sum of base weights, with attention over visual and word similarity."""

    def __init__(self, linear: Callable[[int, int], nn.Linear], dim: int, word_dim: int) -> None:
        super().__init__()

        def create_projection(in_features: int) -> nn.Linear:
            layer = linear(in_features, dim)
            layer.register_parameter("bias", None)
            return layer

        self.map_words = nn.Sequential(
            linear(word_dim, word_dim), nn.LeakyReLU(0.1), linear(word_dim, word_dim)
        )
        # `gate`, `query` and `key` take the concatenated visual and word vectors of a class.
        self.gate = linear(dim + word_dim, dim + word_dim)
        self.query = create_projection(dim + word_dim)
        self.key = create_projection(dim + word_dim)
        self.value = create_projection(dim)
        self.output = create_projection(dim)

    def forward(self, classes: ClassEmbeddings, base: ClassEmbeddings) -> Tensor:
        queries = self.query(torch.cat([classes.visual, self.map_words(classes.words)], dim=1))
        memory = torch.cat(base, dim=1)
        gated = memory * (1 + self.gate(memory.mean(dim=0)).sigmoid())
        # The key projection is applied to the queries, which are fewer than the base classes.
        attention_logits = queries @ self.key.weight @ gated.T / math.sqrt(queries.shape[1])
        return classes.visual + self.output(
            self.value(attention_logits.softmax(dim=1) @ base.visual)
        )


class SemanG(MetaLearner):
    name = "seman-g"
    trainer = "SEMANG"
    score_rules = ("odds",)
    default_optimiser = OptimiserSettings(lr=0.03, max_epoch=65, warmup_epoch=0, sgd_nesterov=True)
    needs_text = True
    joins_encoders = True

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        self.base_text = backbone.encode_names(problem.class_names, DEFAULT_TEMPLATE)
        sizes = backbone.dim, self.base_text.shape[1]
        self.calibrator = BaseAttention(self.create_linear, *sizes)
        self.negator = BaseAttention(self.create_linear, *sizes)
        self.scale = nn.Parameter(torch.tensor(INITIAL_SCALE, device=backbone.device))

    def standardize_words(self, text_features: Tensor) -> Tensor:
        """Return `text_features` standardized by the statistics of the base class names."""
        center = self.base_text.mean(dim=0)
        return (text_features - center) / (self.base_text - center).std().clamp_min(1e-8)

    @cached_property
    def base_classes(self) -> ClassEmbeddings:
        means = torch.stack([features.mean(dim=0) for features in self.base_features])
        return ClassEmbeddings(means, self.standardize_words(self.base_text))

    def generate_prototypes(
        self, classes: ClassEmbeddings, base: ClassEmbeddings
    ) -> tuple[Tensor, Tensor]:
        """Return the prototype and the negative prototype of each class, both [classes, dim]."""
        mapped = base._replace(words=self.calibrator.map_words(base.words))
        prototypes = self.calibrator(classes, mapped)
        return prototypes, self.negator(classes._replace(visual=prototypes), base)

    def compute_episode_loss(self, episode: Episode) -> Tensor:
        """Return the task's loss plus that of the task with known and unknown classes swapped."""
        visual, words = self.base_classes
        is_base = ~torch.isin(torch.arange(len(words)), episode.classes)
        classes = ClassEmbeddings(episode.support.mean(dim=1), words[episode.classes])
        base = ClassEmbeddings(visual[is_base], words[is_base])
        prototypes, negatives = self.generate_prototypes(classes, base)
        labels = make_query_labels(episode.queries.shape[1], prototypes.device)

        def compute_loss(first_known: int) -> Tensor:
            queries = episode.queries.roll(first_known, dims=0).flatten(0, 1)
            known = slice(first_known, first_known + WAY_COUNT)
            return compute_task_loss(
                queries, labels, prototypes[known], negatives[known], self.scale
            )

        return compute_loss(0) + compute_loss(WAY_COUNT)

    def classifier(self) -> Classifier:
        names = self.episode_problem.class_names
        support, labels = self.load_support()
        means = torch.stack([support[labels == label].mean(dim=0) for label in range(len(names))])
        words = self.standardize_words(self.backbone.encode_names(names, DEFAULT_TEMPLATE))
        prototypes, negatives = self.generate_prototypes(
            ClassEmbeddings(means, words), self.base_classes
        )

        def classify_features(features: Tensor) -> Decision:
            logits = compute_open_logits(
                self.prepare_features(features), prototypes, negatives, self.scale
            )
            return Decision(logits[:, :-1], {"odds": compute_known_log_odds(logits, len(names))})

        return classify_features
