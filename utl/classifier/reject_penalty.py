"""A score penalty for images that are nearer to reject images than to their predicted class.

Reject images are heterogeneous, so they are compared by nearest neighbors, not by a prototype.
For any method, similarity is the cosine in each encoder's whitened space. Logits do not change.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.images.duplicates import group_indices_by_label
from utl.learning.folds import Folds
from utl.learning.support_set import SupportSet, subsample_evenly
from utl.learning.whitened_prototypes import Prototypes, fit_prototypes

PENALTY_SCALE = 10.0  # standard deviations of the out-of-fold scores per unit of cosine gap
MARGIN = 0.1  # the penalty starts at a cosine gap of -MARGIN
MIN_PENALIZED_COSINE = 0.2  # unrelated images reach this cosine to a reject image by chance
SOFTPLUS_BETA = 20.0
MAX_SHOTS_PER_CLASS = 64
CHUNK_SIZE = 512
MASKED_COSINE = -2.0

# The stored name of each buffer.
STORED_BUFFER_NAMES = {
    "encoder_ends": "ends",
    "center": "centre",
    "transform": "transform",
    "shot_labels": "labels",
    "weight": "weight",
    "min_cosine": "min_cosine",
    "shot_features": "shots",
    "reject_features": "rejects",
}


class RejectPenalty(nn.Module):
    """The amount to subtract from a score. Buffers concatenate the encoders along `dim`."""

    encoder_ends: Tensor  # [encoders]: the end of each encoder's columns
    center: Tensor  # [dim]
    transform: Tensor  # [max encoder dim, dim]: each encoder's whitening matrix, zero-padded
    shot_features: Tensor  # [shots, dim], whitened
    shot_labels: Tensor  # [shots]
    reject_features: Tensor  # [rejects, dim], whitened
    weight: Tensor  # scalar
    min_cosine: Tensor  # scalar: the penalty never starts at a lower cosine to the reject images

    def __init__(self, stored_tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for buffer_name, stored_name in STORED_BUFFER_NAMES.items():
            self.register_buffer(buffer_name, stored_tensors[stored_name].clone())
        self.spans = [slice(*span) for span in pairwise([0, *self.encoder_ends.tolist()])]

    @classmethod
    def build_from_features(
        cls,
        spaces: list[Prototypes],
        shot_features: Tensor,
        shot_labels: Tensor,
        reject_features: Tensor,
        weight: float,
    ) -> RejectPenalty:
        """Build the penalty from unwhitened features and each encoder's whitened space."""
        dims = [len(space.center) for space in spaces]
        transforms = [
            functional.pad(space.transform, (0, 0, 0, max(dims) - dim))
            for space, dim in zip(spaces, dims, strict=True)
        ]
        penalty = cls(
            {
                "ends": shot_labels.new_tensor(dims).cumsum(dim=0),
                "centre": torch.cat([space.center for space in spaces]),
                "transform": torch.cat(transforms, dim=1),
                "labels": shot_labels,
                "weight": shot_features.new_tensor(weight),
                "min_cosine": shot_features.new_tensor(MIN_PENALIZED_COSINE),
                "shots": shot_features,
                "rejects": reject_features,
            }
        )
        penalty.shot_features = penalty.whiten_features(shot_features)
        penalty.reject_features = penalty.whiten_features(reject_features)
        return penalty

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return the buffers under their stored names, as the constructor takes them."""
        return {STORED_BUFFER_NAMES[key]: buffer for key, buffer in self.named_buffers()}

    def whiten_features(self, features: Tensor) -> Tensor:
        centered = features - self.center
        parts = [
            centered[:, span] @ self.transform[: span.stop - span.start, span]
            for span in self.spans
        ]
        return torch.cat([functional.normalize(part) for part in parts], dim=1)

    def forward(
        self, features: Tensor, predicted_labels: Tensor, reject_mask: Tensor | None = None
    ) -> Tensor:
        """Return penalties [images]. `reject_mask` [images, rejects] excludes reject images."""
        whitened = self.whiten_features(features)
        is_other_class = self.shot_labels != predicted_labels[:, None]
        reject_similarities = []
        shot_similarities = []
        for span in self.spans:
            reject_cosines = whitened[:, span] @ self.reject_features[:, span].T
            shot_cosines = whitened[:, span] @ self.shot_features[:, span].T
            reject_similarities.append(_average_top_two(reject_cosines, reject_mask))
            shot_similarities.append(_average_top_two(shot_cosines, is_other_class))
        onset = torch.maximum(torch.stack(shot_similarities).mean(dim=0) - MARGIN, self.min_cosine)
        excess = torch.stack(reject_similarities).mean(dim=0) - onset
        return self.weight * functional.softplus(SOFTPLUS_BETA * excess) / SOFTPLUS_BETA

    def score_rejects(
        self, features: Tensor, groups: Tensor, indices: Tensor, predicted_labels: Tensor
    ) -> Tensor:
        """Return the penalties of the reject images at `indices`, each without its own group.

        `features` [rejects, dim] and `groups` [rejects] describe all reject images.
        """
        penalties = []
        chunks = zip(indices.split(CHUNK_SIZE), predicted_labels.split(CHUNK_SIZE), strict=True)
        for chunk, chunk_labels in chunks:
            is_same_group = (groups[chunk, None] == groups).to(predicted_labels.device)
            penalties.append(self(features[chunk], chunk_labels, is_same_group))
        return torch.cat(penalties)


def _average_top_two(cosines: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean of each row's two largest unmasked cosines, or its only unmasked one."""
    if mask is not None:
        cosines = cosines.masked_fill(mask, MASKED_COSINE)
    top = cosines.topk(min(2, cosines.shape[1])).values
    return (top[:, 0] + torch.where(top[:, -1] > MASKED_COSINE, top[:, -1], top[:, 0])) / 2


