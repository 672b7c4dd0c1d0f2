"""M-Tuning (Liao et al., 2023): CoOp with fixed "open words" among the class names.

With GROUP_SIZE, combinatorial tuning and testing (CTT) gives each group of classes its own context
and softmax.

Paper: arXiv 2303.05122. No code was found: docs/other-methods.md says what is unverified.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Problem, Stage, at_least_zero
from utl.methods.coop import ContextLearner, ContextSettings
from utl.scores import Decision, compute_msp
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, WordFilter, read_words


@dataclass(frozen=True)
class MTuningSettings(ContextSettings):
    open_words: int = at_least_zero(20, maximum=500)
    group_size: int = at_least_zero(0)  # the maximum class count of a group; 0 gives one group


def combine_groups(group_logits: list[Tensor], open_word_count: int) -> Decision:
    """CTT: merge each group's logits [images, its classes + open words] by maximum probability."""
    log_probabilities = []
    scores = []
    for logits in group_logits:
        class_count = logits.shape[1] - open_word_count
        log_probabilities.append(logits.double().log_softmax(dim=1)[:, :class_count])
        scores.append(compute_msp(logits, class_count))
    return Decision(torch.cat(log_probabilities, dim=1), {"msp": torch.stack(scores).amax(dim=0)})


class MTuningHead(Head):
    kind = "m-tuning"
    classes: Tensor  # [classes, dim], in each class's group context, multiplied by the logit scale
    words: Tensor  # [groups, open words, dim], likewise

    def forward(self, features: Tensor) -> Decision:
        groups = zip(self.classes.tensor_split(len(self.words)), self.words, strict=True)
        group_logits = [features @ torch.cat(texts).T for texts in groups]
        return combine_groups(group_logits, self.words.shape[1])


class MTuning(ContextLearner):
    name = "m-tuning"
    trainer = "OpenMTuning"
    Settings = MTuningSettings
    score_rules = ("msp",)
    benchmark_settings = MappingProxyType({"imagenet-lt": {"group_size": 20}})

    def __init__(self, backbone: Backbone, problem: Problem, settings: MTuningSettings) -> None:
        super().__init__(backbone, problem, settings)
        filters = (problem.word_filter, WordFilter.from_names(problem.class_names))
        entries = [
            entry
            for entry in read_words(BASIS_WORDS_FILE)
            if all(word_filter.allows(entry) for word_filter in filters)
        ]
        words = [entry.split(",")[0] for entry in entries[: settings.open_words]]
        self.notes["open_words"] = words
        self.words = backbone.embed_names(words, settings.n_ctx)
        class_count = len(self.names)
        group_count = math.ceil(class_count / (settings.group_size or class_count))
        chunks = torch.arange(class_count).tensor_split(group_count)
        self.groups = [range(int(chunk[0]), int(chunk[-1]) + 1) for chunk in chunks]
        self.ctx = self.random_parameter(len(self.groups), settings.n_ctx, backbone.width)

    def text_features(self, group_indices: list[int]) -> tuple[Tensor, ...]:
        """Return the features [its classes + open words, dim] of each group in `group_indices`."""
        suffixes = [
            [*(self.names[label] for label in self.groups[index]), *self.words]
            for index in group_indices
        ]
        prompts = map(self.backbone.prompts, self.ctx[group_indices], suffixes)
        return self.backbone.text_tower(*prompts)

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean cross-entropy of each image within the group of its class."""
        labels = batch.labels
        masks = [(labels >= group.start) & (labels < group.stop) for group in self.groups]
        present_groups = [group for group, mask in enumerate(masks) if mask.any()]
        losses = [
            functional.cross_entropy(
                self.backbone.logits(batch.features[masks[group]], text_features),
                labels[masks[group]] - self.groups[group].start,
                reduction="none",
            )
            for group, text_features in zip(
                present_groups, self.text_features(present_groups), strict=True
            )
        ]
        return torch.cat(losses).mean()

    def stages(self) -> list[Stage]:
        return [Stage([self.ctx], self.loss)]

    def head(self) -> Head:
        classes = []
        words = []
        group_features = self.text_features(list(range(len(self.groups))))
        for features, group in zip(group_features, self.groups, strict=True):
            classes.append(features[: len(group)])
            words.append(features[len(group) :])
        scale = self.backbone.logit_scale
        return MTuningHead(classes=scale * torch.cat(classes), words=scale * torch.stack(words))
