"""Pseudo-labelling of an unlabelled pool, which has images of known and unknown classes.

High-scoring images shift the class prototypes. Low-scoring images become pseudo-unknown examples,
and similarity to them lowers the score. Similar images that score low are an unknown class only if
the rest of the pool contrasts with them, so a burst counts as one image, and a class's penalty is
relative to that of its best images. `docs/utl-plus.md` has the equations.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.images.duplicates import (
    FEATURE_RADIUS_FRACTION,
    MIN_DISTANCE,
    cluster_pairs,
    find_close_pairs,
)
from utl.learning.support_set import SupportSet, subsample_evenly

LOW_SCORE_QUANTILE = 0.25  # a score is low if it is below this quantile of the known scores
REJECTED_QUANTILE = 0.05  # an image below this quantile shifts no prototype
FALSE_UNKNOWN_RATE = 0.1  # the fraction of known images that is pseudo-labelled as unknown
DEFAULT_UNKNOWN_FRACTION = 0.25  # assumed if there are no out-of-fold scores to estimate it from
NEIGHBOR_COUNT = 8
MIN_PENALIZED_COSINE = 0.15  # a lower similarity to a pseudo-unknown image has no penalty
DUPLICATE_COSINE = 0.98  # above this, the query is the pool image itself or a near-duplicate
MIN_BURST_COSINE = 0.6  # whitened; a shared background makes raw features close across classes
BURST_RADIUS_FACTOR = 1.5  # on the distance to a burst's farthest image, to cover unseen frames
REFERENCES_PER_CLASS = 3
# A class is exempt from a multiple of its reference images' mean penalty. The multiple is
# EXEMPTION_SLOPE times the class's fraction of the pool above EXEMPTION_START, or MIN_EXEMPTION.
MIN_EXEMPTION = 0.25
EXEMPTION_START = 0.1
EXEMPTION_SLOPE = 2.5
ITERATION_COUNT = 3
MAX_UNKNOWN_COUNT = 4096
CHUNK_SIZE = 2048

WhiteningFunction = Callable[[Tensor], Tensor]  # from features to whitened unit vectors


class UnlabelledAdapter(nn.Module):
    """Adds the prototype shifts to the logits, and penalizes the score near pseudo-unknowns."""

    # The buffer names are the tensor names in stored models.
    shifts: Tensor  # [classes, dim]: the change in each whitened class mean, scaled to logits
    unknowns: Tensor  # float16 [images, dim]: whitened features of the pseudo-unknown images
    weight: Tensor  # scalar: the weight of the penalty
    min_cosine: Tensor  # scalar: a lower cosine has no penalty
    max_cosines: Tensor  # [images]: above this, the query belongs to that image's burst
    exemptions: Tensor  # [classes]: the similarity that has no penalty

    def __init__(
        self,
        shifts: Tensor,
        unknowns: Tensor,
        weight: Tensor,
        min_cosine: Tensor,
        max_cosines: Tensor,
        exemptions: Tensor,
    ) -> None:
        super().__init__()
        self.register_buffer("shifts", shifts.clone())
        self.register_buffer("unknowns", unknowns.clone())
        self.register_buffer("weight", weight.clone())
        self.register_buffer("min_cosine", min_cosine.clone())
        self.register_buffer("max_cosines", max_cosines.clone())
        self.register_buffer("exemptions", exemptions.clone())

    def compute_similarity(self, whitened: Tensor) -> Tensor:
        """Return the similarity [images] of `whitened` [images, dim] to the pseudo-unknowns."""
        cosines = whitened @ self.unknowns.float().T
        # A pool image is excluded from its own neighbors, so it is scored like a new image.
        cosines = cosines.masked_fill(cosines > self.max_cosines, 0)
        similarities = (cosines - self.min_cosine).relu()
        nearest = similarities.topk(min(NEIGHBOR_COUNT, len(self.unknowns))).values
        return nearest.sum(dim=1) / NEIGHBOR_COUNT

    def exempt_images(self, whitened: Tensor, labels: Tensor) -> None:
        """Raise each class's exemption to the mean similarity of its rows in `whitened`."""
        similarities = torch.cat([*map(self.compute_similarity, whitened.split(CHUNK_SIZE))])
        means = torch.zeros_like(self.exemptions).scatter_reduce(
            0, labels, similarities, "mean", include_self=False
        )
        self.exemptions = torch.maximum(self.exemptions, means)

    def forward(self, logits: Tensor, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [images, classes] and scores [images]. `whitened` is [images, dim]."""
        logits = logits + whitened @ self.shifts.T
        excess = self.compute_similarity(whitened) - self.exemptions[logits.argmax(dim=1)]
        return logits, logits.amax(dim=1) - self.weight * excess.relu()

    def forward_in_chunks(self, logits: Tensor, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output of `forward`, computed on `CHUNK_SIZE` images at a time."""
        outputs = map(self, logits.split(CHUNK_SIZE), whitened.split(CHUNK_SIZE))
        logit_chunks, score_chunks = zip(*outputs, strict=True)
        return torch.cat(logit_chunks), torch.cat(score_chunks)


class PseudoLabels(NamedTuple):
    """An assignment of pool images to the known classes and to the unknown class."""

    known_indices: Tensor  # [known images]
    known_labels: Tensor  # [known images]
    unknown_indices: Tensor  # [unknown images]
    purity: float  # the estimated fraction of unknown images among those with a low score
    reference_indices: Tensor  # [references]: the highest-scoring images of each predicted class
    reference_weights: Tensor  # [classes, references]: from their similarities to the exemptions


class UnlabelledPool(NamedTuple):
    features: Tensor  # [images, dim]: one image per burst
    max_cosines: Tensor  # [images]: the whitened cosine that delimits each image's burst
    class_count: int
    shift_scale: float  # logits per unit of cosine, for the prototype shifts
    penalty_scale: float  # logits per unit of cosine, for the pseudo-unknown penalty

    def assign_pseudo_labels(
        self,
        logits: Tensor,
        known_scores: Tensor,
        support_set: SupportSet,
        whiten: WhiteningFunction,
    ) -> PseudoLabels:
        """Alternate between ranking the pool and refitting the adapter to that ranking.

        `logits` [images, classes] are those of the pool without an adapter. `known_scores` are the
        out-of-fold scores of the support set, from which the unknown fraction is estimated.
        """
        image_count = len(logits)
        scores = logits.amax(dim=1)
        is_accepted = torch.ones_like(scores, dtype=torch.bool)
        if len(known_scores):
            is_accepted = scores > known_scores.quantile(REJECTED_QUANTILE)
            low_count = int((scores < known_scores.quantile(LOW_SCORE_QUANTILE)).sum())
        else:
            low_known_fraction = LOW_SCORE_QUANTILE * (1 - DEFAULT_UNKNOWN_FRACTION)
            low_count = round(image_count * (DEFAULT_UNKNOWN_FRACTION + low_known_fraction))
        excess_fraction = low_count / image_count - LOW_SCORE_QUANTILE
        unknown_fraction = max(0.0, excess_fraction / (1 - LOW_SCORE_QUANTILE))
        purity = unknown_fraction * image_count / max(low_count, 1)
        top_per_class = round((1 - unknown_fraction) * image_count / self.class_count)
        selected_fraction = unknown_fraction + FALSE_UNKNOWN_RATE * (1 - unknown_fraction)
        unknown_count = max(1, round(image_count * selected_fraction))

        references = select_references(logits)

        def create_labels(known: Tensor, labels: Tensor, candidates: Tensor) -> PseudoLabels:
            unknown = candidates[~torch.isin(candidates, references[0])]
            if not len(unknown):  # a stored adapter needs one image, which then has no weight
                return PseudoLabels(known, labels, candidates[:1], 0.0, *references)
            unknown = subsample_evenly(unknown, MAX_UNKNOWN_COUNT)
            return PseudoLabels(known, labels, unknown, purity, *references)

        order = rank_by_score(logits, scores, top_per_class)
        pseudo_labels = create_labels(order[:0], order[:0], order[: max(low_count, 1)])
        whitened = whiten(self.features)
        for _ in range(ITERATION_COUNT):
            adapter = self.fit_adapter(pseudo_labels, support_set, whiten)
            adapted_logits, scores = adapter.forward_in_chunks(logits, whitened)
            order = rank_by_score(adapted_logits, scores, top_per_class)
            known_indices = order[low_count:][is_accepted[order[low_count:]]]
            known_labels = adapted_logits[known_indices].argmax(dim=1)
            pseudo_labels = create_labels(known_indices, known_labels, order[:unknown_count])
        return pseudo_labels

    def fit_adapter(
        self, pseudo_labels: PseudoLabels, support_set: SupportSet, whiten: WhiteningFunction
    ) -> UnlabelledAdapter:
        def sum_by_class(features: Tensor, labels: Tensor) -> Tensor:
            """Return [classes, dim + 1]: the sum of whitened features, then the sample count."""
            one_hot = functional.one_hot(labels, self.class_count).T.float()
            return one_hot @ functional.pad(whiten(features), (0, 1), value=1.0)

        batch_sums = [sum_by_class(batch.features, batch.labels) for batch in support_set.centres()]
        support_sums = torch.stack(batch_sums).sum(dim=0)
        known_features = self.features[pseudo_labels.known_indices]
        joint_sums = support_sums + sum_by_class(known_features, pseudo_labels.known_labels)
        joint_means = joint_sums[:, :-1] / joint_sums[:, -1:]
        support_means = support_sums[:, :-1] / support_sums[:, -1:]
        adapter = UnlabelledAdapter(
            shifts=self.shift_scale * (joint_means - support_means),
            unknowns=whiten(self.features[pseudo_labels.unknown_indices]).half(),
            weight=support_sums.new_tensor(self.penalty_scale * pseudo_labels.purity),
            min_cosine=support_sums.new_tensor(MIN_PENALIZED_COSINE),
            max_cosines=self.max_cosines[pseudo_labels.unknown_indices],
            exemptions=support_sums.new_zeros(self.class_count),
        )
        references = whiten(self.features[pseudo_labels.reference_indices])
        similarities = adapter.compute_similarity(references)
        adapter.exemptions = pseudo_labels.reference_weights @ similarities
        return adapter


def merge_bursts(
    features: Tensor, class_distance: float, whiten: WhiteningFunction
) -> tuple[Tensor, Tensor]:
    """Return `features` and `max_cosines` of an `UnlabelledPool`, from `features` [images, dim].

    `class_distance` is the typical cosine distance between two distinct images of a class.
    """
    whitened = whiten(features)
    pairs = find_close_pairs(
        features.cpu(), max(FEATURE_RADIUS_FRACTION * class_distance, MIN_DISTANCE)
    )
    cosines = [
        (whitened[chunk[:, 0]] * whitened[chunk[:, 1]]).sum(dim=1)
        for chunk in pairs.split(CHUNK_SIZE)
    ]
    is_burst = torch.cat(cosines).cpu() > MIN_BURST_COSINE
    cluster_ids = cluster_pairs(pairs[is_burst], len(features)).to(features.device)
    distances = 1 - (whitened * whitened[cluster_ids]).sum(dim=1)
    radii = torch.zeros_like(distances).scatter_reduce(0, cluster_ids, distances, "amax")
    indices = cluster_ids.unique()
    return features[indices], (1 - BURST_RADIUS_FACTOR * radii[indices]).clamp_max(DUPLICATE_COSINE)


def select_references(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return `reference_indices` and `reference_weights` for `logits` [images, classes].

    A reference is never pseudo-unknown. If a class dominates the pool, little else shows what
    known images score in that domain: its low scores may be a domain shift, and must not fall.
    """
    scores, labels = logits.max(dim=1)
    class_count = logits.shape[1]
    order = scores.argsort(descending=True)
    indices = order[_rank_within_class(labels[order]) < REFERENCES_PER_CLASS]
    fractions = labels.bincount(minlength=class_count) / len(labels)
    multiples = (EXEMPTION_SLOPE * (fractions - EXEMPTION_START)).clamp_min(MIN_EXEMPTION)
    one_hot = functional.one_hot(labels[indices], class_count).T.float()
    return indices, multiples[:, None] * functional.normalize(one_hot, p=1)


def rank_by_score(logits: Tensor, scores: Tensor, top_per_class: int) -> Tensor:
    """Return indices by ascending `scores`, with each class's `top_per_class` moved to the end.

    The class of an image is the argmax of `logits`. This keeps a known class that has uniformly
    low scores, because of a domain shift in the pool, from being pseudo-labelled as unknown.
    """
    order = scores.argsort(descending=True)
    is_top = _rank_within_class(logits.argmax(dim=1)[order]) < top_per_class
    return torch.cat([order[is_top], order[~is_top]]).flip(0)


def _rank_within_class(labels: Tensor) -> Tensor:
    """Return for each entry of `labels` the number of earlier entries with the same label."""
    sorted_labels, sort_indices = labels.sort(stable=True)
    class_starts = torch.searchsorted(sorted_labels, sorted_labels)
    return (torch.arange(len(labels), device=labels.device) - class_starts)[sort_indices.argsort()]
