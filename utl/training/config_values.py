"""Conversion between dotted config keys and the fields of typed settings."""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from utl.common.errors import UTLError
from utl.methods.base import Method
from utl.methods.context_init import get_checkpoint_path

ConfigValues = dict[str, Any]  # values by dotted key


_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def get_key_prefix(method: type[Method]) -> str:
    """Return the key prefix of a method's `Settings`, such as `TRAINER.UTL.`."""
    return f"TRAINER.{method.trainer.upper()}."


def to_config_values(settings: Any, prefix: str) -> ConfigValues:
    """Return the fields of the dataclass `settings`, keyed by `prefix` + the upper-case name."""
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.type in (float, "float") and type(value) is int:
            value = float(value)
        values[prefix + field.name.upper()] = value
    return values


def replace_from_config_values(settings: Any, keys: Mapping[str, Any], prefix: str) -> Any:
    """Return a copy of the dataclass `settings`, with the fields replaced that are in `keys`."""
    changes = {
        field.name: keys[key]
        for field in dataclasses.fields(settings)
        if (key := prefix + field.name.upper()) in keys
    }
    return dataclasses.replace(settings, **changes)


def get_method_defaults(method: type[Method]) -> ConfigValues:
    """Return the keys of a method's `Settings`, with their defaults."""
    return to_config_values(method.Settings(), get_key_prefix(method))


def load_method_settings(stored: Mapping[str, Any], method: type[Method]) -> Any:
    """Return a method's `Settings` from the keys of a stored file, which may lack newer keys."""
    return replace_from_config_values(
        method.Settings(**method.earlier_settings), stored, get_key_prefix(method)
    )


def get_setting_file(key: str, value: Any) -> Path | None:
    """Return the file that a setting names, whose content is part of a run's identity, or None."""
    if key.endswith(".CTX_INIT") and isinstance(value, str):
        return get_checkpoint_path(value)
    return Path(value) if key.endswith("_FILE") and value else None


def parse_value(key: str, raw_value: Any, default: Any) -> Any:
    """Convert `raw_value`, which may be a string, to the type of `default`.

    A `default` of None accepts any type. `key` is used only in the error message.
    """
    try:
        return _coerce_value(raw_value, default)
    except ValueError:
        received = "an empty value" if raw_value is None else repr(raw_value)
        raise UTLError(
            f"{key} expects a value of type {type(default).__name__}, such as {default!r}, "
            f"got {received}."
        ) from None


def _coerce_value(value: Any, default: Any) -> Any:
    if isinstance(default, str) and not isinstance(value, list | None):
        return str(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        value = _parse_literal(value)
    if isinstance(default, tuple | list) and isinstance(value, tuple | list):
        item_default = default[0] if len(set(map(type, default))) == 1 else None
        return type(default)(_coerce_value(item, item_default) for item in value)
    if isinstance(default, float) and type(value) is int:
        return float(value)
    has_wrong_type = default is not None and type(value) is not type(default)
    if has_wrong_type or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(value)
    return value


def _parse_literal(text: str) -> Any:
    """Parse a YAML boolean or a Python literal. Return any other `text` unchanged."""
    literal = text.strip()
    if literal.lower() in _BOOLEANS:
        return _BOOLEANS[literal.lower()]
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(literal)
    return text
