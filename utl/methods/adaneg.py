"""AdaNeg (Zhang and Zhang, NeurIPS 2024): NegLabel with a memory bank of earlier test images.

Paper: arXiv 2410.20149. Code: github.com/YBZh/OpenOOD-VLM
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from utl.methods.base import Classifier, above_zero, at_least_zero
from utl.methods.neglabel import NegLabel, NegLabelSettings, compute_known_probability
from utl.scores import Decision


@dataclass(frozen=True)
class AdaNegSettings(NegLabelSettings):
    groups: int = above_zero(5)
    memory: int = above_zero(10)  # L, the number of images stored per class or negative word
    threshold: float = above_zero(0.5, maximum=1)  # on NegLabel's score
    gap: float = at_least_zero(0.5, maximum=1)  # the ignored fraction on each side of it
    sharpness: float = at_least_zero(5.5)  # β; at 0, all images share the task-adaptive proxies
    text_weight: float = above_zero(0.1)  # λ


class MemoryBank:
    """The classifier of one test stream. Its labels are the classes, then the negative words."""

    def __init__(
        self, classes: Tensor, negatives: Tensor, scale: float, settings: AdaNegSettings
    ) -> None:
        self.class_count = len(classes)
        self.scale = scale
        self.settings = settings
        self.texts = torch.cat([classes, negatives])  # [labels, dim]
        # [labels, 1 + memory, dim]: a label's text feature, then its image features or zeros
        self.slots = functional.pad(self.texts[:, None], (0, 0, 0, settings.memory))
        self.entropies = torch.full((len(self.texts), settings.memory), math.inf)

    def __call__(self, features: Tensor) -> Decision:
        """Store the confident images of `features` [images, dim], and then classify all."""
        settings = self.settings
        class_count = self.class_count
        text_logits = self.scale * features @ self.texts.T
        text_scores = self.compute_scores(text_logits)
        is_known = text_scores > settings.threshold + settings.gap * (1 - settings.threshold)
        is_unknown = text_scores < settings.threshold * (1 - settings.gap)
        self.store_features(features[is_known], text_logits[is_known, :class_count], 0)
        negative_logits = text_logits[is_unknown, class_count:]
        self.store_features(features[is_unknown], negative_logits, class_count)

        has_images = self.entropies[:, 0].isfinite().to(features.device)
        proxy_logits = text_logits.clone()
        proxy_cosines = self.compute_proxy_cosines(features, self.slots[has_images])
        proxy_logits[:, has_images] = self.scale * proxy_cosines
        proxy_log_p = math.log(settings.text_weight) + proxy_logits.log_softmax(dim=1)
        logits = text_logits.log_softmax(dim=1).logaddexp(proxy_log_p)
        scores = self.compute_scores(proxy_logits) + settings.text_weight * text_scores
        return Decision(logits[:, :class_count], {"adaneg": scores})

    def compute_scores(self, logits: Tensor) -> Tensor:
        """Return NegLabel's scores [images] for `logits` [images, labels]."""
        negative_logits = logits[:, self.class_count :].unflatten(1, (self.settings.groups, -1))
        return compute_known_probability(logits[:, : self.class_count], negative_logits)

    def store_features(self, features: Tensor, logits: Tensor, first_label: int) -> None:
        """Store each image under its predicted label, evicting the entry of highest entropy."""
        entropies = torch.special.entr(logits.softmax(dim=1)).sum(dim=1).tolist()
        labels = (first_label + logits.argmax(dim=1)).tolist()
        for feature, label, entropy in zip(features, labels, entropies, strict=True):
            slot = int(self.entropies[label].argmax())
            if entropy < self.entropies[label, slot]:
                self.slots[label, 1 + slot] = feature
                self.entropies[label, slot] = entropy

    def compute_proxy_cosines(self, features: Tensor, slots: Tensor) -> Tensor:
        """Return cosines [images, labels] with the similarity-weighted sum of each label's slots.

        The norms come from the slots' Gram matrices, which avoids a tensor [images, labels, dim].
        """
        cosines = slots @ features.T  # [labels, slots, images]
        is_empty = ~slots.any(dim=2, keepdim=True)
        weights = (self.settings.sharpness * cosines).masked_fill(is_empty, -math.inf).softmax(1)
        norms = (weights * (slots @ slots.mT @ weights)).sum(dim=1).sqrt()
        return ((weights * cosines).sum(dim=1) / norms).T


class AdaNeg(NegLabel):
    name = "adaneg"
    trainer = "OpenAdaNeg"
    Settings = AdaNegSettings
    score_rules = ("adaneg",)
    adapts_to_stream = True

    def classifier(self) -> Classifier:
        negatives = functional.normalize(self.negatives.flatten(0, 1).float(), dim=1)
        return MemoryBank(self.text_features(), negatives, self.backbone.logit_scale, self.settings)
