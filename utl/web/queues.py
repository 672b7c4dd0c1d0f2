"""Selection and ordering of the images to review."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from utl.classifier.model import Model, Prediction
from utl.classifier.sorting.clustering import cluster_features
from utl.classifier.training_index import TrainingSetIndex
from utl.metrics import UNKNOWN

NEAR_THRESHOLD_STDS = 2  # in standard deviations of the known images' scores, on each side
LOW_MARGIN = 0.5  # of the top-1 minus the top-2 probability
MAX_QUEUE_LENGTH = 50  # of `near` and `sample`
MAX_DIVERSITY_CANDIDATES = 1024


class Queues(NamedTuple):
    """Image hashes, the most informative first. The field names are the page's view names."""

    groups: list[list[str]]  # clusters of rejected images, by size; each by centroid similarity
    near: list[str]  # a diverse subset of the images with scores near the threshold
    close: list[str]  # accepted images with a low margin
    sample: list[str]  # a random sample of the other accepted images


def build_queues(
    model: Model, predictions: Mapping[str, Prediction], features: Mapping[str, Tensor]
) -> Queues:
    """Queue the images in `predictions`. The order depends on no name, path or annotation."""
    keys = sorted(predictions)  # sorting by hash gives a pseudo-random order
    offsets = {key: predictions[key].score - model.metadata.threshold for key in keys}
    rejected_keys = [key for key in keys if offsets[key] < 0]
    clusters = _cluster_images(rejected_keys, features, model.metadata.class_distance)
    clustered_keys = {key for members in clusters for key in members}

    known_scores = get_known_scores(model, [predictions[key].score for key in keys])
    max_offset = NEAR_THRESHOLD_STDS * np.std(known_scores)
    candidates = [
        key for key in keys if abs(offsets[key]) < max_offset and key not in clustered_keys
    ]
    candidates.sort(key=lambda key: abs(offsets[key]))
    near_threshold = _select_diverse_images(
        candidates[:MAX_DIVERSITY_CANDIDATES],
        sorted(clustered_keys)[:MAX_DIVERSITY_CANDIDATES],
        features,
        model.training_index,
    )

    margins = {key: _compute_margin(predictions[key]) for key in keys if offsets[key] >= 0}
    low_margin = sorted(
        (key for key in margins if margins[key] < LOW_MARGIN), key=margins.__getitem__
    )
    sample = [key for key in margins if margins[key] >= LOW_MARGIN and key not in near_threshold]
    return Queues(clusters, near_threshold, low_margin, sample[:MAX_QUEUE_LENGTH])


def _select_diverse_images(
    candidates: list[str],
    covered_keys: list[str],
    features: Mapping[str, Tensor],
    training_index: TrainingSetIndex | None,
) -> list[str]:
    """Select up to MAX_QUEUE_LENGTH `candidates` by greedy facility location on centered cosines.

    The training images and `covered_keys` are the initial facilities.
    """
    if not candidates:
        return []
    points = torch.stack([features[key] for key in (*candidates, *covered_keys)])
    if training_index and training_index.features is not None:
        points = torch.cat([points, training_index.features.float()])
    points = functional.normalize(points - points.mean(dim=0))
    cosines = points[: len(candidates)] @ points.T
    # [candidates, candidates] and [candidates, initial facilities]
    candidate_cosines, facility_cosines = cosines.tensor_split([len(candidates)], dim=1)
    coverage = functional.pad(facility_cosines, (0, 1), value=-1).amax(dim=1)  # [candidates]
    selected_indices: list[int] = []
    for _ in range(min(len(candidates), MAX_QUEUE_LENGTH)):
        gains = (candidate_cosines - coverage).relu().sum(dim=1)
        gains[selected_indices] = -1
        selected_indices.append(int(gains.argmax()))
        coverage = coverage.maximum(candidate_cosines[selected_indices[-1]])
    return [candidates[index] for index in selected_indices]


def get_known_scores(model: Model, fallback_scores: Sequence[float]) -> Sequence[float]:
    """Return the out-of-fold scores of known images, or `fallback_scores` if none are stored."""
    if out_of_fold := model.out_of_fold_scores:
        return out_of_fold.scores[out_of_fold.labels != UNKNOWN].tolist()
    return fallback_scores or [0.0]


def _compute_margin(prediction: Prediction) -> float:
    return prediction.top[0][1] - prediction.top[1][1] if len(prediction.top) > 1 else 1.0


def _cluster_images(
    keys: list[str], features: Mapping[str, Tensor], class_spread: float | None
) -> list[list[str]]:
    if not keys:
        return []
    points = torch.stack([features[key] for key in keys])
    clusters = []
    for indices in cluster_features(points, class_spread):
        similarities = points[indices] @ points[indices].mean(dim=0)
        order = similarities.argsort(descending=True, stable=True).tolist()
        clusters.append([keys[indices[position]] for position in order])
    return clusters
