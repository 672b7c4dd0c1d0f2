"""The feature store: a directory of immutable safetensors shards.

A shard has a random file name, and holds `keys` [rows, 16], `features` [rows, ...] and their CRC-32
checksums, `checks` [rows]. So writers need no lock, a killed process loses only its unwritten rows,
and stores merge by copying files. Opening a store reads only the keys, and a lookup reads only the
requested rows. A corrupt row is reported as missing, so that its image is encoded again.
"""

from __future__ import annotations

import hashlib
import logging
import os
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from utl.common.errors import UTLError
from utl.common.serialization import FileFormat

SHARD_FORMAT = FileFormat("feature shards")
KEY_BYTES = 16
VERIFICATION_CHUNK_BYTES = 2**25

logger = logging.getLogger(__name__)


def make_cache_key(*parts: object) -> bytes:
    """Return the key, `KEY_BYTES` long, of the string forms of `parts`."""
    return hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:KEY_BYTES]


class _Index(NamedTuple):
    """Parallel arrays, sorted by `key_prefixes`. Integers sort much faster than byte strings."""

    key_prefixes: np.ndarray  # uint64: the first 8 bytes of each key
    key_suffixes: np.ndarray  # uint64: the last 8 bytes
    entry_ids: np.ndarray  # int64: the shard's offset plus the row index in the shard


class FeatureStore:
    """A persistent, append-only mapping from keys to tensors of one shape."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Both are keyed by the shard's file name.
        self._corrupt_rows: dict[str, list[int]] = defaultdict(list)
        self._pending_warnings: dict[str, str] = {}
        self._rebuild_index()

    def _rebuild_index(self) -> None:
        self._scanned_names: set[str] = set()
        self._shard_names: list[str] = []
        self._shard_offsets = [0]  # the first entry id of each shard, then the total entry count
        self._is_verified = np.empty(0, bool)  # by entry id
        # Replaced atomically, so that other threads can read it during a refresh.
        self._index = _Index(np.empty(0, np.uint64), np.empty(0, np.uint64), np.empty(0, np.int64))
        self.refresh()

    def refresh(self) -> None:
        """Index the shards that were added since the last call."""
        file_names = os.listdir(self.directory) if self.directory.is_dir() else []
        shard_names = {name for name in file_names if name.endswith(".safetensors")}
        first_entry_id = self._shard_offsets[-1]
        key_buffers = []
        corrupt_indices = []  # relative to first_entry_id
        for shard_name in sorted(shard_names - self._scanned_names):
            self._scanned_names.add(shard_name)
            try:
                keys = _read_tensor(self.directory / shard_name, "keys")
            except UTLError as error:  # for example, an interrupted copy
                self._pending_warnings[shard_name] = str(error)
                continue
            key_buffers.append(keys.numpy().tobytes())
            offset = self._shard_offsets[-1] - first_entry_id
            corrupt_indices += [offset + index for index in self._corrupt_rows.get(shard_name, ())]
            self._shard_names.append(shard_name)
            self._shard_offsets.append(self._shard_offsets[-1] + len(keys))
        if key_buffers:
            self._extend_index(key_buffers, first_entry_id, corrupt_indices)

    def _extend_index(
        self, key_buffers: Sequence[bytes], first_entry_id: int, corrupt_indices: list[int]
    ) -> None:
        """Insert the keys of consecutive entries, except corrupt entries and duplicates."""
        prefixes, suffixes = _split_keys(key_buffers)
        self._is_verified = np.pad(self._is_verified, (0, len(prefixes)))
        indices = np.delete(np.arange(len(prefixes)), corrupt_indices)
        _, first_occurrences = np.unique(prefixes[indices], return_index=True)
        indices = indices[first_occurrences]  # now sorted by prefix
        indices = indices[self._search_index(prefixes[indices], suffixes[indices]) < 0]
        positions = np.searchsorted(self._index.key_prefixes, prefixes[indices])
        self._index = _Index(
            np.insert(self._index.key_prefixes, positions, prefixes[indices]),
            np.insert(self._index.key_suffixes, positions, suffixes[indices]),
            np.insert(self._index.entry_ids, positions, first_entry_id + indices),
        )

    def __contains__(self, key: bytes) -> bool:
        """Return whether `key` is indexed. Unlike `find_missing`, this verifies no checksum."""
        return bool(self._search_index(*_split_keys([key]))[0] >= 0)

    def __len__(self) -> int:
        return len(self._index.entry_ids)

    def find_missing(self, keys: Sequence[bytes]) -> list[bytes]:
        """Return those of `keys` that are absent from the store, or only in corrupt rows."""
        missing_indices = np.flatnonzero(self._find_verified_entries(keys) < 0).tolist()
        # Corruption is logged only if a key is missing: otherwise it has already been repaired.
        while missing_indices and self._pending_warnings:
            _, message = self._pending_warnings.popitem()
            logger.warning("Skipping a part of the feature store. %s", message)
        return [keys[index] for index in missing_indices]

    def add(self, keys: Sequence[bytes], features: Tensor) -> None:
        """Write `features` [keys, ...] as a new shard."""
        packed_keys = torch.frombuffer(bytearray(b"".join(keys)), dtype=torch.uint8)
        features = features.detach().cpu().contiguous()
        tensors = {
            "keys": packed_keys.view(-1, KEY_BYTES),
            "features": features,
            "checks": _compute_row_checksums(features),
        }
        SHARD_FORMAT.write_tensors(self.directory / f"{uuid.uuid4().hex}.safetensors", tensors, {})
        self.refresh()

    def get(self, keys: Sequence[bytes]) -> Tensor:
        """Return the features [keys, ...] of `keys`. Raise `KeyError` if one is missing."""
        entry_ids = self._find_verified_entries(keys)
        if (entry_ids < 0).any():
            raise KeyError(keys[int(entry_ids.argmin())])
        sort_indices = entry_ids.argsort()
        shard_features = [
            _read_tensor(self.directory / shard_name, "features", verify=False)[row_indices]
            for shard_name, row_indices in self._group_by_shard(entry_ids[sort_indices])
        ]
        return torch.cat(shard_features)[torch.from_numpy(sort_indices.argsort())]

    def _find_verified_entries(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return each key's entry id, or -1. A row is verified on its first lookup."""
        entry_ids = self._search_index(*_split_keys(keys))
        present_ids = entry_ids[entry_ids >= 0]
        unverified_ids = np.unique(present_ids[~self._is_verified[present_ids]])
        has_corruption = False
        for shard_name, row_indices in self._group_by_shard(unverified_ids):
            path = self.directory / shard_name
            if corrupt_indices := _find_corrupt_rows(path, row_indices):
                self._corrupt_rows[shard_name] += corrupt_indices
                self._pending_warnings[shard_name] = f"{path} is corrupt, and can be deleted."
                has_corruption = True
        if has_corruption:
            self._rebuild_index()  # another shard may hold the same keys
            return self._find_verified_entries(keys)
        self._is_verified[unverified_ids] = True
        return entry_ids

    def _group_by_shard(self, entry_ids: np.ndarray) -> Iterator[tuple[str, Tensor]]:
        """Yield (shard name, row indices) for the sorted `entry_ids`."""
        shard_indices = np.searchsorted(self._shard_offsets, entry_ids, side="right") - 1
        shard_indices, group_starts = np.unique(shard_indices, return_index=True)
        groups = np.split(entry_ids, group_starts)[1:]
        for shard_index, group in zip(shard_indices, groups, strict=True):
            row_indices = group - self._shard_offsets[shard_index]
            yield self._shard_names[shard_index], torch.from_numpy(row_indices)

    def _search_index(self, prefixes: np.ndarray, suffixes: np.ndarray) -> np.ndarray:
        """Return the entry id of each key, or -1, without verification."""
        index = self._index
        if not len(index.entry_ids):
            return np.full(len(prefixes), -1)
        positions = np.searchsorted(index.key_prefixes, prefixes).clip(max=len(index.entry_ids) - 1)
        is_match = index.key_prefixes[positions] == prefixes
        is_match &= index.key_suffixes[positions] == suffixes
        return np.where(is_match, index.entry_ids[positions], -1)


