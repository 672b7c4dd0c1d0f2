"""Scorers: the members of the ensembles `prototypes`, `prototypes+` and `utl+`.

A scorer gives class logits, both as a term of the head and out of fold for the support set.
Its buffer names are tensor names in stored runs and checkpoints.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from utl.encoders.backbone import Backbone
from utl.learning.ensemble_head import PROTOTYPE_WEIGHT, LogitTerm, PrototypeTerm, TextTerm
from utl.learning.folds import Folds
from utl.learning.support_set import CHUNK_SIZE, SupportSet
from utl.learning.whitened_prototypes import fit_prototypes


class OutOfFoldSamples(NamedTuple):
    """The support samples that are scored while their fold is held out."""

    features: Tensor  # [samples, dim]
    labels: Tensor  # [samples]
    folds: Tensor  # [samples]


class Scorer(nn.Module):
    """Holds the tensors of `state` as buffers on the backbone's device."""

    def __init__(self, state: Mapping[str, Tensor], backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        for name, tensor in state.items():
            self.register_buffer(name, tensor.to(backbone.device))

    def create_term(self) -> LogitTerm:
        """Return the scorer's term of the head, at its default weight."""
        raise NotImplementedError

    def compute_out_of_fold_logits(self, samples: OutOfFoldSamples) -> Tensor:
        """Return the term's logits [samples, classes], each fitted without the sample's fold."""
        raise NotImplementedError


class PrototypeScorer(Scorer):
    """v: the whitened cosine similarity to each class mean, in one encoder's features."""

    centre: Tensor
    transform: Tensor
    directions: Tensor
    held_cosines: Tensor  # [samples, classes]: out-of-fold similarities

    def __init__(self, state: Mapping[str, Tensor], backbone: Backbone, span: slice) -> None:
        super().__init__(state, backbone)
        self.span = span

    @staticmethod
    def fit_state(
        support_set: SupportSet, class_count: int, folds: Folds, span: slice, shrinkage: float
    ) -> dict[str, Tensor]:
        """Return the state dict for the encoder whose feature columns are `span`."""
        prototypes, by_fold = fit_prototypes(support_set, class_count, folds, span, shrinkage)
        features = support_set.features(folds.scored_indices)[:, span]
        scored_folds = folds.fold_ids[folds.scored_indices]
        similarities = features.new_zeros(len(features), class_count)
        for fold, fold_prototypes in by_fold.items():
            mask = scored_folds == fold
            similarities[mask] = fold_prototypes.compute_similarities(features[mask])
        return {**prototypes.to_state_dict(), "held_cosines": similarities}

    def create_term(self) -> LogitTerm:
        return PrototypeTerm(self.centre, self.transform, self.directions, start=self.span.start)

    def compute_out_of_fold_logits(self, samples: OutOfFoldSamples) -> Tensor:
        return PROTOTYPE_WEIGHT * self.held_cosines


class NameScorer(Scorer):
    """z: the zero-shot logit of each class name, minus the log-sum-exp over negative words."""

    classes: Tensor  # [classes, text dim], multiplied by the logit scale
    negatives: Tensor  # float16 [words, text dim], scaled likewise; unrelated to known classes
    allowed: Tensor  # bool [words]: also unrelated to unknown classes

    def __init__(self, state: Mapping[str, Tensor], backbone: Backbone, weight: float) -> None:
        super().__init__(state, backbone)
        self.weight = weight

    @staticmethod
    def fit_state(
        backbone: Backbone, name_features: Tensor, negatives: Tensor, allowed: Tensor
    ) -> dict[str, Tensor]:
        """Return the state dict for the unit text features of the class names and the words."""
        scale = backbone.joined_logit_scale
        return {
            "classes": scale * name_features,
            "negatives": (scale * negatives).half(),
            "allowed": allowed,
        }

    def create_term(self) -> LogitTerm:
        return TextTerm(self.classes, self.negatives[self.allowed], self.weight)

    def compute_out_of_fold_logits(self, samples: OutOfFoldSamples) -> Tensor:
        """The term does not depend on the support set. Chunks bound the [samples, words] logits."""
        term = self.create_term()
        return torch.cat([term(chunk) for chunk in samples.features.split(CHUNK_SIZE)])
