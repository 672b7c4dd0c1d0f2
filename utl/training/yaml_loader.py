"""Locating and reading YAML config files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from utl.common.errors import UTLError


def get_shipped_config_path(name: str) -> Path:
    """Return the path of `configs/<name>`, in the installed package or else in the clone."""
    package_root = Path(__file__).parents[2]
    installed_directory = package_root / "utl_dassl" / "configs"
    if installed_directory.is_dir():
        return installed_directory / name
    return package_root / "configs" / name


def read_config(file: Path) -> dict[str, Any]:
    """Return the dotted keys of `file`, each with an unparsed string, a list of strings or None.

    Repeated blocks are merged, and a key with two different values is an error. `yaml.load` would
    silently keep the last of each, and parse `010` as 8.
    """
    try:
        root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UTLError(f"Cannot read the config file {file}: {error}") from error
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UTLError(f"{file} must contain a YAML mapping, like the files in configs/trainers.")
    raw_values: dict[str, Any] = {}
    for key, raw_value in _iter_entries(root):
        if raw_values.setdefault(key, raw_value) != raw_value:
            raise UTLError(
                f"{file} sets {key} twice, to {raw_values[key]} and {raw_value}. Remove one."
            )
    return raw_values


def _iter_entries(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key_node, value_node in mapping.value:
        key = f"{prefix}{key_node.value}".upper()
        if isinstance(value_node, yaml.MappingNode):
            is_merge_key = key_node.value == "<<"
            yield from _iter_entries(value_node, prefix if is_merge_key else f"{key}.")
        elif isinstance(value_node, yaml.SequenceNode):
            yield key, [str(item.value) for item in value_node.value]
        else:
            yield key, None if value_node.tag.endswith(":null") else value_node.value
