"""Method lookup: the modules of this package, entry points, and a user's file or module."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import logging
import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType

from utl.common.dynamic_import import import_sources
from utl.common.errors import UTLError, make_choice_error
from utl.methods.base import Method

ENTRY_POINT_GROUP = "utl.methods"

logger = logging.getLogger(__name__)


@cache
def get_installed_methods(episodic: bool = False) -> dict[str, type[Method]]:
    """Return the installed methods by name. `episodic` includes those that need episodes."""
    if not episodic:
        return {
            name: method
            for name, method in get_installed_methods(True).items()
            if not method.episodes_only
        }
    methods = validate_methods([*_import_built_in_methods(), *_import_entry_point_methods()])
    return {method.name: method for method in sorted(methods, key=lambda method: method.name)}


def get_method(name: str, episodic: bool = False) -> type[Method]:
    """Return the installed method `name`. `name` is never imported, so it may be untrusted."""
    method = get_installed_methods(True).get(name.lower())
    if method is None:
        raise make_choice_error("method", name, get_installed_methods(episodic))
    _check_episodic(method, episodic)
    return method


def load_methods(
    sources: Iterable[str | type[Method]], episodic: bool = False
) -> dict[type[Method], str]:
    """Map the methods of `sources` to the file or module that defines them, or "" if installed.

    A source is a method name, a class, FILE.py, a module, or `FILE.py:NAME` to select one method.
    Files and modules are imported, so a source must never come from a stored file.
    """
    installed = get_installed_methods(True)
    resolved_sources = [
        installed.get(source.lower(), source) if isinstance(source, str) else source
        for source in sources
    ]
    modules = import_sources(
        [split_source(source)[0] for source in resolved_sources if isinstance(source, str)]
    )
    locations: dict[type[Method], str] = {}
    for source in resolved_sources:
        if not isinstance(source, str):
            locations[source] = ""
            continue
        location, method_name = split_source(source)
        if location not in modules:
            choices = [*get_installed_methods(episodic), "or a FILE.py or custom module"]
            raise make_choice_error("method", source, choices)
        for method in _select_methods(modules[location], location, method_name):
            locations[method] = location
    validate_methods([*installed.values(), *locations])
    for method in locations:
        _check_episodic(method, episodic)
    return locations


def load_method(source: str | type[Method], for_classifier: bool = True) -> type[Method]:
    """Return the single method of `source`, which has the forms that `load_methods` accepts.

    With `for_classifier`, the method's output for an image must not depend on other test images.
    """
    method, *other_methods = load_methods([source])
    if other_methods:
        raise UTLError(
            f"{source} defines {1 + len(other_methods)} methods, but exactly one is required. "
            f"Select one, as in {source}:{method.name}"
        )
    if for_classifier and (method.transductive or method.adapts_to_stream):
        raise UTLError(
            f"The predictions of {method.name} depend on other test images, so it cannot classify "
            "images independently. Run it with utl bench."
        )
    return method


def split_source(source: str) -> tuple[str, str]:
    """Split `LOCATION:NAME` into its two parts. NAME is optional, and a path may have colons."""
    location, colon, method_name = source.rpartition(":")
    if colon and not source.endswith(".py"):
        return location, method_name
    return source, ""


def validate_methods(methods: Iterable[type[Method]]) -> list[type[Method]]:
    """Return `methods` without repeats. Raise if one is invalid, or reuses a name or trainer."""
    unique_methods = list(dict.fromkeys(methods))
    owners: dict[tuple[str, str], type[Method]] = {}
    for method in unique_methods:
        if error := _find_class_error(method) or _find_settings_error(method.Settings):
            raise UTLError(f"Invalid method {method!r}: {error}.")
        for attribute, value in (("name", method.name), ("trainer", method.trainer)):
            owner = owners.setdefault((attribute, value.lower()), method)
            if owner is not method:
                raise UTLError(
                    f"The {attribute} '{value}' of {method} is already used by {owner}. "
                    f"Set a unique `{attribute}`. `utl new NAME --from METHOD` writes a copy "
                    "of a method that has one."
                )
    return unique_methods


def _import_built_in_methods() -> list[type[Method]]:
    package = importlib.import_module("utl.methods")
    return [
        method
        for module in pkgutil.iter_modules(package.__path__, prefix="utl.methods.")
        for method in _list_module_methods(importlib.import_module(module.name))
    ]


def _import_entry_point_methods() -> list[type[Method]]:
    methods: list[type[Method]] = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            target = entry.load()
            methods += [target] if _is_method(target) else _list_module_methods(target)
        except Exception as error:  # one broken package must not disable the other methods
            logger.warning("Cannot load the method '%s' (%s): %r", entry.name, entry.value, error)
    return methods


def _select_methods(module: ModuleType, location: str, method_name: str) -> list[type[Method]]:
    """Return the methods of `module` whose name or class name is `method_name`, or all for ""."""
    methods = _list_module_methods(module)
    if not methods:
        raise UTLError(f"{location} defines no method. Define a subclass of Method with a `name`.")
    matches = [
        method
        for method in methods
        if method_name.lower() in ("", method.name.lower(), method.__name__.lower())
    ]
    if not matches:
        choices = [method.name for method in methods]
        raise make_choice_error(f"method of {location}", method_name, choices)
    return matches


def _find_class_error(method: type[Method]) -> str:
    """Return the first requirement that the class violates, or ""."""
    if not _is_method(method):
        return "it must be a subclass of Method that sets `name`"
    name = method.name
    if name != name.lower() or not name[:1].isalnum() or set(name) & set("/\\: "):
        return f"`name` must be a valid directory name in lower case, got '{name}'"
    if not method.trainer.isidentifier():
        return f"`trainer` must be a valid class name, got '{method.trainer}'"
    if method.classifier is Method.classifier and method.head is Method.head:
        return "it must define classifier() or head()"
    return ""


def _find_settings_error(settings_class: type) -> str:
    """Return the first requirement that a `Settings` class violates, or ""."""
    # Without the decorator or an annotation, a subclass silently keeps its parent's default.
    if "__dataclass_fields__" not in vars(settings_class):
        return "`Settings` must be a dataclass; decorate it with @dataclass(frozen=True)"
    annotations = inspect.get_annotations(settings_class)
    for field in dataclasses.fields(settings_class):
        if field.default is field.default_factory:  # both are MISSING
            return f"the setting `{field.name}` needs a default"
        if field.name in vars(settings_class) and field.name not in annotations:
            return (
                f"the setting `{field.name}` needs a type annotation, as in "
                f"`{field.name}: float = 0.5`"
            )
    for name, default in dataclasses.asdict(settings_class()).items():
        if not isinstance(default, bool | int | float | str | tuple | list | None):
            return f"the setting `{name}` must be a number, bool, string or tuple, got {default!r}"
    return ""


def _is_method(value: object) -> bool:
    """Return whether `value` is a subclass of Method that sets `name` itself."""
    return inspect.isclass(value) and issubclass(value, Method) and "name" in vars(value)


def _list_module_methods(module: ModuleType) -> list[type[Method]]:
    """Return the methods that `module` defines, or that it imports from its submodules."""
    return [
        value
        for value in vars(module).values()
        if _is_method(value) and f"{value.__module__}.".startswith(f"{module.__name__}.")
    ]


def _check_episodic(method: type[Method], episodic: bool) -> None:
    if method.episodes_only and not episodic:
        raise UTLError(f"{method.name} {method.episodes_only}. Run it with utl episodes.")
