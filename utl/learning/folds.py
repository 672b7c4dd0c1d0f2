"""Stratified group folds for cross-validation on the support set."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from utl.images.duplicates import cluster_duplicates, group_indices_by_label
from utl.learning.support_set import SupportSet, create_generator

NO_FOLD = -1  # for the samples of a class that would be empty if they were held out
MAX_SCORED_COUNT = 20_000


class Folds(NamedTuple):
    """A fold assignment. All tensors are on the CPU."""

    fold_ids: Tensor  # [samples]: the fold index, or NO_FOLD
    group_ids: Tensor  # [samples]: equal for samples of the same class and group
    scored_indices: Tensor  # sorted indices of the samples to score, up to about MAX_SCORED_COUNT


def make_folds(support_set: SupportSet, fold_count: int) -> Folds:
    """Assign each group to one fold, balancing the groups of every class across the folds.

    If `support_set.groups` is None, as in benchmarks, groups are near-duplicates by feature.
    """
    labels = support_set.labels.cpu()
    order = torch.randperm(len(labels), generator=create_generator("folds", support_set.seed))
    class_indices = [order[indices] for indices in group_indices_by_label(labels[order])]
    group_ids = support_set.groups
    if group_ids is None:
        group_ids = torch.arange(len(labels))
        for indices in class_indices:
            group_ids[indices] = indices[
                cluster_duplicates(features=support_set.features(indices).cpu())
            ]
    class_groups = [group_ids[indices].tolist() for indices in class_indices]
    group_folds = _assign_folds([list(dict.fromkeys(ids)) for ids in class_groups], fold_count)

    sample_folds = torch.full_like(labels, NO_FOLD)
    sample_groups = torch.zeros_like(labels)
    group_count = 0
    for indices, ids in zip(class_indices, class_groups, strict=True):
        new_ids = {group: group_count + index for index, group in enumerate(dict.fromkeys(ids))}
        sample_groups[indices] = labels.new_tensor([new_ids[group] for group in ids])
        if len({group_folds[group] for group in new_ids}) > 1:
            sample_folds[indices] = labels.new_tensor([group_folds[group] for group in ids])
        group_count += len(new_ids)
    max_per_class = max(2 * fold_count, MAX_SCORED_COUNT // len(class_indices))
    scored = torch.cat([indices[:max_per_class] for indices in class_indices]).sort().values
    return Folds(sample_folds, sample_groups, scored[sample_folds[scored] != NO_FOLD])


def _assign_folds(class_groups: list[list[int]], fold_count: int) -> dict[int, int]:
    """Map each group to the fold that its classes use least, breaking ties round-robin.

    A group may span classes. The classes with the fewest groups dominate the cost.
    """
    group_labels = defaultdict(list)
    for label, groups in enumerate(class_groups):
        for group in groups:
            group_labels[group].append(label)
    group_folds: dict[int, int] = {}
    usage: Counter[tuple[int, int]] = Counter()  # group count by (label, fold)
    for group, labels in group_labels.items():
        candidates = [(len(group_folds) + offset) % fold_count for offset in range(fold_count)]
        costs = [
            sum(usage[label, fold] / len(class_groups[label]) ** 8 for label in labels)
            for fold in candidates
        ]
        group_folds[group] = candidates[costs.index(min(costs))]
        usage.update((label, group_folds[group]) for label in labels)
    return group_folds
