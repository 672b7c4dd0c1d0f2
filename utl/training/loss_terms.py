"""The named terms of a loss: validating them after a step, and averaging them for the log."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real

import torch
from torch import Tensor

from utl.common.errors import UTLError
from utl.common.escaping import to_printable

LOSS_KEY = "loss"  # the term that is minimized; all others are only logged
LEARNING_RATE_KEY = "lr"  # logged beside the terms

type LossTerms = dict[str, Tensor | float]  # detached scalars, with LOSS_KEY first


def split_loss_output(output: object) -> tuple[Tensor, LossTerms]:
    """Return the tensor to minimize and the terms to log, of a return value of `Stage.loss`.

    No value is read, so this does not synchronize with the GPU.
    """
    values = output if isinstance(output, Mapping) else {LOSS_KEY: output}
    if LOSS_KEY not in values:
        raise UTLError(
            f"Stage.loss returned a dict with the keys {list(values)}. Add the key '{LOSS_KEY}', "
            "with the tensor to minimize."
        )
    loss = values[LOSS_KEY]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UTLError(
            "Stage.loss must return a scalar tensor, such as a batch mean, or a dict with one "
            f"under '{LOSS_KEY}'. Got {_describe_value(loss)}."
        )
    terms: LossTerms = {LOSS_KEY: loss.detach().reshape(())}
    for name, value in values.items():
        if name != LOSS_KEY:
            terms[name] = _detach_term(name, value)
    return loss, terms


def _detach_term(name: object, value: object) -> Tensor | float:
    if not isinstance(name, str) or name in ("", LEARNING_RATE_KEY):
        raise UTLError(
            f"Stage.loss returned a term named {name!r}. Expected a non-empty string other than "
            f"'{LEARNING_RATE_KEY}', which names the learning rate in the log."
        )
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).clone()  # the optimizer updates a parameter in place
    if isinstance(value, Real):
        return float(value)
    raise UTLError(
        f"The term '{name}' of Stage.loss must be a scalar tensor or a number, such as a batch "
        f"mean. Got {_describe_value(value)}."
    )


def _describe_value(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def average_terms(steps: Sequence[LossTerms]) -> dict[str, float]:
    """Return each term's mean over the `steps` that have it. This synchronizes with the GPU.

    The mean of `LOSS_KEY` must be finite.
    """
    values_by_name = defaultdict(list)
    for terms in steps:
        for name, value in terms.items():
            values_by_name[name].append(value)
    means = {name: _compute_mean(values) for name, values in values_by_name.items()}
    if not math.isfinite(means[LOSS_KEY]):
        raise UTLError(
            f"Training diverged: the loss is {means[LOSS_KEY]}. Lower OPTIM.LR, or check the "
            "method's settings and the backbone weights."
        )
    return means


def _compute_mean(values: Sequence[Tensor | float]) -> float:
    total = 0.0
    tensors_by_device = defaultdict(list)
    for value in values:
        if isinstance(value, Tensor):
            tensors_by_device[value.device].append(value)
        else:
            total += value
    for tensors in tensors_by_device.values():
        total += sum(torch.stack(tensors).tolist())
    return total / len(values)


def format_terms(means: Mapping[str, float]) -> str:
    """Return, for example, "loss 1.2500 entropy 0.5000"."""
    return " ".join(f"{to_printable(name)} {mean:.4f}" for name, mean in means.items())
