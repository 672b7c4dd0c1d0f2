"""A yacs config that records which keys were assigned.

Dassl's defaults differ from a method's, so an omitted key must be distinguished from a key that
was set to Dassl's default value.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from utl.common.errors import UTLError
from utl.training.config_values import ConfigValues
from utl.training.yaml_loader import get_shipped_config_path, read_config


class ConfigNode(CfgNode):
    """The records are instance attributes: they are not config keys, and `clone` copies them."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, CfgNode):
            _convert_node(value)
        elif name in self:
            self.__dict__.setdefault("overridden_defaults", {}).setdefault(name, self[name])
        super().__setitem__(name, value)

    def merge_from_file(self, cfg_filename: str) -> None:
        """A missing path under configs/ resolves to the installed file of the same name."""
        path = Path(cfg_filename)
        if path.parts[:1] == ("configs",) and not path.exists():
            installed_path = get_shipped_config_path("").joinpath(*path.parts[1:])
            if installed_path.is_file():
                path = installed_path
        super().merge_from_file(str(path))
        self.__dict__.setdefault("merged_files", []).append(path.absolute())


def declare_keys(cfg: CfgNode, defaults: Mapping[str, Any]) -> None:
    """Add the dotted keys of `defaults` that `cfg` lacks, and convert `cfg` to a `ConfigNode`."""
    for key, value in defaults.items():
        *parent_names, leaf_name = key.split(".")
        node = cfg
        for parent_name in parent_names:
            node = node.setdefault(parent_name, CfgNode())
        node.setdefault(leaf_name, value)
    _convert_node(cfg)


def _convert_node(node: CfgNode) -> None:
    object.__setattr__(node, "__class__", ConfigNode)  # in place, as the checkout references it
    for value in node.values():
        if isinstance(value, CfgNode):
            _convert_node(value)


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> ConfigValues:
    """Return the values of a nested config by dotted key."""
    values: ConfigValues = {}
    for name, value in node.items():
        if isinstance(value, Mapping):
            values |= flatten_config(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values


def get_overridden_defaults(node: CfgNode, prefix: str = "") -> ConfigValues:
    """Return, by dotted key, the value that each assigned key had before its first assignment."""
    defaults: ConfigValues = {}
    node_defaults = vars(node).get("overridden_defaults", {})
    for name, value in node.items():
        if isinstance(value, CfgNode):
            defaults |= get_overridden_defaults(value, f"{prefix}{name}.")
        elif name in node_defaults:
            defaults[f"{prefix}{name}"] = node_defaults[name]
    return defaults


def check_duplicate_keys(cfg: CfgNode) -> None:
    """Raise `UTLError` if a YAML file that was merged into `cfg` repeats a key or a block."""
    for path in vars(cfg).get("merged_files", ()):
        if path.suffix == ".py" or not path.exists():
            continue
        loaded_keys = {
            key.upper() for key in flatten_config(yaml.safe_load(path.read_bytes()) or {})
        }
        dropped_keys = [key for key in read_config(path) if key not in loaded_keys]
        if dropped_keys:
            raise UTLError(
                f"{path} repeats a block. Dassl reads only the last one, and would ignore "
                f"{', '.join(dropped_keys)}. Merge the blocks."
            )
