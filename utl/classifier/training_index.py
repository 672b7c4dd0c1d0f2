"""What a model records of its training images: hashes, paths and features, but no pixels."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from utl.classifier.samples import NO_LABEL, SampleTable
from utl.common.errors import UTLError
from utl.images.boxes import Box
from utl.images.duplicates import group_indices_by_label, match_duplicates
from utl.images.image_ref import ImageRef, Region
from utl.images.perceptual_hash import MIN_DECODED_SIDE, make_thumbnail
from utl.learning.support_set import subsample_evenly
from utl.metrics import UNKNOWN

MAX_STORED_FEATURES = 32_768  # exceeded only to store MIN_FEATURES_PER_CLASS
MIN_FEATURES_PER_CLASS = 16
# The sizes of the subsamples in `get_all_features`.
LABELLED_SUBSAMPLE_SIZE = 4096
POOL_SUBSAMPLE_SIZE = 2048
KEY_BYTES = 16
SAME_IMAGE_COSINE = 1 - 1e-5  # the cosine of features to their float16 copy is above this
MATCH_CHUNK_SIZE = 1024


@dataclass(frozen=True, eq=False)
class StoredImageRef(ImageRef):
    """An indexed image, whose `key` needs no file. `name` is its path, if it had one."""

    stored_key: str = field(kw_only=True)
    has_path: bool = field(kw_only=True)

    @property
    def key(self) -> str:
        return self.stored_key

    @property
    def is_file(self) -> bool:
        return self.has_path


@dataclass(frozen=True)
class TrainingSetIndex:
    """An index of the training samples. A model fitted on features has no hashes or paths."""

    labels: Tensor  # [samples]: class index, or UNKNOWN for a reject image
    user_groups: Tensor | None = None  # [samples], as in `SampleTable`
    feature_indices: Tensor | None = None  # [stored]: the samples that have `features`
    features: Tensor | None = None  # float16 [stored, dim]
    keys: Tensor | None = None  # uint8 [samples, KEY_BYTES]: content hashes
    signatures: Tensor | None = None  # uint8 [samples, bytes]: perceptual hashes
    packed_paths: Tensor | None = None  # uint8: null-terminated absolute paths
    boxes: Tensor | None = None  # int32 [samples, 5]: the box and `min_box_side`, or zeros
    frame_keys: Tensor | None = None  # uint8 [samples, KEY_BYTES]. None without `boxes`
    pool_keys: Tensor | None = None  # uint8 [pool, KEY_BYTES]: content hashes of the pool
    pool_signatures: Tensor | None = None  # uint8 [pool, bytes]. None before format version 4
    pool_features: Tensor | None = None  # float16 [pool, dim]. A subsample before version 4
    calibration: TrainingSetIndex | None = None  # the samples of `utl calibrate`
    picked_indices: Tensor | None = None  # the samples that were picked for review
    suspect_indices: Tensor | None = None  # [suspects]: samples with label issues, in order
    suspect_classes: Tensor | None = None  # [suspects]: out-of-fold class indices
    suspect_scores: Tensor | None = None  # [suspects]: out-of-fold scores
    thumbnail_digests: Tensor | None = None  # uint8 [samples, 8]: SHA-256, format version 2 only

    @classmethod
    def create_empty(cls) -> Self:
        """Return the index for a model of format version 1, which stored none."""
        return cls(labels=torch.zeros(0, dtype=torch.long))

    @classmethod
    def from_samples(cls, samples: SampleTable) -> Self:
        """Index encoded `samples`. Above `MAX_STORED_FEATURES`, the features are subsampled."""
        feature_indices = subsample_classes(samples.labels, MAX_STORED_FEATURES)
        training_index = cls(
            labels=samples.labels,
            user_groups=samples.user_groups,
            feature_indices=feature_indices,
            features=samples.features[feature_indices].half(),
            picked_indices=samples.is_picked.nonzero()[:, 0],
        )
        if samples.signatures is None:
            return training_index
        paths = [os.path.abspath(image.name) if image.is_file else "" for image in samples.images]
        if any(image.box for image in samples.images):
            regions = [image.region for image in samples.images]
            boxes = [(*r.box, r.min_box_side) if r else (0,) * 5 for r in regions]
            training_index = replace(
                training_index,
                boxes=torch.tensor(boxes, dtype=torch.int32),
                frame_keys=_pack_keys([image.frame for image in samples.images]),
            )
        return replace(
            training_index,
            keys=_pack_keys(samples.images),
            signatures=samples.signatures,
            packed_paths=_pack_paths(paths),
        )

    def to_samples(self) -> SampleTable:
        """Return the encoded table of the samples whose features are stored."""
        indices = self.feature_indices
        assert indices is not None and self.features is not None and self.user_groups is not None
        images = _create_stored_refs(len(self.labels), self.keys, self.paths)
        if self.frame_keys is not None:
            frames = _create_stored_refs(len(self.labels), self.frame_keys, self.paths)
            images = [
                replace(image, region=self._get_region(index, frames[index]))
                for index, image in enumerate(images)
            ]
        return SampleTable(
            images=[images[index] for index in indices.tolist()],
            labels=self.labels[indices],
            user_groups=self.user_groups[indices],
            is_picked=self.is_picked[indices],
            features=functional.normalize(self.features.float()),
            signatures=None if self.signatures is None else self.signatures[indices],
        )

    def to_pool_samples(self) -> SampleTable:
        """Return the encoded table of the unlabelled samples whose features are stored."""
        assert self.pool_features is not None
        keys = None if self.pool_signatures is None else self.pool_keys
        return replace(
            SampleTable.from_inputs(_create_stored_refs(len(self.pool_features), keys)),
            features=functional.normalize(self.pool_features.float()),
            signatures=self.pool_signatures,
        )

    @property
    def calibration_features(self) -> Tensor | None:
        return None if self.calibration is None else self.calibration.features

    @cached_property
    def index_by_key(self) -> dict[str, int]:
        """The index of each sample, by its content hash."""
        return {key: index for index, key in enumerate(_unpack_keys(self.keys))}

    @cached_property
    def paths(self) -> list[str]:
        """The path of each sample, or "" for an image that was not a file."""
        content = b"" if self.packed_paths is None else self.packed_paths.numpy().tobytes()
        return list(map(os.fsdecode, content.split(b"\0")[:-1]))

    @property
    def is_picked(self) -> Tensor:
        """Mask [samples] of the samples that were picked for review."""
        mask = torch.zeros(len(self.labels), dtype=torch.bool)
        if self.picked_indices is not None:
            mask[self.picked_indices] = True
        return mask

    def get_all_features(self) -> Tensor:
        """Return features [images, dim] of subsamples of the labelled samples and of the pool."""
        assert self.features is not None
        labels = self.labels[self.feature_indices]
        parts = [self.features[subsample_classes(labels, LABELLED_SUBSAMPLE_SIZE)]]
        if self.pool_features is not None:
            parts.append(subsample_evenly(self.pool_features, POOL_SUBSAMPLE_SIZE))
        return torch.cat(parts)

    def with_pool(self, pool: SampleTable) -> Self:
        """Record the encoded `pool`, before its deduplication."""
        return replace(
            self,
            pool_keys=_pack_keys([] if pool.signatures is None else pool.images),
            pool_signatures=pool.signatures,
            pool_features=pool.features.half(),
        )

    def with_pool_keys(self, previous: TrainingSetIndex, added_pool: SampleTable) -> Self:
        """Record the content hashes of the pool of `previous` and of `added_pool`."""
        parts = [index.pool_keys for index in (previous, previous.with_pool(added_pool))]
        return replace(self, pool_keys=torch.cat([keys for keys in parts if keys is not None]))

    @property
    def is_pool_subsampled(self) -> bool:
        """Whether `pool_features` lacks distinct images, as in format version 3."""
        if self.pool_signatures is not None or self.pool_features is None or self.pool_keys is None:
            return False
        return len(self.pool_keys) > len(self.pool_features) == POOL_SUBSAMPLE_SIZE

    def count_pool_images(self, images: Sequence[ImageRef]) -> int:
        """Return how many of `images` were in the unlabelled pool."""
        pool_keys = set(_unpack_keys(self.pool_keys))
        return sum(image.key in pool_keys for image in images)

    def find_image(self, index: int) -> ImageRef | None:
        """Return the image of sample `index`, or None if its file is missing or has changed."""
        with suppress(UTLError, IndexError):
            frame = ImageRef(self.paths[index])
            image = replace(frame, region=self._get_region(index, frame))
            if self.index_by_key.get(image.key) == index:
                return image
        return None

    def _get_region(self, index: int, frame: ImageRef) -> Region | None:
        if self.boxes is None or not self.boxes[index].any():
            return None
        *box, min_box_side = self.boxes[index].tolist()
        return Region(frame, Box(*box), min_box_side)

    def with_relocated_files(self, images: Sequence[ImageRef]) -> Self:
        """Return a copy in which each missing file has the path of the same file in `images`."""
        paths = list(self.paths)
        path_by_key = {image.frame.key: os.path.abspath(image.name) for image in images}
        file_keys = self.keys if self.frame_keys is None else self.frame_keys
        for index, key in enumerate(_unpack_keys(file_keys)):
            path = path_by_key.get(key, paths[index])
            if path != paths[index] and not self.find_image(index):
                paths[index] = path
        return self if paths == self.paths else replace(self, packed_paths=_pack_paths(paths))

    def find_nearest(self, features: Tensor, neighbor_count: int) -> list[int]:
        """Return the indices of the samples with the highest cosine to `features` [dim]."""
        if self.features is None or self.feature_indices is None:
            return []
        cosines = self.features.float() @ features
        nearest = cosines.topk(min(neighbor_count, len(cosines))).indices
        return list(self.feature_indices[nearest].tolist())

    def match_samples(self, samples: SampleTable, exact: bool) -> Tensor:
        """Return the mask of encoded `samples` that are training images or in their groups.

        Unless `exact` is set, near-duplicates of training images match too. If either side has no
        content hashes, equal features match.
        """
        if self.keys is None or samples.signatures is None:
            is_match = self.match_features(samples.features)
        else:
            is_match = torch.tensor([image.key in self.index_by_key for image in samples.images])
        if self.user_groups is not None:
            is_match |= torch.isin(samples.user_groups, self.user_groups[self.user_groups != 0])
        if self.thumbnail_digests is not None and samples.signatures is not None:
            digests = {digest.tobytes() for digest in self.thumbnail_digests.numpy()}
            is_match |= torch.tensor([_hash_thumbnail(i) in digests for i in samples.images])
        if self.signatures is None or samples.signatures is None or exact:
            return is_match
        # Identical pixels match in any class, and near-duplicates only in the sample's class.
        signatures = {signature.tobytes() for signature in self.signatures.numpy()}
        is_match |= torch.tensor([s.tobytes() in signatures for s in samples.signatures.numpy()])
        for indices in group_indices_by_label(samples.labels):
            label = samples.labels[indices[0]]
            is_candidate = (self.labels == label) | (label == NO_LABEL)
            is_candidate |= (self.labels == NO_LABEL) & (label != UNKNOWN)
            class_signatures = self.signatures[is_candidate]
            if len(class_signatures):
                is_match[indices] |= match_duplicates(samples.signatures[indices], class_signatures)
        return is_match

    def match_features(self, features: Tensor) -> Tensor:
        """Return the mask of `features` [images, dim] that equal stored ones within rounding."""
        if self.features is None:
            return torch.zeros(len(features), dtype=torch.bool)
        stored = functional.normalize(self.features.float())
        cosines = [(chunk @ stored.T).amax(dim=1) for chunk in features.split(MATCH_CHUNK_SIZE)]
        return torch.cat(cosines) > SAME_IMAGE_COSINE


def subsample_classes(labels: Tensor, max_count: int) -> Tensor:
    """Return the sorted indices of all samples, or above `max_count` of an even part per class."""
    if len(labels) <= max_count:
        return torch.arange(len(labels))
    class_indices = group_indices_by_label(labels)
    max_per_class = max(MIN_FEATURES_PER_CLASS, max_count // len(class_indices))
    return torch.cat([subsample_evenly(i, max_per_class) for i in class_indices]).sort().values


def _create_stored_refs(
    sample_count: int, keys: Tensor | None, paths: Sequence[str] = ()
) -> list[ImageRef]:
    if keys is None:
        return [ImageRef(f"stored sample {index}") for index in range(sample_count)]
    return [
        StoredImageRef(path or f"stored sample {index}", stored_key=key, has_path=bool(path))
        for index, (key, path) in enumerate(zip_longest(_unpack_keys(keys), paths))
    ]


def _hash_thumbnail(image: ImageRef) -> bytes:
    return hashlib.sha256(make_thumbnail(image.open(MIN_DECODED_SIDE)).tobytes()).digest()[:8]


def _pack_keys(images: Sequence[ImageRef]) -> Tensor:
    content = b"".join(bytes.fromhex(image.key) for image in images)
    return _to_tensor(content).reshape(len(images), KEY_BYTES)


def _unpack_keys(keys: Tensor | None) -> list[str]:
    return [] if keys is None else [key.tobytes().hex() for key in keys.numpy()]


def _pack_paths(paths: Sequence[str]) -> Tensor:
    return _to_tensor(b"".join(os.fsencode(path) + b"\0" for path in paths))


def _to_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
