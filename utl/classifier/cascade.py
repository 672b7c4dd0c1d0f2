"""`utl predict --fast`: int8, and a cascade that skips the second encoder for confident images.

The second encoder's features are estimated from the first encoder's by kernel ridge regression on
the features that the model stores. The head and the reject penalty then run unchanged. The
constants were tuned on training images.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.training_index import TrainingSetIndex
from utl.encoders.backbone import Backbone
from utl.encoders.devices import disable_gradients
from utl.encoders.int8_linear import get_weight_bits, is_int8_available
from utl.learning.ensemble_head import EnsembleHead

if TYPE_CHECKING:
    from utl.methods.base import Classifier

RIDGE_ALPHA = 0.05
RESIDUAL_SCALE = 0.8  # below 1, because whitening shrinks a real residual
COSINE_MARGIN = 0.35  # assumed maximum error of an estimate, as a cosine of the second encoder
MAX_REGRESSION_SAMPLES = 8192  # the regression's time is cubic in the sample count

# Maps features [images, dim] to logits [images, classes] and scores [images].
type DecisionFunction = Callable[[Tensor], tuple[Tensor, Tensor]]

logger = logging.getLogger(__name__)


class FeatureEstimator:
    """RBF kernel ridge regression from one encoder's unit features to another encoder's."""

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self.inputs = inputs
        self.target_mean = targets.mean(dim=0)
        self.bandwidth = 2 * inputs.var(dim=0, correction=0).sum().clamp_min(1e-6)
        kernel = self._compute_kernel(inputs)
        kernel.diagonal().add_(RIDGE_ALPHA)
        self.weights = torch.linalg.solve(kernel, targets - self.target_mean)
        self.residual_direction = torch.linalg.eigh(targets.T @ targets).eigenvectors[:, 0]

    def __call__(self, features: Tensor) -> Tensor:
        estimates = self.target_mean + self._compute_kernel(features) @ self.weights
        # Normalizing a short estimate would inflate its similarity to a class. The missing norm is
        # added along the direction in which the targets have the least energy.
        residual_norms = (1 - estimates.square().sum(dim=1, keepdim=True)).relu().sqrt()
        return estimates + RESIDUAL_SCALE * residual_norms * self.residual_direction

    def _compute_kernel(self, features: Tensor) -> Tensor:
        return (2 * (features @ self.inputs.T - 1) / self.bandwidth).exp()


class Cascade(FeatureExtractor):
    """A feature extractor whose output is valid only for `decide`, and is never cached.

    `margin` is in units of the score. With `encode_unknowns`, the second encoder also runs for all
    images below `threshold`, because clustering needs their exact features.
    """

    def __init__(
        self,
        backbone: Backbone,
        training_features: Tensor,
        decide: DecisionFunction,
        threshold: float,
        margin: float,
        encode_unknowns: bool,
    ) -> None:
        super().__init__(backbone)
        self.decide = decide
        self.threshold = threshold
        self.margin = margin
        self.encode_unknowns = encode_unknowns
        with disable_gradients(backbone.device):
            features = functional.normalize(training_features.to(backbone.device, torch.float32))
            self.feature_estimator = FeatureEstimator(*backbone.split(features))

    def encode_batch(self, pixels: Sequence[Sequence[np.ndarray]]) -> Tensor:
        backbone = self.backbone
        first_encoder, second_encoder = backbone.image_encoders
        first_features = self.encode_pixels([arrays[0] for arrays in pixels], first_encoder)
        with disable_gradients(backbone.device):
            second_features = self.feature_estimator(first_features.to(backbone.device)).cpu()
            estimates = backbone.join([first_features, second_features]).to(backbone.device)
            if indices := self.find_uncertain(estimates):
                second_pixels = [pixels[index][1] for index in indices]
                second_features[indices] = self.encode_pixels(second_pixels, second_encoder)
        return backbone.join([first_features, second_features])

    def find_uncertain(self, features: Tensor) -> list[int]:
        """Return the indices of the images whose prediction an error of `margin` could change."""
        logits, scores = self.decide(features)
        score_gap = scores - self.threshold
        best_logit, second_logit = logits.topk(2).values.T
        is_uncertain = torch.minimum(score_gap, best_logit - second_logit) < self.margin
        if not self.encode_unknowns:
            is_uncertain &= score_gap >= -self.margin
        return is_uncertain.nonzero()[:, 0].tolist()


def quantize_backbone(backbone: Backbone) -> Backbone:
    """Return `backbone` in int8 if it supports that and the CPU has VNNI, or else unchanged."""
    encoders = backbone.image_encoders
    has_vnni = (
        is_int8_available(backbone.image_device) and get_weight_bits() == 8
    )  # 7 bits without VNNI
    if has_vnni and all(encoder.uses_fast_tower for encoder in encoders):
        backbone = Backbone([encoder.model for encoder in encoders], "cpu", "int8")
    logger.info("Fast mode runs in %s", backbone.precision)
    return backbone


def create_fast_extractor(
    backbone: Backbone,
    training_index: TrainingSetIndex | None,
    head: Classifier | None,
    decide: DecisionFunction,
    threshold: float,
    encode_unknowns: bool,
) -> FeatureExtractor:
    """Return a `Cascade` if the model supports one, or else the full extractor, and log which."""
    backbone = quantize_backbone(backbone)
    encoders = backbone.image_encoders
    if len(encoders) != 2:
        reason = f"it needs 2 encoders, and the backbone has {len(encoders)}"
    elif training_index is None or training_index.features is None:
        reason = "the model stores no training features. Run utl fit again"
    elif not isinstance(head, EnsembleHead):
        reason = "it needs at least 2 classes, and the method utl+, prototypes+ or prototypes"
    elif len(features := training_index.get_all_features()) > MAX_REGRESSION_SAMPLES:
        reason = f"the model stores {len(features)} features, more than {MAX_REGRESSION_SAMPLES}"
    else:
        first_name, second_name = (encoder.name for encoder in encoders)
        logger.info("Fast mode runs %s only where %s is unsure", second_name, first_name)
        margin = COSINE_MARGIN * float(head.prototype_terms[1].weight)
        return Cascade(backbone, features, decide, threshold, margin, encode_unknowns)
    logger.info("Fast mode skips no encoder: %s", reason)
    return FeatureExtractor(backbone)
