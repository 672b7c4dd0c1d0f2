"""Typed settings: those of the optimizer, and range declarations for any settings dataclass."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

from utl.common.errors import UTLError, make_choice_error

OPTIMIZERS = ("sgd", "adam", "amsgrad", "adamw", "radam", "rmsprop")
LR_SCHEDULERS = ("cosine", "single_step", "multi_step")
WARMUP_TYPES = ("constant", "linear")


def above_zero(default: Any, maximum: float = math.inf) -> Any:
    """Declare a setting in the range (0, maximum]."""
    return field(default=default, metadata={"allows_zero": False, "maximum": maximum})


def at_least_zero(default: Any, maximum: float = math.inf) -> Any:
    """Declare a setting in the range [0, maximum]."""
    return field(default=default, metadata={"allows_zero": True, "maximum": maximum})


def declare_choices(*choices: str) -> Any:
    """Declare a setting whose value is one of `choices`. The first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


def require_setting(condition: bool, key: str, value: object, expected: str) -> None:
    """Unless `condition` holds, raise an error with `key`, its `value` and the `expected` one."""
    if not condition:
        raise UTLError(f"{key} is {value!r}, but must be {expected}.")


def check_ranges(settings: Any, prefix: str = "") -> None:
    """Raise if a field is outside its declared range. Errors name it with the key `prefix`."""
    for setting in fields(settings):
        key = prefix + setting.name.upper()
        value = getattr(settings, setting.name)
        if "choices" in setting.metadata and value not in setting.metadata["choices"]:
            raise make_choice_error(key, value, setting.metadata["choices"])
        if "maximum" not in setting.metadata:
            continue
        if setting.metadata["allows_zero"]:
            require_setting(value >= 0, key, value, "at least 0")
        else:
            require_setting(
                value > 0, key, value, "at least 1" if isinstance(value, int) else "above 0"
            )
        maximum = setting.metadata["maximum"]
        require_setting(value <= maximum, key, value, f"from 0 to {maximum}")


@dataclass(frozen=True)
class OptimiserSettings:
    """Dassl's OPTIM keys, in its spelling. The defaults are those of UTL's paper."""

    name: str = declare_choices(*OPTIMIZERS)
    lr: float = above_zero(0.002)
    max_epoch: int = above_zero(50)
    lr_scheduler: str = declare_choices(*LR_SCHEDULERS)
    warmup_epoch: int = 1
    warmup_type: str = declare_choices(*WARMUP_TYPES)
    warmup_cons_lr: float = at_least_zero(1e-5)
    warmup_min_lr: float = at_least_zero(1e-5)
    warmup_recount: bool = True
    momentum: float = at_least_zero(0.9)
    weight_decay: float = at_least_zero(5e-4)
    sgd_dampning: int = 0
    sgd_nesterov: bool = False
    rmsprop_alpha: float = at_least_zero(0.99, maximum=1)
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    stepsize: tuple[int, ...] = (-1,)  # with -1, single_step keeps the learning rate constant
    gamma: float = at_least_zero(0.1)
