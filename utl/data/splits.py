"""Seeded splits of a data set's classes into known and unknown."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from utl.common.errors import UTLError

ALL_CLASSES = -1  # a value of DATASET.NUM_KNOWN
DEFAULT_KNOWN_FRACTION = 0.6
DEFAULT_SPLIT_COUNT = 5

Split = dict[str, list[str]]  # "known", "unknown" or "episodes" -> class ids


def resolve_num_known(num_known: int, class_count: int, dataset_name: str) -> int:
    """Return the number of known classes for DATASET.NUM_KNOWN, where 0 selects the default."""
    if not ALL_CLASSES <= num_known <= class_count:
        raise UTLError(
            f"DATASET.NUM_KNOWN is {num_known}, and {dataset_name} has {class_count} classes with "
            f"training images. Set it from 1 to {class_count}, or to {ALL_CLASSES} for all."
        )
    if num_known == ALL_CLASSES:
        return class_count
    return num_known or round(DEFAULT_KNOWN_FRACTION * class_count)


def sample_known_classes(class_ids: Sequence[str], num_known: int, split: int) -> list[str]:
    """Return the first `num_known` of `class_ids` under the permutation with the seed `split`."""
    order = np.random.RandomState(split).permutation(len(class_ids))
    return [class_ids[index] for index in order[:num_known]]


def make_seeded_splits(class_ids: Sequence[str], num_known: int, split_count: int) -> list[Split]:
    """Return `split_count` splits, or one if all classes are known."""
    if num_known == len(class_ids):
        split_count = 1
    return [
        {"known": sample_known_classes(class_ids, num_known, split)} for split in range(split_count)
    ]
