"""The weights of an ensemble's scorers, fitted to their out-of-fold logits.

Training has no unknown images. Each sample is therefore used twice: with its label, and with the
logit of its class masked, as a pseudo-unknown sample. `docs/utl-plus.md` has the equations.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from utl.metrics import oscr

SECONDARY_ENCODER_WEIGHT = 0.8  # default weight of each encoder after the first, which has 1
WEIGHT_PENALTY = 5.0  # coefficient of log(weight / default weight)²
MAX_LOGIT_COUNT = 500_000  # per encoder; the samples are subsampled to this many logits
MAX_TEXT_GAIN = 2.0
MIN_MEDIAN_COSINE = 0.05


def fit_encoder_weights(
    logits: Sequence[Tensor], labels: Tensor, is_adaptive: bool = True
) -> list[float]:
    """Return one weight per encoder, from its out-of-fold `logits` [samples, classes].

    The weights have the same sum as the defaults, which are returned unless `is_adaptive`.
    """
    defaults = torch.tensor(
        [1] + [SECONDARY_ENCODER_WEIGHT] * (len(logits) - 1), dtype=torch.float64
    )
    if not is_adaptive or len(logits) == 1 or not len(labels):
        return list(defaults.tolist())
    stride = math.ceil(logits[0].numel() / MAX_LOGIT_COUNT)
    stacked = torch.stack([encoder_logits[::stride].cpu().double() for encoder_logits in logits])
    log_factors = _fit_log_factors(defaults[:, None, None] * stacked, labels[::stride].cpu())
    weights = defaults * log_factors.exp()
    return list((weights * defaults.sum() / weights.sum()).tolist())


def compute_pseudo_unknown_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross-entropy of the samples and their pseudo-unknown counterparts.

    `logits` is [samples, classes]. The softmax has an extra logit of 0 for the unknown class.
    """
    target_logits = logits.gather(1, labels[:, None])[:, 0]
    masked_logits = logits.scatter(1, labels[:, None], -torch.inf)
    known_losses = functional.softplus(logits.logsumexp(dim=1)) - target_logits
    return (known_losses + functional.softplus(masked_logits.logsumexp(dim=1))).sum()


@torch.enable_grad()
def _fit_log_factors(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log weights [encoders] of `logits` [encoders, samples, classes], by L-BFGS."""
    logits = logits - logits.amax(dim=2).mean(dim=1)[:, None, None]  # the optimal bias is near 0
    parameters = logits.new_zeros(len(logits) + 2, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=60, line_search_fn="strong_wolfe")

    def evaluate_objective() -> Tensor:
        optimizer.zero_grad()
        log_scale = parameters[0]
        bias = parameters[1]
        log_factors = parameters[2:]
        ensemble_logits = torch.tensordot((log_factors + log_scale).exp(), logits, dims=1) + bias
        # Without its penalty, `log_scale` diverges on perfectly separable samples.
        penalty = WEIGHT_PENALTY * log_factors.square().sum() + log_scale.square() / 2
        loss = compute_pseudo_unknown_loss(ensemble_logits, labels) + penalty
        loss.backward()
        return loss

    optimizer.step(evaluate_objective)
    return parameters.detach()[2:]


def compute_pseudo_unknown_oscr(logits: Tensor, labels: Tensor) -> float:
    """Return the OSCR of `logits` [samples, classes] against their pseudo-unknown counterparts."""
    known_scores, predictions = logits.max(dim=1)
    unknown_scores = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    return oscr(known_scores.cpu(), (predictions == labels).cpu(), unknown_scores.cpu())


def compute_text_gain(
    text_logits: Tensor, prototype_logits: Tensor, labels: Tensor, temperature: float
) -> float:
    """Return min(MAX_TEXT_GAIN, exp((OSCR_text - OSCR_prototypes) / temperature)).

    The gain multiplies the weights of the text scorers. Fitting it to the pseudo-unknown loss
    would overestimate it, because the texts were trained against the masked class.
    """
    if not len(labels):  # one sample per class, which gives unreliable prototypes
        return MAX_TEXT_GAIN
    text_oscr = compute_pseudo_unknown_oscr(text_logits, labels)
    prototype_oscr = compute_pseudo_unknown_oscr(prototype_logits, labels)
    return min(MAX_TEXT_GAIN, math.exp((text_oscr - prototype_oscr) / temperature))


def compute_class_offsets(logits: Tensor, labels: Tensor, fraction: float) -> Tensor:
    """Return offsets [classes] that remove `fraction` of the differences in mean target logit.

    A class with high variance has lower target logits, yet all classes share one threshold.
    A class without samples gets an offset of 0.
    """
    one_hot = functional.one_hot(labels, logits.shape[1])
    counts = one_hot.sum(dim=0)
    class_means = (logits * one_hot).sum(dim=0) / counts.clamp_min(1)
    overall_mean = class_means.sum() / (counts > 0).sum().clamp_min(1)
    return fraction * (overall_mean - class_means) * (counts > 0)


def compute_shot_offsets(shot_counts: Tensor, median_cosine: float) -> Tensor:
    """Return zero-mean offsets [classes], in cosines, for the noise in each class's prototype.

    If images have a cosine c to their class's true mean, their expected cosine to the mean of n
    shots is c / √(1 + (1 / c² - 1) / n). Classes of equal size get offsets of exactly 0.
    """
    cosine = max(median_cosine, MIN_MEDIAN_COSINE)
    expected_cosines = cosine / (1 + (cosine**-2 - 1) / shot_counts).sqrt()
    deficits = expected_cosines.max() - expected_cosines
    return deficits - deficits.mean()


def add_out_of_fold_offsets(
    logits: Tensor, labels: Tensor, folds: Tensor, fraction: float
) -> Tensor:
    """Return `logits` [samples, classes] plus the class offsets fitted to the other folds."""
    shifted = logits.clone()
    for fold in folds.unique().tolist():
        training_mask = folds != fold
        offsets = compute_class_offsets(logits[training_mask], labels[training_mask], fraction)
        shifted[~training_mask] += offsets
    return shifted
