"""Converting Dassl's config to a method's run config, with the validation of `utl bench`."""

from __future__ import annotations

from dassl.config import cfg_default
from yacs.config import CfgNode

from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.methods import get_installed_methods
from utl.methods.base import Method
from utl.scores import SCORE_RULES
from utl.training.config_keys import Scope, select_keys
from utl.training.config_values import ConfigValues, get_key_prefix
from utl.training.overrides import build_default_config, build_run_configs, make_unknown_key_error
from utl.training.run_config import RunConfig
from utl_dassl.config_node import check_duplicate_keys, flatten_config, get_overridden_defaults


def get_benchmark_name(cfg: CfgNode) -> str:
    """Return UTL's name for DATASET.NAME, or "" if that is not a benchmark."""
    for benchmark_name, benchmark in BENCHMARKS.items():
        if benchmark.dassl_name == cfg.DATASET.NAME:
            return benchmark_name
    return ""


def build_run_config(cfg: CfgNode, method: type[Method]) -> RunConfig:
    """Return the defaults of `method`, overridden by the keys that were assigned in `cfg`."""
    check_duplicate_keys(cfg)
    changed_values = _get_changed_values(cfg)
    for key in select_keys(scope=Scope.UNSUPPORTED):
        if key in changed_values:
            raise UTLError(
                f"{key} ({changed_values[key]!r}) has no effect on {method.trainer}, which trains "
                "on cached features. Remove the key."
            )
    values = flatten_config(cfg)
    assigned_values = {key: values[key] for key in get_overridden_defaults(cfg)} | changed_values
    _check_other_trainer_keys(cfg, assigned_values, method)

    accepted_keys = {*build_default_config(method).keys, *select_keys(scope=Scope.FIXED)}
    accepted_keys -= {"INPUT.SIZE", "TEST.EVALUATOR"}  # the trainer validates these
    if not cfg.INPUT.CROPS and set(cfg.INPUT.TRANSFORMS) <= {"center_crop", "normalize"}:
        accepted_keys.discard("INPUT.TRANSFORMS")  # Dassl's spelling of "no augmentation"
    if cfg.TEST.SCORE.lower() in set(SCORE_RULES) - set(method.score_rules):
        accepted_keys.discard("TEST.SCORE")  # a dataset file's rule; the method has other scores
    overrides = {key: value for key, value in assigned_values.items() if key in accepted_keys}

    if cfg.INPUT.NO_TRANSFORM and cfg.INPUT.CROPS:
        raise UTLError(
            f"INPUT.NO_TRANSFORM (True) and INPUT.CROPS ({cfg.INPUT.CROPS}) are mutually "
            "exclusive. Remove one."
        )
    if not cfg.USE_CUDA:
        if cfg.MODEL.DEVICE not in ("auto", "cpu"):
            raise UTLError(
                f"MODEL.DEVICE is {cfg.MODEL.DEVICE}, but USE_CUDA is False. Remove one."
            )
        overrides["MODEL.DEVICE"] = "cpu"
    return build_run_configs([method], overrides, benchmark=get_benchmark_name(cfg))[0]


def check_external_trainer_keys(cfg: CfgNode) -> None:
    """Reject TRAINER.OPENX.* for a checkout's trainer X, unless TRAINER.X.* is assigned too."""
    check_duplicate_keys(cfg)
    block_name = cfg.TRAINER.NAME.upper()
    assigned_keys = get_overridden_defaults(cfg)
    for key in _get_changed_values(cfg):
        intended_key = key.replace(f"TRAINER.OPEN{block_name}.", f"TRAINER.{block_name}.")
        if intended_key != key and intended_key not in assigned_keys:
            raise UTLError(
                f"{key} has no effect on the checkout's trainer {cfg.TRAINER.NAME}. "
                f"Did you mean {intended_key}?"
            )


def _get_changed_values(cfg: CfgNode) -> ConfigValues:
    """Return the entries of `cfg` that differ from their defaults."""
    defaults = flatten_config(cfg_default) | get_overridden_defaults(cfg)
    values = flatten_config(cfg)
    return {key: value for key, value in values.items() if defaults.get(key, value) != value}


def _check_other_trainer_keys(
    cfg: CfgNode, assigned_values: ConfigValues, method: type[Method]
) -> None:
    """Reject another trainer's key where it was probably meant for `method`.

    One config file or script may set the keys of several trainers. Such a key is rejected if only
    that other trainer is configured, or if the same-named key of `method` was omitted and has a
    different default.
    """
    expected_values = {"TRAINER.NAME": cfg.TRAINER.NAME}
    for (
        other_method
    ) in get_installed_methods().values():  # the values in the benchmark's config file
        benchmark_settings = other_method.benchmark_settings.get(get_benchmark_name(cfg), {})
        for field_name, value in benchmark_settings.items():
            expected_values[get_key_prefix(other_method) + field_name.upper()] = value
    changed_keys = [
        key
        for key, value in _get_changed_values(cfg).items()
        if key.startswith("TRAINER.") and value != expected_values.get(key)
        if not (key.endswith(".PREC") and value == "fp32")  # CoOp's spelling of UTL's default
    ]
    defaults = build_default_config(method).keys
    has_multiple_trainers = len({key.split(".")[1] for key in changed_keys}) > 1
    for key in changed_keys:
        if key in defaults:
            continue
        method_key = get_key_prefix(method) + key.rpartition(".")[2]
        value = assigned_values[key]
        is_omitted = method_key not in assigned_values and defaults.get(method_key, value) != value
        if not has_multiple_trainers or is_omitted:
            raise make_unknown_key_error(key, list(defaults))
