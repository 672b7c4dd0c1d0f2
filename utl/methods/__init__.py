"""The recognition methods, one per module, and the functions that look them up."""

from utl.methods.registry import (
    get_installed_methods,
    get_method,
    load_method,
    load_methods,
    split_source,
    validate_methods,
)

__all__ = [
    "get_installed_methods",
    "get_method",
    "load_method",
    "load_methods",
    "split_source",
    "validate_methods",
]
