"""Populating feature stores. Each image is read and decoded once for all its cache fields."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from utl.cache.feature_store import FeatureStore, make_cache_key
from utl.cache.file_hashes import UNREADABLE_IMAGES_MESSAGE, use_hash_cache
from utl.cache.prefetch import prefetch_batches
from utl.common.distributed import rotate_by_rank
from utl.common.errors import UTLError, raise_if_errors
from utl.common.files import get_cache_directory
from utl.common.progress import track_progress
from utl.common.timer import pause_timer
from utl.images.image_ref import Decoder, ImageRef, group_by_frame
from utl.images.perceptual_hash import MIN_DECODED_SIDE, compute_perceptual_hash

SECONDS_PER_SHARD = 30  # bounds the work that is lost when the process is killed
BYTES_PER_SHARD = 2**28

ProgressCallback = (
    Callable[[int, int], object] | None
)  # receives the finished and the total image count


@dataclass(frozen=True, eq=False)
class CacheField:
    """A value that is cached per image, such as one encoder's features under one transform."""

    store: FeatureStore
    name: str  # part of the cache key
    min_side: int  # the minimum side length, in pixels, at which the image may be decoded
    preprocess: Callable[[ImageRef, Decoder], np.ndarray]  # runs in a worker thread
    encode_batch: Callable[[Sequence[np.ndarray]], Tensor]

    def get_key(self, image: ImageRef) -> bytes:
        return make_cache_key(image.get_cache_key(self.min_side), self.name)

    def read(self, images: Sequence[ImageRef]) -> Tensor:
        return self.store.get(list(map(self.get_key, images)))


def create_perceptual_hash_field(min_side: int = MIN_DECODED_SIDE) -> CacheField:
    """Return the field of perceptual hashes. With an encoder's `min_side`, they share a decode."""
    return CacheField(
        FeatureStore(get_cache_directory() / "signatures"),
        "spectrum and colours",
        min_side,
        lambda _, decode: compute_perceptual_hash(decode(min_side)),
        lambda batch: torch.from_numpy(np.stack(batch)),
    )


@pause_timer()
def populate_fields(
    images: Sequence[ImageRef],
    fields: Sequence[CacheField],
    batch_size: int,
    on_progress: ProgressCallback = None,
) -> dict[ImageRef, UTLError]:
    """Compute and store the missing `fields` of `images`. Return the unreadable images' errors."""
    errors: dict[ImageRef, UTLError] = {}
    with use_hash_cache(images) as unhashed_images:
        hashed_images = [image for image in images if image.has_identity or not image.is_file]
        pending_images = group_by_frame([*unhashed_images, *_find_uncached(hashed_images, fields)])
        while pending_images:
            errors |= _encode_and_store(
                rotate_by_rank(pending_images), fields, batch_size, on_progress
            )
            # The cached rows of newly hashed files have not had their checksums verified yet.
            readable_images = [image for image in pending_images if image not in errors]
            pending_images = _find_uncached(readable_images, fields)
    return errors


def populate_fields_or_raise(
    images: Sequence[ImageRef], fields: Sequence[CacheField], batch_size: int = 64
) -> None:
    """Populate the cache, then raise one error that lists all unreadable images."""
    raise_if_errors(
        [*populate_fields(images, fields, batch_size).values()], UNREADABLE_IMAGES_MESSAGE
    )


def _find_uncached(images: Sequence[ImageRef], fields: Sequence[CacheField]) -> list[ImageRef]:
    uncached: dict[ImageRef, None] = {}
    for field in fields if images else ():
        field.store.refresh()
        images_by_key = {field.get_key(image): image for image in images}
        missing_keys = field.store.find_missing(list(images_by_key))
        uncached |= dict.fromkeys(images_by_key[key] for key in missing_keys)
    return list(uncached)


def _encode_and_store(
    images: Sequence[ImageRef],
    fields: Sequence[CacheField],
    batch_size: int,
    on_progress: ProgressCallback,
) -> dict[ImageRef, UTLError]:
    def preprocess(image: ImageRef) -> dict[CacheField, np.ndarray]:
        with image.open_decoder() as decode:
            return {
                field: field.preprocess(image, decode)
                for field in fields
                if field.get_key(image) not in field.store  # another process may have added it
            }

    writers = {field: _ShardWriter(field.store) for field in fields}
    errors: dict[ImageRef, UTLError] = {}
    progress_bar = track_progress(images, "Encoding", unit="image")
    try:
        with closing(prefetch_batches(preprocess, progress_bar, batch_size)) as batches:
            for batch_index, (batch, batch_errors) in enumerate(batches):
                if on_progress:
                    on_progress(batch_index * batch_size, len(images))
                errors |= batch_errors
                for field, writer in writers.items():
                    arrays_by_key = {
                        field.get_key(image): arrays[field]
                        for image, arrays in batch
                        if field in arrays
                    }
                    if arrays_by_key:
                        values = field.encode_batch(list(arrays_by_key.values()))
                        writer.add_rows(list(arrays_by_key), values)
    finally:  # also on KeyboardInterrupt
        for writer in writers.values():
            writer.flush()
    return errors


class _ShardWriter:
    """Buffers rows, and writes them as a shard at `BYTES_PER_SHARD` or `SECONDS_PER_SHARD`."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        self.start_time = time.monotonic()
        self.keys: list[bytes] = []
        self.batches: list[Tensor] = []

    def add_rows(self, keys: Sequence[bytes], rows: Tensor) -> None:
        self.keys += keys
        self.batches.append(rows)
        is_full = len(self.keys) * rows[0].nbytes > BYTES_PER_SHARD
        if is_full or time.monotonic() - self.start_time >= SECONDS_PER_SHARD:
            self.flush()

    def flush(self) -> None:
        keys, self.keys = self.keys, []
        batches, self.batches = self.batches, []
        if keys:
            self.store.add(keys, torch.cat(batches))
        self.start_time = time.monotonic()
