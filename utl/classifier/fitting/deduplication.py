"""The deduplicate stage: drop identical images, and group near-duplicates."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch
from torch import Tensor

from utl.classifier.samples import SampleTable
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import raise_if_errors
from utl.images.duplicates import (
    MIN_DISTANCE,
    cluster_duplicates,
    compute_spectrum_radius,
    find_close_pairs,
    group_indices_by_label,
    match_duplicates,
)
from utl.images.perceptual_hash import get_spectrum_vectors
from utl.metrics import UNKNOWN

IDENTICAL_FEATURE_DISTANCE = 1e-4  # closer features differ only by rounding
PAIR_CHUNK_SIZE = 2**16

logger = logging.getLogger(__name__)


def drop_identical(samples: SampleTable) -> SampleTable:
    """Keep one row per content hash, sorted by class and hash, so file names have no effect.

    An image counts as picked for review only if all of its rows do. A table without images is
    returned unchanged.
    """
    if samples.signatures is None:
        return samples
    images = samples.images
    keys = [image.key for image in images]
    labels = samples.labels.tolist()
    sort_keys = list(zip(labels, keys, samples.user_groups.tolist(), strict=True))
    first_rows: dict[str, int] = {}
    class_conflicts: list[str] = []
    reject_conflicts: list[str] = []
    for row in sorted(range(len(samples)), key=sort_keys.__getitem__):
        first_row = first_rows.setdefault(keys[row], row)
        if labels[first_row] != labels[row]:
            conflicts = reject_conflicts if labels[first_row] == UNKNOWN else class_conflicts
            conflicts.append(f"{images[row].name} and {images[first_row].name}")
    raise_if_errors(
        class_conflicts, "These identical images are in two classes. Remove one of each:"
    )
    raise_if_errors(
        reject_conflicts,
        "These identical images are in a class and in --reject. Remove one of each:",
    )
    unpicked_keys = {keys[row] for row in (~samples.is_picked).nonzero()[:, 0].tolist()}
    is_picked = torch.tensor([key not in unpicked_keys for key in first_rows])
    return replace(samples.select_rows(list(first_rows.values())), is_picked=is_picked)


def group_duplicates(samples: SampleTable, exact: bool) -> SampleTable:
    """Fill `indices`, `groups`, `fold_groups` and `conflict_indices`."""
    groups = find_groups(samples, exact)
    fold_groups = groups
    conflict_indices = torch.full((len(samples),), -1)
    if samples.signatures is not None:  # features alone have no looser comparison
        fold_groups = find_groups(samples, exact, include_probable=True)
        if not exact:
            conflicts = _find_cross_class_duplicates(samples.signatures, samples.labels)
            conflict_indices[list(conflicts)] = torch.tensor([*conflicts.values()]).long()
    return replace(
        samples,
        indices=torch.arange(len(samples)),
        groups=groups,
        fold_groups=fold_groups,
        conflict_indices=conflict_indices,
    )


def find_groups(
    samples: SampleTable, exact: bool = False, include_probable: bool = False
) -> Tensor:
    """Return group ids [samples], equal for the samples that count as one.

    The user's groups take precedence. Unless `exact` is set, a sample without one joins its
    near-duplicates in the same class, and with `include_probable` also its probable ones.
    """
    cluster_ids = torch.arange(len(samples))
    if not exact:
        for indices in group_indices_by_label(samples.labels):
            signatures = None if samples.signatures is None else samples.signatures[indices]
            members = cluster_duplicates(signatures, samples.features[indices], include_probable)
            cluster_ids[indices] = indices[members]
    # User groups are negative, so the minimum over a cluster is a user group if it has any.
    user_groups = samples.user_groups
    minima = torch.zeros_like(cluster_ids).scatter_reduce(0, cluster_ids, user_groups, "amin")
    inherited_groups = minima[cluster_ids]
    default_groups = inherited_groups.where(inherited_groups != 0, cluster_ids)
    return user_groups.where(user_groups != 0, default_groups).unique(return_inverse=True)[1]


def _find_cross_class_duplicates(signatures: Tensor, labels: Tensor) -> dict[int, int]:
    """Map the index of each sample with a near-duplicate in another class to that one's index.

    A pair is ignored if most samples of both classes have one: then a flip or a small edit is what
    distinguishes the classes.
    """
    vectors = get_spectrum_vectors(signatures)
    labels = labels.unique(return_inverse=True)[1]
    class_radii = [compute_spectrum_radius(vectors[i]) for i in group_indices_by_label(labels)]
    radii = torch.tensor(class_radii).clamp_min(MIN_DISTANCE)[labels]
    pairs = find_close_pairs(vectors, float(radii.max()))
    duplicates: dict[int, int] = {}
    for chunk in pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]].split(PAIR_CHUNK_SIZE):
        distances = 1 - (vectors[chunk[:, 0]] * vectors[chunk[:, 1]]).sum(dim=1)
        for first, second in chunk[distances < radii[chunk].amin(dim=1)].tolist():
            duplicates |= {first: second, second: first}
    duplicate_counts = labels[list(duplicates)].bincount(minlength=len(class_radii))
    is_rare = 2 * duplicate_counts <= labels.bincount()
    return {
        first: second
        for first, second in duplicates.items()
        if is_rare[labels[[first, second]]].any()
    }


def drop_pool_duplicates(
    pool: SampleTable, samples: SampleTable, training_index: TrainingSetIndex, exact: bool
) -> SampleTable:
    """Return the encoded `pool` without duplicates of its own rows or of training samples.

    A duplicate of a training sample would inflate that sample's out-of-fold score.
    """
    if not len(pool):
        return pool
    if pool.signatures is None:
        features = torch.cat([samples.features, pool.features])
        repeated = find_close_pairs(features, IDENTICAL_FEATURE_DISTANCE).amax(dim=1)
        is_unique = ~torch.isin(torch.arange(len(samples), len(features)), repeated)
        unique_pool = pool.select_rows(is_unique)
    else:
        row_by_key = dict(sorted((image.key, row) for row, image in enumerate(pool.images)))
        rows = torch.tensor(list(row_by_key.values()))
        signatures = pool.signatures[rows]
        is_unique = torch.tensor([key not in training_index.index_by_key for key in row_by_key])
        if not exact:
            is_unique &= cluster_duplicates(signatures) == torch.arange(len(rows))
            if training_index.signatures is not None:
                is_unique &= ~match_duplicates(signatures, training_index.signatures)
        unique_pool = pool.select_rows(rows[is_unique])
    if len(unique_pool) < len(pool):
        logger.warning(
            "Skipping %d of the %d unlabelled images, which are training images or duplicates",
            len(pool) - len(unique_pool),
            len(pool),
        )
    return unique_pool
