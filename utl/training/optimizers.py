"""Optimizers and learning rate schedules, with Dassl's semantics of the OPTIM keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

from torch import nn, optim

from utl.common.errors import UTLError
from utl.methods.settings import OptimiserSettings


def build_optimizer(
    parameters: Iterable[nn.Parameter], settings: OptimiserSettings
) -> optim.Optimizer:
    betas = (settings.adam_beta1, settings.adam_beta2)
    constructors: dict[str, Callable[..., optim.Optimizer]] = {
        "sgd": partial(
            optim.SGD,
            momentum=settings.momentum,
            dampening=settings.sgd_dampning,
            nesterov=settings.sgd_nesterov,
        ),
        "adam": partial(optim.Adam, betas=betas),
        "amsgrad": partial(optim.Adam, betas=betas, amsgrad=True),
        "adamw": partial(optim.AdamW, betas=betas),
        "radam": partial(optim.RAdam, betas=betas),
        "rmsprop": partial(optim.RMSprop, momentum=settings.momentum, alpha=settings.rmsprop_alpha),
    }
    constructor = constructors[settings.name]
    try:
        return constructor(parameters, lr=settings.lr, weight_decay=settings.weight_decay)
    except ValueError as error:
        raise UTLError(f"Invalid OPTIM keys for OPTIM.NAME {settings.name}: {error}") from error


def compute_lr_factor(
    epoch: int, epoch_count: int, settings: OptimiserSettings, base_lr: float
) -> float:
    """Return the learning rate of the zero-based `epoch`, divided by `base_lr`."""
    warmup_epochs = max(settings.warmup_epoch, 0)
    if epoch < warmup_epochs:
        if settings.warmup_type == "constant":
            return settings.warmup_cons_lr / base_lr
        return epoch / warmup_epochs if epoch else settings.warmup_min_lr / base_lr
    if settings.warmup_recount:
        return _compute_decay(epoch - warmup_epochs, epoch_count, settings)
    initial_decay = _compute_decay(warmup_epochs, epoch_count, settings) or 1
    return _compute_decay(epoch, epoch_count, settings) / initial_decay


def _compute_decay(epoch: int, epoch_count: int, settings: OptimiserSettings) -> float:
    if settings.lr_scheduler == "cosine":
        return (1 + math.cos(math.pi * epoch / epoch_count)) / 2
    if settings.lr_scheduler == "multi_step":
        return settings.gamma ** sum(epoch >= milestone for milestone in settings.stepsize)
    period = settings.stepsize[-1] if settings.stepsize else 0
    return settings.gamma ** (epoch // (period if period > 0 else epoch_count))


def build_scheduler(
    optimizer: optim.Optimizer, settings: OptimiserSettings, epoch_count: int | None = None
) -> optim.lr_scheduler.LambdaLR:
    """Return a per-epoch scheduler. Its state is plain data, so it loads with `weights_only`."""
    epoch_count = epoch_count or settings.max_epoch

    def make_schedule(base_lr: float) -> Callable[[int], float]:
        return lambda epoch: compute_lr_factor(epoch, epoch_count, settings, base_lr)

    schedules = [make_schedule(group["lr"]) for group in optimizer.param_groups]
    return optim.lr_scheduler.LambdaLR(optimizer, schedules)