def fit_penalty(
    support_set: SupportSet,
    reject_features: Tensor,
    folds: Folds,
    predicted_labels: Tensor,
    score_std: float,
) -> tuple[RejectPenalty, Tensor]:
    """Return the penalty, and its out-of-fold value for each shot in `folds.scored_indices`.

    `predicted_labels` and `score_std` are from the out-of-fold predictions for those shots.
    """
    labels = support_set.labels.cpu()
    class_count = int(labels.max()) + 1
    spans = support_set.feature_extractor.backbone.spans
    encoder_spaces = [fit_prototypes(support_set, class_count, folds, span) for span in spans]

    def build_penalty(excluded_fold: int | None) -> RejectPenalty:
        indices = torch.arange(len(labels))
        if excluded_fold is None:
            spaces = [full_space for full_space, _ in encoder_spaces]
        else:
            spaces = [fold_spaces[excluded_fold] for _, fold_spaces in encoder_spaces]
            indices = indices[folds.fold_ids != excluded_fold]
        indices = _subsample_classes(indices, labels)
        return RejectPenalty.build_from_features(
            spaces,
            support_set.features(indices),
            support_set.labels[indices],
            reject_features,
            PENALTY_SCALE * score_std,
        )

    scored_folds = folds.fold_ids[folds.scored_indices]
    penalties = torch.zeros(len(scored_folds), device=support_set.device)
    for fold in scored_folds.unique().tolist():
        penalty = build_penalty(fold)
        for chunk in (scored_folds == fold).nonzero()[:, 0].split(CHUNK_SIZE):
            features = support_set.features(folds.scored_indices[chunk])
            penalties[chunk] = penalty(features, predicted_labels[chunk])
    return build_penalty(None), penalties


def _subsample_classes(indices: Tensor, labels: Tensor) -> Tensor:
    class_indices = [indices[members] for members in group_indices_by_label(labels[indices])]
    return torch.cat([subsample_evenly(members, MAX_SHOTS_PER_CLASS) for members in class_indices])
