"""The calibrate stage: set the threshold and the softmax temperature from out-of-fold scores."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from utl.classifier.fitting.config import FitOptions
from utl.classifier.inputs.training_inputs import ALL_PICKED_MESSAGE
from utl.classifier.samples import SampleTable
from utl.classifier.threshold import (
    OperatingPoint,
    OutOfFoldScores,
    compute_sample_weights,
    select_operating_point,
)
from utl.common.errors import UTLError

LOG_FACTOR_BOUNDS = (-6.0, 9.0)  # for logits with a standard deviation of 1


class Calibration(NamedTuple):
    scores: OutOfFoldScores  # the scores that set the threshold
    operating_point: OperatingPoint
    logit_factor: float


def calibrate_scores(scored: SampleTable, options: FitOptions) -> Calibration:
    """Calibrate on the result of `score_out_of_fold`. Cross-class duplicates set no threshold."""
    consistent = scored.select_rows(~scored.has_conflict)
    if not consistent.is_known.any():
        raise UTLError(ALL_PICKED_MESSAGE)
    is_correct = consistent.predicted_labels == consistent.labels
    scores = OutOfFoldScores(consistent.scores, consistent.labels, consistent.groups, is_correct)
    operating_point = select_operating_point(scores, options.keep, options.false_accept)
    known = scored.select_rows(scored.is_known)
    logit_factor = fit_logit_factor(known.logits, known.labels, known.fold_groups)
    return Calibration(scores, operating_point, logit_factor)


def fit_logit_factor(logits: Tensor, labels: Tensor, groups: Tensor) -> float:
    """Return the factor on `logits` [samples, classes] that minimizes the cross-entropy.

    This is temperature scaling (Guo et al., 2017) with Platt's smoothed target (n + 1) / (n + 2)
    for n groups, so that a few easy samples do not give probabilities of 1.
    """
    from scipy.optimize import minimize_scalar

    if logits.shape[1] == 1:
        return 1.0
    centered = (logits - logits.mean(dim=1, keepdim=True)).double()
    logit_std = float(centered.std().clamp_min(1e-12))
    label_logits = centered.gather(1, labels[:, None])[:, 0]
    runner_up_logits = centered.scatter(1, labels[:, None], -np.inf).amax(dim=1)
    target_logits = label_logits.lerp(runner_up_logits, 1 / (len(groups.unique()) + 2))
    weights = compute_sample_weights(labels.numpy(), groups.numpy())

    def compute_loss(log_factor: float) -> float:
        factor = float(np.exp(log_factor)) / logit_std
        losses = (factor * centered).logsumexp(dim=1) - factor * target_logits
        return float(weights @ losses.numpy())

    result = minimize_scalar(compute_loss, bounds=LOG_FACTOR_BOUNDS, method="bounded")
    return float(np.exp(result.x)) / logit_std
