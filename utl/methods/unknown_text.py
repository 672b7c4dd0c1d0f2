"""The scorer u of `utl+`: class logits relative to learned unknown texts.

Each fold has its own texts, trained without that fold's samples, which gives out-of-fold logits.
Inference uses the mean of the folds' text features.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_CONTEXT
from utl.learning.ensemble_head import LogitTerm, TextTerm
from utl.learning.scorers import OutOfFoldSamples, Scorer
from utl.methods.utl import compute_uls_losses, compute_unknown_words

# Offsets change a text feature faster than a context does, and overfit the support set more.
# Both the offsets and the scorer's weight are therefore scaled down.
OFFSET_SCALE = 0.25
OFFSET_WEIGHT_FACTOR = 0.5
# Names in stored state dicts.
TEXT_OFFSETS_NAME = "own"  # [folds, classes + unknown words, text dim]
SHARED_OFFSET_NAME = "shared"  # [folds, 1, text dim]


class UnknownTextScorer(Scorer):
    parameter_names: ClassVar[tuple[str, ...]]  # the trained entries of the state dict

    def __init__(
        self, state: Mapping[str, Tensor], backbone: Backbone, class_count: int, weight: float
    ) -> None:
        buffers = {name: state[name] for name in state if name not in self.parameter_names}
        super().__init__(buffers, backbone)
        for name in self.parameter_names:
            self.register_parameter(name, nn.Parameter(state[name].to(backbone.device).clone()))
        self.class_count = class_count
        self.weight = weight

    def text_features(self) -> Tensor:
        """Return unit features [folds, classes + unknown words, text dim]."""
        raise NotImplementedError

    def loss(
        self, features: Tensor, labels: Tensor, sample_weights: Tensor, smoothing: float
    ) -> Tensor:
        """Return the sum of the folds' ULS losses, with `sample_weights` [folds, images]."""
        text_features = self.text_features()
        logits = self.backbone.logits(features, text_features.flatten(0, 1))
        logits_by_fold = logits.chunk(len(text_features), dim=1)
        fold_losses = []
        for fold_logits, weights in zip(logits_by_fold, sample_weights, strict=True):
            losses = compute_uls_losses(fold_logits, labels, self.class_count, smoothing)
            fold_losses.append(weights @ losses / weights.sum().clamp_min(1e-12))
        return torch.stack(fold_losses).sum()

    def create_term(self) -> LogitTerm:
        return self._create_text_term(self.text_features().mean(dim=0))

    def compute_out_of_fold_logits(self, samples: OutOfFoldSamples) -> Tensor:
        logits = samples.features.new_zeros(len(samples.features), self.class_count)
        for fold, text_features in enumerate(self.text_features()):
            mask = samples.folds == fold
            logits[mask] = self._create_text_term(text_features)(samples.features[mask])
        return logits

    def _create_text_term(self, text_features: Tensor) -> LogitTerm:
        scaled = self.backbone.joined_logit_scale * text_features
        return TextTerm(scaled[: self.class_count], scaled[self.class_count :], self.weight)


class OpenContextScorer(UnknownTextScorer):
    """Learns UTL's open context and unknown words through the text encoder."""

    parameter_names = ("ctx", "mixture")
    ctx: Tensor  # [folds, tokens, width]
    mixture: Tensor  # [folds, unknown words, components]
    basis: Tensor  # [components, word_length, width]

    def __init__(
        self,
        state: Mapping[str, Tensor],
        backbone: Backbone,
        class_names: Sequence[str],
        weight: float,
    ) -> None:
        super().__init__(state, backbone, len(class_names), weight)
        *self.names, self.full_stop = backbone.embed_names([*class_names, ""], self.ctx.shape[1])

    @staticmethod
    def create_state(backbone: Backbone, basis: Tensor, fold_count: int) -> dict[str, Tensor]:
        """Return `basis`, and contexts initialized to the tokens of "a photo of a"."""
        context = backbone.embed(backbone.tokenize(DEFAULT_CONTEXT))
        return {"ctx": context.repeat(fold_count, 1, 1), "basis": basis}

    def text_features(self) -> Tensor:
        prompts = []
        for ctx, mixture in zip(self.ctx, self.mixture, strict=True):
            words = compute_unknown_words(mixture, self.basis)
            unknown_suffixes = [torch.cat([word, self.full_stop]) for word in words]
            prompts.append(self.backbone.prompts(ctx, [*self.names, *unknown_suffixes]))
        return torch.stack(self.backbone.text_tower(*prompts))


class TextOffsetScorer(UnknownTextScorer):
    """Learns in feature space, without the text encoder: an offset per text, and a shared one."""

    parameter_names = (TEXT_OFFSETS_NAME, SHARED_OFFSET_NAME)
    texts: Tensor  # [classes + unknown words, text dim]

    def __init__(
        self, state: Mapping[str, Tensor], backbone: Backbone, class_count: int, weight: float
    ) -> None:
        super().__init__(state, backbone, class_count, OFFSET_WEIGHT_FACTOR * weight)

    @staticmethod
    def create_state(
        name_features: Tensor, negatives: Tensor, unknown_count: int, fold_count: int
    ) -> dict[str, Tensor]:
        """Return zero offsets. Each unknown text is the mean of one chunk of `negatives`."""
        means = torch.stack([chunk.mean(dim=0) for chunk in negatives.tensor_split(unknown_count)])
        texts = torch.cat([name_features, functional.normalize(means)])
        offsets = texts.new_zeros(fold_count, *texts.shape)
        shared_offset = torch.zeros_like(offsets[:, :1])
        return {"texts": texts, TEXT_OFFSETS_NAME: offsets, SHARED_OFFSET_NAME: shared_offset}

    def text_features(self) -> Tensor:
        offsets = getattr(self, TEXT_OFFSETS_NAME) + getattr(self, SHARED_OFFSET_NAME)
        return functional.normalize(self.texts + OFFSET_SCALE * offsets, dim=-1)
