"""The config keys that the plugin adds to Dassl's."""

from __future__ import annotations

from utl.methods import get_installed_methods
from utl.methods.base import Method
from utl.training.config_keys import select_keys
from utl.training.config_values import ConfigValues, get_method_defaults

added_methods: dict[str, type[Method]] = {}  # by method name; filled by `add_methods`


def get_plugin_keys() -> ConfigValues:
    """Return the common keys and the keys of every method, with their defaults."""
    keys = select_keys(added_by_plugin=True)
    for method in (*get_installed_methods(episodic=True).values(), *added_methods.values()):
        keys |= get_method_defaults(method)
    return keys
