"""Small problems that the tests of several packages share."""

import numpy as np
import torch
from torch.nn import functional

from utl.cache.feature_extractor import FeatureExtractor
from utl.data.benchmarks import BENCHMARKS
from utl.images.image_ref import Sample
from utl.learning.support_set import SupportSet
from utl.methods.base import Problem
from utl.vocabulary.word_filter import Category, WordFilter

NAMES = ["cat", "pickup truck", "maple tree"]


def make_problem_without_images(backbone, unknown=()):
    shots = SupportSet([], FeatureExtractor(backbone), seed=1)
    return Problem(NAMES, shots, WordFilter(Category(name, name) for name in unknown))


def make_digit_support_set(backbone, count):
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [count], [1])
    return SupportSet(task.train, FeatureExtractor(backbone), seed=1)


def make_clusters(sizes, seed=0, noise=0.7, first=0):
    """Return features around a fixed center per class, and their labels, which start at `first`."""
    centers = torch.randn(50, 32, generator=torch.Generator().manual_seed(99))
    labels = first + torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    offsets = torch.randn(len(labels), 32, generator=torch.Generator().manual_seed(seed))
    return functional.normalize(1 + centers[labels] + noise * offsets), labels


def make_support_set_from_features(backbone, features, labels):
    samples = [Sample(None, label) for label in labels.tolist()]
    return SupportSet(samples, FeatureExtractor(backbone), seed=1, precomputed_features=features)


def compute_reference_cosines(features, labels, queries, shrinkage=2):
    features, queries = features.double().numpy(), queries.double().numpy()
    means = np.stack([features[labels == k].mean(axis=0) for k in labels.unique()])
    covariance = np.cov((features - means[labels]).T)
    values, axes = np.linalg.eigh(
        covariance + shrinkage * covariance.diagonal().mean() * np.eye(len(covariance))
    )
    a, b = (torch.tensor((x - means.mean(axis=0)) @ axes / values**0.5) for x in (queries, means))
    return (functional.normalize(a) @ functional.normalize(b).T).float()
