"""Near-duplicate detection by perceptual hashes and, optionally, encoder features.

Two images are duplicates if their distance is a small fraction of the typical distance within
their class. There is no absolute threshold, so the similar frames of a fixed camera stay distinct.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from utl.images.perceptual_hash import get_color_vectors, get_spectrum_vectors

# The duplicate radius for each descriptor, as a fraction of the typical within-class distance.
SPECTRUM_RADIUS_FRACTION = 0.15
FEATURE_RADIUS_FRACTION = 0.4
COLOR_RADIUS_FRACTION = 0.3
MAX_CLUSTER_SIZE = 6  # the neighbor of this rank is assumed to be a distinct image
# For features, so is the neighbor a quarter of the class away, with this smaller radius.
LONG_BURST_RADIUS_FRACTION = 0.2
SAMPLE_SIZE = 512  # images from which the typical distance is estimated
# More than LEAF_SIZE * TREE_COUNT vectors are compared only within random projection tree leaves.
LEAF_SIZE = 192
TREE_COUNT = 6
MIN_DISTANCE = 1e-6  # the smallest distance that float32 cosines resolve


def cluster_duplicates(
    hashes: Tensor | None = None, features: Tensor | None = None, high_recall: bool = False
) -> Tensor:
    """Return a cluster id [images] for the images of one class: the index of a representative.

    Takes perceptual hashes [images, bytes], unit features [images, dim], or both. `high_recall`
    also finds rotated and cropped duplicates but merges some distinct images, which suits
    clusters that only keep images on one side of a split.
    """
    descriptors = []  # the most precise first, so that a later one can only merge its clusters
    if hashes is not None:
        descriptors.append((get_spectrum_vectors(hashes), SPECTRUM_RADIUS_FRACTION))
        # In a small class, the typical color distance is too uncertain to set a radius.
        if high_recall and len(hashes) > MAX_CLUSTER_SIZE:
            descriptors.append((get_color_vectors(hashes), COLOR_RADIUS_FRACTION))
    if features is not None and (high_recall or not descriptors):
        descriptors.append((features, FEATURE_RADIUS_FRACTION))
    cluster_ids = torch.arange(len(descriptors[0][0]))
    for vectors, radius_fraction in descriptors:
        cluster_ids = _merge_clusters(cluster_ids, vectors, radius_fraction)
    distant_rank = len(cluster_ids) // 4
    if features is not None and descriptors[-1][0] is features and distant_rank > MAX_CLUSTER_SIZE:
        return _merge_clusters(cluster_ids, features, LONG_BURST_RADIUS_FRACTION, distant_rank)
    return cluster_ids


def cluster_pairs(pairs: Tensor, image_count: int) -> Tensor:
    """Return a cluster id [images], the index of a representative, from neighbor `pairs` [n, 2].

    Each image links to its neighbor with the most neighbors, and a cluster is a tree of links.
    """
    neighbor_counts = pairs.flatten().bincount(minlength=image_count)
    priorities = neighbor_counts * image_count + torch.arange(image_count)  # the index breaks ties
    best_priorities = priorities.clone()
    for sources, targets in (pairs.T, pairs.T.flip(0)):
        best_priorities.scatter_reduce_(0, sources, priorities[targets], "amax")
    cluster_ids = best_priorities % image_count
    for _ in range(image_count.bit_length()):  # pointer jumping
        cluster_ids = cluster_ids[cluster_ids]
    return cluster_ids


def compute_class_distance(features: Tensor, labels: Tensor, groups: Tensor) -> float:
    """Return the median over classes of the mean distance between samples of different groups."""
    mean_distances = []
    for class_indices in group_indices_by_label(labels):
        indices = class_indices[:: 1 + len(class_indices) // LEAF_SIZE]
        distances = compute_cosine_distances(features[indices], features[indices])
        mean_distances.append(distances[groups[indices, None] < groups[indices]].mean())
    return float(torch.stack(mean_distances).nanmedian())


def match_duplicates(hashes: Tensor, reference_hashes: Tensor) -> Tensor:
    """Return a mask [images]: whether each image duplicates one of the references of one class.

    It favors precision over recall, as duplicates are removed from test sets.
    """
    reference_spectra = get_spectrum_vectors(reference_hashes)
    reference_colors = get_color_vectors(reference_hashes)
    max_radius = compute_spectrum_radius(reference_spectra)
    color_radius = _compute_color_radius(reference_colors)
    masks = []
    for chunk in hashes.split(SAMPLE_SIZE):
        spectrum_distances, nearest = compute_cosine_distances(
            get_spectrum_vectors(chunk), reference_spectra
        ).min(dim=1)
        # A fixed scene may be only part of the class, so the local density also bounds the radius.
        local_distances = _get_kth_smallest(
            compute_cosine_distances(reference_spectra[nearest], reference_spectra), 4
        )
        radii = (local_distances / 2).clamp(max=max_radius).clamp(min=MIN_DISTANCE)
        color_distances = compute_cosine_distances(get_color_vectors(chunk), reference_colors).amin(
            dim=1
        )
        is_color_match = color_distances.clamp_min(MIN_DISTANCE) < color_radius
        masks.append((spectrum_distances < radii) | is_color_match)
    return torch.cat(masks)


def compute_spectrum_radius(vectors: Tensor) -> float:
    """Return the duplicate radius for the spectra [images, dim] of one class."""
    cluster_ids = _merge_clusters(torch.arange(len(vectors)), vectors, SPECTRUM_RADIUS_FRACTION)
    neighbor_distances = _compute_neighbor_distances(vectors[cluster_ids.unique()], 1)
    return SPECTRUM_RADIUS_FRACTION * float(neighbor_distances.quantile(0.25))


def _compute_color_radius(vectors: Tensor) -> Tensor:
    """Return the duplicate radius for the color vectors [images, dim] of one class."""
    if len(vectors) <= MAX_CLUSTER_SIZE:
        return vectors.new_zeros(())
    neighbor_distances = _compute_neighbor_distances(vectors, 1)
    # Histograms match by chance in a class where a few images are much closer than the median.
    uniformity = neighbor_distances.min() / neighbor_distances.median().clamp_min(MIN_DISTANCE)
    return COLOR_RADIUS_FRACTION * neighbor_distances.min() * uniformity


def _merge_clusters(
    cluster_ids: Tensor, vectors: Tensor, radius_fraction: float, max_rank: int = MAX_CLUSTER_SIZE
) -> Tensor:
    """Star clustering: merge each center with its neighbors. Merging is not transitive."""
    rank = min(max_rank, (len(vectors) + 1) // 2)
    typical_distance = float(_compute_neighbor_distances(vectors, rank).median())
    pairs = find_close_pairs(vectors, max(radius_fraction * typical_distance, MIN_DISTANCE))
    neighbors: dict[int, set[int]] = {}
    for first, second in cluster_ids[pairs].tolist():
        neighbors.setdefault(first, {first}).add(second)
        neighbors.setdefault(second, {second}).add(first)
    centers: dict[int, int] = {}
    for center in sorted(neighbors, key=lambda cluster: (-len(neighbors[cluster]), cluster)):
        if center not in centers:
            centers |= {cluster: center for cluster in neighbors[center] if cluster not in centers}
    return torch.tensor([centers.get(cluster, cluster) for cluster in cluster_ids.tolist()])


def compute_cosine_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine distances [n, m] between unit vectors [n, dim] and [m, dim]."""
    return 1 - first @ second.T


