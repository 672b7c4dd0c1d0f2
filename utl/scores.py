"""The output type of a method, and the score rules that methods share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Decision(NamedTuple):
    logits: Tensor  # [images, classes]: the argmax is the predicted class
    scores: dict[str, Tensor]  # [images] for each score rule, higher for known images


def compute_msp(logits: Tensor, class_count: int) -> Tensor:
    """MSP: return the log of the maximum softmax probability in the first `class_count` columns.

    It is computed as -log(1 + rest / maximum) in float64, so confident images do not tie at 0.
    """
    logits = logits.double()
    maximum, column = logits[:, :class_count].max(dim=1, keepdim=True)
    log_ratio = logits.scatter(1, column, -torch.inf).logsumexp(dim=1) - maximum[:, 0]
    return -torch.logaddexp(torch.zeros_like(log_ratio), log_ratio)


def compute_mls(logits: Tensor, class_count: int) -> Tensor:
    """MLS: return the maximum logit in the first `class_count` columns."""
    return logits[:, :class_count].amax(dim=1).double()


SCORE_RULES = {"msp": compute_msp, "mls": compute_mls}
# Evaluation adds these to a method's rules. The last two are from `compute_distance_scores`.
POST_HOC_RULES = ("energy", "knn", "mahalanobis")
MAX_SUPPORT_SIZE = 50_000  # for the distance scores; a larger support set is subsampled evenly


def decide(logits: Tensor, open_logits: Tensor | None = None) -> Decision:
    """Score `open_logits` [images, classes + unknown words], or else `logits`, by all rules."""
    scored = logits if open_logits is None else open_logits
    return Decision(
        logits, {name: rule(scored, logits.shape[1]) for name, rule in SCORE_RULES.items()}
    )


def compute_distance_scores(
    support_features: Tensor, labels: Tensor, batches: Iterable[Tensor]
) -> dict[str, list[float]]:
    """Score `batches` of unit features [images, dim] by their distance to `support_features`.

    `knn` is the cosine to the nearest support image (Sun et al., 2022, with k = 1). `mahalanobis`
    is minus the squared distance to the nearest class mean, with a shared covariance (Lee et al.,
    2018).
    """
    classes, class_indices = labels.unique(return_inverse=True)
    sums = support_features.new_zeros(len(classes), support_features.shape[1])
    sums = sums.index_add(0, class_indices, support_features)
    means = sums / class_indices.bincount()[:, None]
    origin = support_features.mean(dim=0)
    residuals = (support_features - means[class_indices]).double()
    whitening = _compute_whitening_matrix(residuals).to(support_features)
    whitened_means = (means - origin) @ whitening
    scores: dict[str, list[float]] = {"knn": [], "mahalanobis": []}
    for features in (chunk for batch in batches for chunk in batch.split(1024)):
        scores["knn"] += (features @ support_features.T).amax(dim=1).tolist()
        distances = torch.cdist((features - origin) @ whitening, whitened_means).amin(dim=1)
        scores["mahalanobis"] += (-distances.square()).tolist()
    return scores


def _compute_whitening_matrix(residuals: Tensor) -> Tensor:
    """Return [dim, dim] for `residuals` [samples, dim], with Ledoit-Wolf covariance shrinkage."""
    sample_count, dim = residuals.shape
    covariance = residuals.T @ residuals / sample_count
    identity = torch.eye(dim).to(residuals)
    target = covariance.trace() / dim * identity
    fourth_moment = residuals.square().sum(dim=1).square().mean()
    estimation_error = (fourth_moment - covariance.square().sum()) / sample_count
    shrinkage = (estimation_error / (covariance - target).square().sum()).nan_to_num(1).clamp(0, 1)
    # The ridge is for one sample per class, where the covariance is 0.
    shrunk = covariance.lerp(target, shrinkage) + 1e-9 * identity
    return torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), identity, upper=False).T
