"""Class prototypes in a space that is whitened by the pooled within-class covariance."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from utl.learning.folds import NO_FOLD, Folds
from utl.learning.support_set import SupportSet

DEFAULT_SHRINKAGE = 2.0  # times the mean eigenvalue, added to the covariance diagonal
LOG_DISTANCE_SCALE = 0.6  # matches the std of a log distance to that of a cosine


class Prototypes(NamedTuple):
    center: Tensor  # [dim]: the mean of the class means
    transform: Tensor  # [dim, dim]: the whitening matrix
    directions: Tensor  # [classes, dim]: whitened class means of unit length

    def to_state_dict(self) -> dict[str, Tensor]:
        """Return the tensors under the names that stored files use."""
        return {"centre": self.center, "transform": self.transform, "directions": self.directions}

    def whiten_features(self, features: Tensor) -> Tensor:
        """Return `features` [images, dim] centered, whitened and normalized."""
        return functional.normalize((features - self.center) @ self.transform)

    def compute_similarities(self, features: Tensor) -> Tensor:
        """Return v [images, classes], the cosine to each prototype.

        A single prototype is the center and has no direction, so v is a negative log distance.
        """
        if len(self.directions) == 1:
            distances = ((features - self.center) @ self.transform).norm(dim=1, keepdim=True)
            return -LOG_DISTANCE_SCALE * distances.clamp_min(1e-6).log()
        return self.whiten_features(features) @ self.directions.T


class Moments(NamedTuple):
    """Sufficient statistics of a set of features, in float64 to avoid cancellation."""

    counts: Tensor  # [classes]
    sums: Tensor  # [classes, dim]
    outer_products: Tensor  # [dim, dim]

    def compute_prototypes(self, shrinkage: float) -> Prototypes:
        means = self.sums / self.counts[:, None]
        scatter = self.outer_products - self.sums.T @ means
        dim = len(scatter)
        # With one sample per class, `scatter` is rounding error, which the clamp keeps small.
        covariance = scatter * dim / scatter.trace().clamp_min(1e-6)
        identity = torch.eye(dim, dtype=covariance.dtype, device=covariance.device)
        cholesky_factor = torch.linalg.cholesky(covariance + shrinkage * identity)
        transform = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T
        center = means.mean(dim=0)
        directions = functional.normalize((means - center) @ transform)
        return Prototypes(center.float(), transform.float(), directions.float())


def fit_prototypes(
    support_set: SupportSet,
    class_count: int,
    folds: Folds,
    span: slice = slice(None),
    shrinkage: float = DEFAULT_SHRINKAGE,
) -> tuple[Prototypes, dict[int, Prototypes]]:
    """Return the prototypes of all samples, and for each fold those fitted without that fold.

    `span` selects the feature columns of one encoder. The features are read once.
    """
    dim = len(range(support_set.feature_extractor.backbone.dim)[span])
    zeros = partial(torch.zeros, dtype=torch.float64, device=support_set.device)
    fold_moments = {
        fold: Moments(zeros(class_count), zeros(class_count, dim), zeros(dim, dim))
        for fold in folds.fold_ids.unique().tolist()
    }
    for batch in support_set.centres():
        for fold, moments in fold_moments.items():
            mask = folds.fold_ids[batch.rows] == fold
            features = batch.features[:, span][mask].double()
            one_hot = functional.one_hot(batch.labels[mask], class_count).T.double()
            moments.counts.add_(one_hot.sum(dim=1))
            moments.sums.add_(one_hot @ features)
            moments.outer_products.add_(features.T @ features)

    if class_count == 1:
        # With sample_count << dim the covariance is rank-deficient, and whitening would suppress
        # the few directions that the samples span.
        shrinkage = max(shrinkage, dim / (2 * len(support_set.samples)))

    def fit_without_fold(excluded_fold: int | None) -> Prototypes:
        included = [moments for fold, moments in fold_moments.items() if fold != excluded_fold]
        totals = [torch.stack(tensors).sum(dim=0) for tensors in zip(*included, strict=True)]
        return Moments(*totals).compute_prototypes(shrinkage)

    by_fold = {fold: fit_without_fold(fold) for fold in fold_moments if fold != NO_FOLD}
    return fit_without_fold(None), by_fold