def _split_keys(key_buffers: Sequence[bytes]) -> np.ndarray:
    """Return uint64 [2, keys]: the prefixes and the suffixes of the keys in `key_buffers`."""
    return np.frombuffer(b"".join(key_buffers), np.uint64).reshape(-1, 2).T


def _read_tensor(shard_path: Path, tensor_name: str, verify: bool = True) -> Tensor:
    tensors, _ = SHARD_FORMAT.read_tensors(shard_path, tensor_name, verify=verify)
    if tensor_name not in tensors:
        raise UTLError(
            f"{shard_path} has no tensor '{tensor_name}', so it is not a shard. Move it out of the "
            "feature store."
        )
    return tensors[tensor_name]


def _compute_row_checksums(features: Tensor) -> Tensor:
    row_bytes = features.reshape(len(features), -1).view(torch.uint8).numpy()
    return torch.tensor([zlib.crc32(row) for row in row_bytes])


def _has_unit_norm(features: Tensor) -> Tensor:
    """Return bool [rows]: whether all vectors in each row of `features` have unit norm."""
    norm_errors = (features.float().norm(dim=-1) - 1).abs().view(len(features), -1)
    return (norm_errors < max(1e-5, torch.finfo(features.dtype).eps)).all(dim=1)


def _find_corrupt_rows(shard_path: Path, row_indices: Tensor) -> list[int]:
    """Return those of the sorted `row_indices` whose rows fail verification."""
    try:
        tensors, _ = SHARD_FORMAT.read_tensors(shard_path, verify=False)
    except UTLError:  # the shard was deleted or truncated after its keys were read
        return row_indices.tolist()
    if "features" not in tensors or len(tensors["features"]) <= row_indices[-1]:
        return row_indices.tolist()
    rows_per_chunk = 1 + VERIFICATION_CHUNK_BYTES // tensors["features"][0].nbytes
    corrupt_indices = []
    for chunk_indices in row_indices.split(rows_per_chunk):
        features = tensors["features"][chunk_indices]
        if "checks" in tensors:
            is_valid = _compute_row_checksums(features) == tensors["checks"][chunk_indices]
        else:  # shards of release 0.2.1 have no checksums, and hold only unit vectors
            is_valid = _has_unit_norm(features)
        corrupt_indices += chunk_indices[~is_valid].tolist()
    return corrupt_indices
