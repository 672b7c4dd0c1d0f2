"""The support set: a run's labelled training images, and their features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.files import hash_json
from utl.images.image_ref import Sample
from utl.images.transforms import CENTER_CROP, ImageTransform

CHUNK_SIZE = 4096  # images per batch of `SupportSet.centres`


class Batch(NamedTuple):
    features: Tensor  # [images, dim], or [images, 1 + patches, dim] if `Method.patches` is set
    labels: Tensor  # [images]
    rows: Tensor = torch.arange(0)  # [images], on the CPU: indices into the support set
    epoch: int = 0  # from 0, counted across the stages
    step: int = 0  # from 0, counted across the epochs and stages


def create_generator(*seed_parts: object) -> torch.Generator:
    """Return a generator seeded by a hash of `seed_parts`. It is on the CPU for every device."""
    return torch.Generator().manual_seed(int(hash_json(seed_parts, 8), 16))


def subsample_evenly(indices: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    sample_count = min(max_count, len(indices))
    return indices[torch.arange(sample_count) * len(indices) // sample_count]


@dataclass(frozen=True)
class SupportSet:
    """Labelled images. An image is encoded when its features are first requested."""

    samples: Sequence[Sample]
    feature_extractor: FeatureExtractor
    seed: int
    precomputed_features: Tensor | None = None  # [images, dim] of the center crops
    groups: Tensor | None = None  # [images]: equal for near-duplicates and images of one object
    _cached_views: set[ImageTransform] = field(
        default_factory=set, init=False, repr=False, compare=False
    )

    @cached_property
    def labels(self) -> Tensor:
        """Class indices [images], on the device."""
        return torch.tensor([sample.label for sample in self.samples]).long().to(self.device)

    @cached_property
    def class_sizes(self) -> Tensor:
        """Image counts [classes], on the device."""
        return self.labels.bincount()

    @property
    def device(self) -> torch.device:
        return self.feature_extractor.backbone.device

    def features(self, rows: Tensor) -> Tensor:
        """Return the center-crop features [len(rows), dim] of the samples with indices `rows`."""
        if not len(rows):
            return torch.zeros(0, self.feature_extractor.backbone.dim, device=self.device)
        return self.load_features(rows, [CENTER_CROP] * len(rows))

    def centres(self) -> Iterator[Batch]:
        """Yield the center-crop features of all samples in order, `CHUNK_SIZE` per batch."""
        for indices in torch.arange(len(self.samples)).split(CHUNK_SIZE):
            yield Batch(self.features(indices), self.labels[indices], indices)

    def load_features(self, indices: Tensor, views: Sequence[ImageTransform]) -> Tensor:
        """Return features [len(indices), dim] on the device, of `indices[i]` under `views[i]`."""
        if self.precomputed_features is not None:
            indices = indices.to(self.precomputed_features.device)
            return self.precomputed_features.index_select(0, indices).to(self.device)
        self.populate_cache(views)
        images = [self.samples[index].image for index in indices.tolist()]
        return self.feature_extractor.read_cached(images, views).to(self.device)

    def populate_cache(self, views: Sequence[ImageTransform]) -> None:
        """Add the features of all samples under each of `views` to the feature store."""
        for view in views:
            if self.precomputed_features is None and view not in self._cached_views:
                self.feature_extractor.populate_cache(
                    [sample.image for sample in self.samples], view
                )
                self._cached_views.add(view)

    def select_subset(self, indices: Tensor) -> Self:
        """Return the support set of the samples at `indices`."""
        features = self.precomputed_features
        return replace(
            self,
            samples=[self.samples[index] for index in indices.tolist()],
            precomputed_features=None if features is None else features[indices],
            groups=None if self.groups is None else self.groups[indices],
        )