def find_close_pairs(vectors: Tensor, radius: float) -> Tensor:
    """Return the index pairs [pairs, 2] whose distance is below `radius`. Pairs may repeat."""
    pairs = []
    for indices in _iter_leaves(vectors):
        leaf = vectors[indices]
        pairs.append(
            indices[(compute_cosine_distances(leaf, leaf) < radius).triu(diagonal=1).nonzero()]
        )
    return torch.cat(pairs)


def _compute_neighbor_distances(vectors: Tensor, rank: int) -> Tensor:
    """Return the distance to the `rank`-th nearest neighbor, for up to `SAMPLE_SIZE` vectors."""
    sample = vectors[:: 1 + len(vectors) // SAMPLE_SIZE]
    return _get_kth_smallest(compute_cosine_distances(sample, vectors), rank + 1)


def _get_kth_smallest(values: Tensor, rank: int) -> Tensor:
    return values.kthvalue(min(rank, values.shape[1]), dim=1).values


def _iter_leaves(vectors: Tensor) -> Iterator[Tensor]:
    """Yield the indices in each leaf of `TREE_COUNT` random projection trees."""
    indices = torch.arange(len(vectors))
    if len(indices) <= LEAF_SIZE * TREE_COUNT:
        yield indices
        return
    depth = (len(indices) // LEAF_SIZE).bit_length()
    generator = torch.Generator().manual_seed(0)
    for _ in range(TREE_COUNT):
        # The difference of two samples is a direction in which the data has variance.
        endpoints = vectors[torch.randint(len(indices), (2, depth), generator=generator)]
        leaves = [indices]
        for projection in (endpoints[0] - endpoints[1]) @ vectors.T:
            leaves = [half for leaf in leaves for half in leaf[projection[leaf].argsort()].chunk(2)]
        yield from leaves


def group_indices_by_label(labels: Tensor) -> tuple[Tensor, ...]:
    """Return the sample indices of each distinct label, in ascending label order."""
    return labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist())
