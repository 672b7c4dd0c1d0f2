"""A cache of the content hashes of image files, so that an unchanged file is not read again."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from utl.cache.feature_store import FeatureStore, make_cache_key
from utl.cache.prefetch import prefetch_batches
from utl.common.errors import raise_if_errors
from utl.common.files import get_cache_directory
from utl.common.progress import track_progress
from utl.images.decoding import Header
from utl.images.image_ref import Identity, ImageRef

# The coarsest timestamp resolution of a file system. A newer file could be modified again
# without a change of its timestamps, so its hash is not cached.
MIN_FILE_AGE_SECONDS = 2
# On Windows, st_ctime is not the time of the last change, and copying a file resets st_mtime.
HAS_CHANGE_TIMES = os.name == "posix"
RECORD_STRUCT = struct.Struct("<16sI?")  # the content hash, and the fields of the image header
BATCH_SIZE = 256
UNREADABLE_IMAGES_MESSAGE = "Some images cannot be used:"


def hash_images(images: Iterable[ImageRef]) -> None:
    """Set the content hash of each image file. Raise one `UTLError` for all unreadable files."""
    errors: list[object] = []
    with use_hash_cache(images) as unhashed_images:
        progress_bar = track_progress(unhashed_images, "Reading images", unit="image")
        for _, batch_errors in prefetch_batches(
            lambda image: image.identity, progress_bar, BATCH_SIZE
        ):
            errors += batch_errors.values()
    raise_if_errors(errors, UNREADABLE_IMAGES_MESSAGE)


@contextmanager
def use_hash_cache(images: Iterable[ImageRef]) -> Iterator[Sequence[ImageRef]]:
    """Set the cached hashes of unchanged files, and yield the files that have none.

    On exit, cache the hashes that the caller has computed in the meantime.
    """
    files = [image for image in images if image.is_file and not image.has_identity]
    stat_keys = {image: key for image in files if (key := _get_stat_key(image.name))}
    if not stat_keys:
        yield files
        return
    store = FeatureStore(get_cache_directory() / "files")
    missing_keys = set(store.find_missing(list(stat_keys.values())))
    if cached_images := [image for image, key in stat_keys.items() if key not in missing_keys]:
        buffer = store.get([stat_keys[image] for image in cached_images]).numpy().tobytes()
        for image, record in zip(cached_images, RECORD_STRUCT.iter_unpack(buffer), strict=True):
            content_hash, *header_fields = record
            image.set_identity(Identity(content_hash.hex(), Header(*header_fields)))
    yield [image for image in files if not image.has_identity]
    # A file whose stat key has changed since it was read is not cached.
    new_records = {
        key: RECORD_STRUCT.pack(bytes.fromhex(image.identity.key), *image.identity.header)
        for image, key in stat_keys.items()
        if key in missing_keys and image.has_identity and _get_stat_key(image.name) == key
    }
    if new_records:
        packed = torch.frombuffer(bytearray(b"".join(new_records.values())), dtype=torch.uint8)
        store.add(list(new_records), packed.view(len(new_records), -1))


def _get_stat_key(path: str) -> bytes | None:
    """Return a key that changes whenever the file does, or None if that cannot be guaranteed."""
    try:
        stat = os.stat(path)
    except OSError:  # reported when the image is read
        return None
    if not HAS_CHANGE_TIMES or stat.st_ctime >= time.time() - MIN_FILE_AGE_SECONDS:
        return None
    absolute_path = os.fsencode(os.path.abspath(path))
    return make_cache_key(
        absolute_path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )
