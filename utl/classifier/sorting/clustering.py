"""Clustering of the images that were predicted as unknown, and a suggested name per cluster."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from utl.cache.word_features import get_word_features
from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.images.duplicates import compute_cosine_distances
from utl.learning.support_set import subsample_evenly
from utl.vocabulary.word_filter import WordFilter
from utl.vocabulary.wordnet import load_nouns

MAX_LINKAGE_SAMPLES = 2048
THRESHOLD_FACTORS = (1.0, 1.15, 1.3, 1.5)  # candidate cuts, in within-class distances
FALLBACK_DISTANCE_FACTOR = 0.5  # on the median distance, if the model stores no class distance
SINGLE_CLUSTER_SILHOUETTE = 0.15  # the silhouette that several clusters must exceed
MIN_CLUSTER_SIZE = 2
NO_CLUSTER = -1
SEED_VOCABULARY_SIZE = 4000  # the first nouns of the pool, whose features utl+ has cached
SEED_WORD_COUNT = 5
CANDIDATE_WORD_COUNT = 60
CLUSTER_DIRECTORY_PATTERN = re.compile(r"unknown (\d+)(?: \(guess (.+)\))?")


def format_cluster_directory(number: int, suggested_name: str | None) -> str:
    return f"unknown {number} (guess {suggested_name})" if suggested_name else f"unknown {number}"


def get_class_name(label: str) -> str:
    """Return the suggested name if `label` is a cluster directory with one, or else `label`."""
    match = CLUSTER_DIRECTORY_PATTERN.fullmatch(label)
    return match[2] if match and match[2] else label


def cluster_features(features: Tensor, class_distance: float | None) -> list[list[int]]:
    """Return the indices of each cluster of `features` [images, dim], the largest cluster first.

    A subsample is clustered by average linkage. Each other image joins the nearest centroid within
    the distance threshold. Outliers are in no cluster.
    """
    if len(features) < MIN_CLUSTER_SIZE:
        return []
    subsample = subsample_evenly(torch.arange(len(features)), MAX_LINKAGE_SAMPLES)
    first, second = torch.triu_indices(len(subsample), len(subsample), offset=1)
    pair_distances = compute_cosine_distances(features[subsample], features[subsample])[
        first, second
    ]
    subsample_ids, threshold = _cluster_by_linkage(pair_distances.clamp_min(0), class_distance)
    sums = features.new_zeros(int(subsample_ids.max()) + 1, features.shape[1])
    sums = sums.index_add(0, subsample_ids, features[subsample])
    centroids = sums / subsample_ids.bincount()[:, None]
    assignments = []
    for chunk in features.split(MAX_LINKAGE_SAMPLES):
        min_distances, nearest_ids = compute_cosine_distances(chunk, centroids).min(dim=1)
        assignments.append(torch.where(min_distances <= threshold, nearest_ids, NO_CLUSTER))
    cluster_ids = torch.cat(assignments)
    cluster_ids[subsample] = subsample_ids
    members = defaultdict[int, list[int]](list)
    for index, cluster_id in enumerate(cluster_ids.tolist()):
        if cluster_id != NO_CLUSTER:
            members[cluster_id].append(index)
    clusters = [indices for indices in members.values() if len(indices) >= MIN_CLUSTER_SIZE]
    return sorted(clusters, key=len, reverse=True)


def _cluster_by_linkage(
    pair_distances: Tensor, class_distance: float | None
) -> tuple[Tensor, float]:
    """Return the cluster ids and the distance threshold of the cut with the best silhouette."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform
    from sklearn.metrics import silhouette_score

    if class_distance is None:
        class_distance = FALLBACK_DISTANCE_FACTOR * float(pair_distances.median())
    dendrogram = linkage(pair_distances, "average")
    distance_matrix = squareform(pair_distances)
    thresholds = [factor * class_distance for factor in THRESHOLD_FACTORS]
    cuts = {threshold: fcluster(dendrogram, threshold, "distance") - 1 for threshold in thresholds}

    def compute_silhouette(threshold: float) -> float:
        cluster_count = cuts[threshold].max() + 1
        if cluster_count == 1:
            return SINGLE_CLUSTER_SILHOUETTE
        if cluster_count == len(distance_matrix):
            return 0.0
        return float(silhouette_score(distance_matrix, cuts[threshold], metric="precomputed"))

    best_threshold = max(cuts, key=compute_silhouette)
    return torch.from_numpy(cuts[best_threshold]).long(), best_threshold


def suggest_names(
    backbone: Backbone, cluster_features: Sequence[Tensor], class_names: Sequence[str]
) -> list[str]:
    """Return for each cluster the nearest noun that names no known class.

    To avoid encoding the entire noun pool, the search ranks its first `SEED_VOCABULARY_SIZE`
    nouns, and then the WordNet neighbors of the best ones.
    """
    nouns = load_nouns()
    is_allowed = WordFilter.from_names(class_names).allows
    vocabulary = nouns.negative_words[:SEED_VOCABULARY_SIZE]
    text_features = get_word_features(backbone, vocabulary, DEFAULT_TEMPLATE)
    noun_pool = set(nouns.negative_words)
    names = []
    for features in cluster_features:
        centroid = functional.normalize(features.mean(dim=0, keepdim=True)).to(backbone.device)
        order = backbone.logits(centroid, text_features)[0].argsort(descending=True).tolist()
        best_words = [vocabulary[index] for index in order[: SEED_WORD_COUNT + len(class_names)]]
        seed_words = list(filter(is_allowed, best_words))[:SEED_WORD_COUNT]
        ranked_neighbors = sorted(
            (rank, word)
            for seed in seed_words
            for rank, word in enumerate(nouns.find_neighbors(seed))
        )
        neighbors = [word for _, word in ranked_neighbors if word in noun_pool and is_allowed(word)]
        candidates = list(dict.fromkeys([*seed_words[:1], *neighbors]))[:CANDIDATE_WORD_COUNT]
        logits = backbone.logits(centroid, backbone.encode_names(candidates, DEFAULT_TEMPLATE))
        names.append(candidates[int(logits.argmax())])
    return names
