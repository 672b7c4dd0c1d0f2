"""Building a `RunConfig` from a method's defaults and overrides, for all three entry points."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

from utl.common.errors import UTLError
from utl.encoders.registry import normalize_backbone_name
from utl.methods.base import LARGE_BENCHMARKS, Method
from utl.methods.settings import OptimiserSettings
from utl.training.config_keys import CONFIG_KEYS, Scope, get_key_fields, select_keys
from utl.training.config_values import ConfigValues, get_key_prefix, parse_value
from utl.training.run_config import RunConfig
from utl.training.yaml_loader import get_shipped_config_path, read_config


def build_run_configs(
    methods: Sequence[type[Method]],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    config_file: Path | None = None,
    *,
    benchmark: str = "",
    sweep: Sequence[ConfigValues] = ({},),
    external_keys: Collection[str] = (),
) -> list[RunConfig]:
    """Return a validated config for each method at each point of `sweep`, without duplicates.

    Precedence, lowest first: the method's defaults on `benchmark`, `config_file`, `overrides`, the
    sweep point. `overrides` maps keys to typed values or strings, or lists KEY VALUE arguments.

    Each method takes the keys that it uses. A changed key that no method uses is an error, unless
    it is in `external_keys`, the keys that external trainers of the same command read.
    """
    default_configs = [build_default_config(method, benchmark) for method in methods]
    defaults = {key: value for config in default_configs for key, value in config.keys.items()}
    skipped_keys = set(external_keys) - defaults.keys()

    values: ConfigValues = {}
    if config_file:
        file_overrides = _read_config_for_methods(config_file, methods)
        values = _parse_overrides(file_overrides, defaults, config_file, skipped_keys)
    raw_values = overrides if isinstance(overrides, Mapping) else parse_key_value_pairs(overrides)
    values |= _parse_overrides(raw_values, defaults, None, skipped_keys)

    configs: list[RunConfig] = []
    used_keys = {"OPTIM.MAX_EPOCH", *external_keys}  # a training-free method meets any epoch limit
    ignored_overrides: dict[str, str] = {}  # the reason, by key
    for default_config, point in product(default_configs, sweep):
        point_values = _parse_overrides(point, defaults, None, skipped_keys)
        config = default_config.with_keys(values | point_values)
        _check_derived_methods(default_config, default_configs, values | point_values)
        unused_keys = config.get_unused_keys()
        used_keys |= config.keys.keys() - unused_keys.keys()
        for key, reason in unused_keys.items():
            if config.keys[key] != default_config.keys[key]:
                ignored_overrides[key] = reason
        # Reset the unused keys, so that equivalent configs compare equal.
        config = config.with_keys({key: default_config.keys[key] for key in unused_keys})
        config = replace(config, backbone=normalize_backbone_name(config.backbone))
        if config not in configs:
            config.validate_settings()
            configs.append(config)
    for key, reason in ignored_overrides.items():
        if key not in used_keys:
            raise UTLError(f"{key} has no effect: {reason}. Remove {key}.")
    return configs


def _check_derived_methods(
    parent: RunConfig, default_configs: Sequence[RunConfig], values: ConfigValues
) -> None:
    """Reject a changed key of `parent` if a user's subclass or copy of it omits its own such key.

    The two methods would differ in that setting too, which confounds their comparison.
    """
    parent_prefix = get_key_prefix(parent.method)
    for child in default_configs:
        method = child.method
        is_derived = issubclass(method, parent.method) or method.copied_from == parent.method.name
        if not is_derived or method.__module__.startswith("utl.methods."):
            continue
        for key, value in values.items():
            child_key = key.replace(parent_prefix, get_key_prefix(method))
            is_changed = key.startswith(parent_prefix) and value != parent.keys[key]
            if is_changed and child_key not in values and child.keys.get(child_key, value) != value:
                raise UTLError(
                    f"{key} ({value!r}) applies to {parent.method.name}, but not to {method.name}, "
                    f"which derives from it. Set {child_key} too: to the same value, or to its "
                    f"default, {child.keys[child_key]!r}."
                )


def build_default_config(method: type[Method], benchmark: str = "") -> RunConfig:
    """Return the defaults of `method` on `benchmark`, with the `config` files of its classes."""
    prefers_mls = benchmark in LARGE_BENCHMARKS and "mls" in method.score_rules
    fields = {field: CONFIG_KEYS[key].default for key, field in get_key_fields().items()}
    fields |= {
        "backbone": method.default_backbone,
        "batch_size": method.default_batch_size,
        "test_batch_size": method.default_test_batch_size,
        "score_rule": "mls" if prefers_mls else method.score_rules[0],
    }
    config = RunConfig(method, method.Settings(), method.default_optimiser, **fields)
    benchmark_settings = method.benchmark_settings.get(benchmark, {})
    config = config.with_keys(
        {get_key_prefix(method) + name.upper(): value for name, value in benchmark_settings.items()}
    )
    for cls in reversed(method.__mro__):
        if file_name := vars(cls).get("config"):
            config = _apply_class_config(config, cls, file_name)
    return config


def _apply_class_config(config: RunConfig, cls: type, file_name: str) -> RunConfig:
    """Apply the file that `cls.config` names: beside the module of `cls`, or a shipped one."""
    method = config.method
    module_file = Path(getattr(sys.modules.get(cls.__module__), "__file__", ""))
    file = module_file.parent / file_name
    if not file.is_file():
        shipped_file = get_shipped_config_path("trainers") / file_name
        if not shipped_file.is_file():
            raise UTLError(
                f"The config file of {method.name} exists neither at {file} nor at {shipped_file}."
            )
        # A shipped file lists its differences from the paper's optimizer settings.
        file = shipped_file
        config = replace(config, optimizer=OptimiserSettings())
    raw_values = read_config(file)
    raw_values.pop("TRAINER.NAME", None)
    for base in method.__mro__:
        if hasattr(base, "trainer"):  # a method inherits the keys of its base classes
            raw_values = {
                key.replace(get_key_prefix(base), get_key_prefix(method)): raw_value
                for key, raw_value in raw_values.items()
            }
    return config.with_keys(_parse_overrides(raw_values, config.keys, file))


def parse_key_value_pairs(arguments: Sequence[str]) -> ConfigValues:
    """Parse KEY VALUE arguments. The last value of a key wins, so callers can override a script."""
    raw_values = {}
    for key, text in zip_longest(arguments[::2], arguments[1::2]):
        if text is None or text in get_key_fields() or text.startswith(("OPTIM.", "TRAINER.")):
            raise UTLError(f"The key {key} has no value. Pass settings as KEY VALUE pairs.")
        raw_values[key.upper()] = text
    return raw_values


def _read_config_for_methods(file: Path, methods: Sequence[type[Method]]) -> ConfigValues:
    raw_values = read_config(file)
    trainer_name = raw_values.pop("TRAINER.NAME", None) or "UTL"
    # UTL's files hold the paper's settings, which apply to any method.
    if trainer_name not in ("UTL", *(method.trainer for method in methods)):
        method_names = ", ".join(method.name for method in methods)
        raise UTLError(
            f"TRAINER.NAME in {file} is {trainer_name}, but the command runs {method_names}. "
            "Select that trainer's method with --method, or remove the key from the file."
        )
    return raw_values


def _parse_overrides(
    raw_values: Mapping[str, Any],
    defaults: ConfigValues,
    file: Path | None,
    skipped_keys: Collection[str] = (),
) -> ConfigValues:
    """Like `parse_keys`, but drop `skipped_keys`, and accept fixed keys with their one value."""
    fixed_values = select_keys(scope=Scope.FIXED)
    raw_values = {key: value for key, value in raw_values.items() if key not in skipped_keys}
    values = parse_keys(raw_values, fixed_values | defaults, file)
    for key, expected in fixed_values.items():
        if values.get(key, expected) != expected:
            raise UTLError(
                f"{key}{_format_location(file)} must be {expected}, got {values[key]}: UTL's "
                "methods do not read it. Each encoder has its own preprocessing, and INPUT.CROPS "
                "sets the augmentation."
            )
    return values


def parse_keys(
    raw_values: Mapping[str, Any], defaults: ConfigValues, file: Path | None = None
) -> ConfigValues:
    """Convert `raw_values` to the types of their `defaults`, and reject any other key.

    `file` is the source of the values, for error messages.
    """
    location = _format_location(file)
    values = {}
    for key, raw_value in raw_values.items():
        if key in select_keys(scope=Scope.ARGUMENT):
            argument = CONFIG_KEYS[key].argument
            raise UTLError(f"{key}{location} cannot be set as a key. Set it with {argument}.")
        if key in defaults:
            values[key] = parse_value(key + location, raw_value, defaults[key])
            continue
        is_empty_block = raw_value is None and any(name.startswith(f"{key}.") for name in defaults)
        if not is_empty_block:
            raise make_unknown_key_error(key, list(defaults), location)
    return values


def make_unknown_key_error(key: str, valid_keys: Sequence[str], location: str = "") -> UTLError:
    """Return the error for a key that is misspelled, or belongs to a method that does not run."""
    if key.startswith("TRAINER."):
        message = f"{key}{location} is unknown, or belongs to another method."
        valid_keys = [name for name in valid_keys if name.startswith("TRAINER.")] or valid_keys
        suggestions = [name for name in valid_keys if name.split(".")[-1] == key.split(".")[-1]]
    else:
        message = f"Unknown key '{key}'{location}."
        suggestions = difflib.get_close_matches(key, valid_keys, 1)
    if suggestions:
        message += f" Did you mean {' or '.join(suggestions)}?"
    return UTLError(f"{message} Valid keys: {', '.join(sorted(valid_keys))}.")


def _format_location(file: Path | None) -> str:
    return f" in {file}" if file else ""
