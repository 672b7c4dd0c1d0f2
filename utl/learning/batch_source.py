"""Sources of training batches: cached features, or features of fresh random crops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, count, repeat

import torch
from torch import Tensor

from utl.cache.device_crops import DeviceCropEncoder, supports_device_crops
from utl.images.transforms import CENTER_CROP, ImageTransform, RandomCrop
from utl.learning.support_set import Batch, SupportSet, create_generator

FRESH_CROPS = -1
MAX_RESIDENT_BYTES = 2**28  # larger feature sets are read from the store batch by batch


@dataclass(frozen=True)
class BatchConfig:
    """How batches are drawn.

    `crops` is 0 for the center crop, V > 0 for one of V cached random crops per image and step,
    or `FRESH_CROPS` for a new random crop in every epoch.
    """

    batch_size: int = 32
    shuffle: bool = True
    crops: int = 0
    crop_scale: tuple[float, float] = (0.08, 1.0)

    def make_random_crops(self, crop_count: int) -> list[ImageTransform]:
        """Return the first `crop_count` cacheable random crops."""
        return [RandomCrop(str(index), self.crop_scale) for index in range(crop_count)]


def describe_crops(crops: int) -> str:
    """Return the label of `BatchConfig.crops` that results.json stores."""
    return {0: "centre crop", FRESH_CROPS: "fresh crops"}.get(crops, f"{crops} cached crops")


class BatchSource(ABC):
    """The batches of an epoch depend only on the seed and the epoch, so a run can resume."""

    def __init__(self, support_set: SupportSet, config: BatchConfig) -> None:
        self.support_set = support_set
        self.config = config

    def __len__(self) -> int:
        """Batches per epoch. As in Dassl, a partial batch is dropped unless it is the only one."""
        return max(1, len(self.support_set.samples) // self.config.batch_size)

    @abstractmethod
    def prepare(self) -> None:
        """Do the image work that all epochs share. It is not counted as training time."""

    def iter_batches(self, epoch: int) -> Iterator[Batch]:
        generator = create_generator("batches", self.support_set.seed, epoch)
        sample_count = len(self.support_set.samples)
        if self.config.shuffle:
            order = torch.randperm(sample_count, generator=generator)
        else:
            order = torch.arange(sample_count)
        order = order[: len(self) * self.config.batch_size]
        labels = self.support_set.labels[self._copy_to_device(order)]
        yield from map(
            Batch,
            self._iter_features(order, epoch, generator),
            labels.split(self.config.batch_size),
            order.split(self.config.batch_size),
            repeat(epoch),
            count(epoch * len(self)),
        )

    @abstractmethod
    def _iter_features(
        self, order: Tensor, epoch: int, generator: torch.Generator
    ) -> Iterator[Tensor]:
        """Yield features [batch_size, dim] on the device for the sample indices in `order`."""

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        """Copy without waiting for the kernels that are queued on a GPU."""
        return tensor.to(self.support_set.device, non_blocking=True)


class CachedFeatureSource(BatchSource):
    """Draws one of a fixed number of views per image, whose features are in the store."""

    @cached_property
    def views(self) -> list[ImageTransform]:
        return self.config.make_random_crops(self.config.crops) or [CENTER_CROP]

    def prepare(self) -> None:
        self.support_set.populate_cache(self.views)

    def _iter_features(
        self, order: Tensor, epoch: int, generator: torch.Generator
    ) -> Iterator[Tensor]:
        view_order = torch.randint(len(self.views), order.shape, generator=generator)
        batch_size = self.config.batch_size
        if self._resident_features is not None:
            pairs = self._copy_to_device(torch.stack([view_order, order]))
            for view_indices, indices in pairs.split(batch_size, dim=1):
                yield self._resident_features[view_indices, indices]
            return
        for view_indices, indices in torch.stack([view_order, order]).split(batch_size, dim=1):
            views = [self.views[index] for index in view_indices.tolist()]
            yield self.support_set.load_features(indices, views)

    @cached_property
    def _resident_features(self) -> Tensor | None:
        """Features [views, images, ...] on the device, or None above `MAX_RESIDENT_BYTES`."""
        indices = torch.arange(len(self.support_set.samples))
        feature_bytes = self.support_set.load_features(indices[:1], self.views[:1]).nbytes
        if feature_bytes * len(indices) * len(self.views) > MAX_RESIDENT_BYTES:
            return None
        return torch.stack(
            [self.support_set.load_features(indices, [view] * len(indices)) for view in self.views]
        )


class FreshCropSource(BatchSource):
    """Encodes a new random crop of each image in every epoch, without the store."""

    def prepare(self) -> None:
        """Nothing is cached, so the epochs share no work."""

    @cached_property
    def _device_encoder(self) -> DeviceCropEncoder:
        return DeviceCropEncoder(self.support_set.feature_extractor)

    def _iter_features(
        self, order: Tensor, epoch: int, generator: torch.Generator
    ) -> Iterator[Tensor]:
        support_set = self.support_set
        view = RandomCrop(f"seed {support_set.seed} epoch {epoch}", self.config.crop_scale)
        images = [support_set.samples[index].image for index in order.tolist()]
        extractor = support_set.feature_extractor
        batch_size = self.config.batch_size
        if not supports_device_crops(extractor.backbone):
            for features in extractor.iter_uncached_features(images, view, batch_size):
                yield features.to(support_set.device)
            return
        # One training batch does not saturate a GPU, so several are encoded together.
        for chunk in batched(images, batch_size * max(1, extractor.batch_size // batch_size)):
            yield from self._device_encoder.encode(chunk, view).split(batch_size)


def create_batch_source(support_set: SupportSet, config: BatchConfig) -> BatchSource:
    if config.crops == FRESH_CROPS:
        return FreshCropSource(support_set, config)
    return CachedFeatureSource(support_set, config)
