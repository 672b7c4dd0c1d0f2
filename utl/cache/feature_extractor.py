"""Image features, each computed once and then read from the feature store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from utl.cache.feature_store import FeatureStore
from utl.cache.populate import CacheField, populate_fields_or_raise
from utl.cache.prefetch import prefetch_batches
from utl.common.errors import UTLError
from utl.common.files import get_cache_directory
from utl.encoders.backbone import Backbone
from utl.encoders.image_encoder import ImageEncoder
from utl.images.image_ref import Decoder, ImageRef
from utl.images.transforms import CENTER_CROP, PREPROCESSING_VERSION, ImageTransform


class EncodedBatch(NamedTuple):
    images: list[ImageRef]  # the readable images
    features: Tensor  # [len(images), dim], on the CPU
    errors: list[UTLError]  # one for each unreadable image


class FeatureExtractor:
    """Extracts features [images, dim], with one feature store for each encoder of `backbone`.

    With `patches`, features are [images, 1 + patches, dim], global first, and stored as float16.
    """

    def __init__(self, backbone: Backbone, patches: bool = False) -> None:
        if patches:
            backbone.check_patch_support()
        self.backbone = backbone
        self.patches = patches
        self.batch_size = max(encoder.micro_batch_size for encoder in backbone.image_encoders)

    @cached_property
    def stores(self) -> dict[ImageEncoder, FeatureStore]:
        return {encoder: self._open_store(encoder) for encoder in self.backbone.image_encoders}

    @property
    def store(self) -> FeatureStore:
        """The store of the first encoder."""
        return self.stores[self.backbone.image_encoders[0]]

    def get_cache_fields(self, view: ImageTransform = CENTER_CROP) -> list[CacheField]:
        """Return the cache field of each encoder for `view`."""
        return [
            CacheField(
                store,
                str(view),
                view.get_min_decode_size(encoder.preprocessing),
                partial(_preprocess, view, encoder),
                partial(self.encode_pixels, encoder=encoder),
            )
            for encoder, store in self.stores.items()
        ]

    def get_cached_features(
        self, images: Sequence[ImageRef], view: ImageTransform = CENTER_CROP
    ) -> Tensor:
        """Return CPU features [images, dim], after adding the missing ones to the store."""
        self.populate_cache(images, view)
        return self.read_cached(images, [view] * len(images))

    def iter_cached_batches(self, images: Sequence[ImageRef], batch_size: int) -> Iterator[Tensor]:
        """Yield cached center-crop features [batch_size, dim] on the backbone's device."""
        self.populate_cache(images)
        for batch in batched(images, batch_size):
            yield self.read_cached(batch).to(self.backbone.device)

    def read_cached(
        self, images: Sequence[ImageRef], views: Sequence[ImageTransform] = ()
    ) -> Tensor:
        """Return cached CPU features of `images[i]` under `views[i]`, by default center crops."""
        views = views or [CENTER_CROP] * len(images)
        fields_by_view = {view: self.get_cache_fields(view) for view in set(views)}
        encoder_features = []
        for encoder_index, store in enumerate(self.stores.values()):
            keys = [
                fields_by_view[view][encoder_index].get_key(image)
                for image, view in zip(images, views, strict=True)
            ]
            encoder_features.append(store.get(keys).float())
        return self.backbone.join(encoder_features)

    def encode_uncached(
        self, images: Sequence[ImageRef], view: ImageTransform = CENTER_CROP
    ) -> Tensor:
        """Return CPU features [images, dim], without reading or writing the store."""
        return torch.cat(list(self.iter_uncached_features(images, view, self.batch_size)))

    def iter_uncached_features(
        self, images: Sequence[ImageRef], view: ImageTransform, batch_size: int
    ) -> Iterator[Tensor]:
        """Yield uncached CPU features [batch_size, dim]. An unreadable image raises UTLError."""
        for batch in self.iter_encoded_batches(images, view, batch_size):
            if batch.errors:
                raise batch.errors[0]
            yield batch.features

    def iter_encoded_batches(
        self,
        images: Iterable[ImageRef],
        view: ImageTransform = CENTER_CROP,
        batch_size: int | None = None,
    ) -> Iterator[EncodedBatch]:
        """Yield uncached features with the errors of unreadable images, and prefetch a batch."""
        preprocessings = [encoder.preprocessing for encoder in self.backbone.image_encoders]
        for decoded, errors in prefetch_batches(
            lambda image: view.load_pixels(image, preprocessings),
            images,
            batch_size or self.batch_size,
        ):
            if decoded:
                features = self.encode_batch([pixels for _, pixels in decoded]).float()
            else:
                features = torch.zeros(0, self.backbone.dim)
            yield EncodedBatch([image for image, _ in decoded], features, [*errors.values()])

    def populate_cache(
        self, images: Sequence[ImageRef], view: ImageTransform = CENTER_CROP
    ) -> None:
        """Encode the images that a store lacks, then raise one error for all unreadable images."""
        populate_fields_or_raise(images, self.get_cache_fields(view), self.batch_size)

    def encode_batch(self, pixels: Sequence[Sequence[np.ndarray]]) -> Tensor:
        """Return the backbone's CPU features of uint8 arrays, indexed [image][encoder]."""
        pixels_by_encoder = zip(*pixels, strict=True)
        features = map(self.encode_pixels, pixels_by_encoder, self.backbone.image_encoders)
        return self.backbone.join(list(features))

    def encode_pixels(self, pixels: Sequence[np.ndarray], encoder: ImageEncoder) -> Tensor:
        """Return one encoder's CPU features of uint8 arrays [size, size, 3]."""
        features = encoder.encode_uint8(torch.from_numpy(np.stack(pixels)), self.patches).cpu()
        return features.half() if self.patches else features

    def _open_store(self, encoder: ImageEncoder) -> FeatureStore:
        store_name = (
            f"{encoder.fingerprint}-{PREPROCESSING_VERSION}-{encoder.runtime.precision_key}"
        )
        if self.patches:
            store_name += "-patches"
        return FeatureStore(get_cache_directory() / "features" / store_name)


def _preprocess(
    view: ImageTransform, encoder: ImageEncoder, image: ImageRef, decode: Decoder
) -> np.ndarray:
    return view.apply_transform(image, decode, encoder.preprocessing)
