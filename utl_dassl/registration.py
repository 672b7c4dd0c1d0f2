"""Adding trainers, datasets and evaluators to Dassl's registries.

The first class of a name is kept, so a checkout's copies take precedence over the installed ones.
"""

from __future__ import annotations

from typing import Any

from dassl.config import cfg_default
from dassl.data.datasets import DATASET_REGISTRY
from dassl.engine import TRAINER_REGISTRY
from dassl.evaluation import EVALUATOR_REGISTRY

from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.methods import get_installed_methods, load_methods, validate_methods
from utl.methods.base import Method
from utl_dassl.config_node import declare_keys
from utl_dassl.plugin_keys import added_methods, get_plugin_keys
from utl_dassl.process_setup import prepare_process

_trainer_bases: list[type] = []  # the first is the base for methods that are added later
_generated_classes: set[type] = set()


def add_methods(*sources: str | type[Method]) -> list[type[Method]]:
    """Register a trainer and config keys for each source: a FILE.py, a module name or a class.

    Call it before the config is created.
    """
    prepare_process()
    methods = list(load_methods(sources))
    for method in validate_methods([*added_methods.values(), *methods]):
        added_methods[method.name] = method
    declare_keys(cfg_default, get_plugin_keys())
    if _trainer_bases:
        register_trainers(_trainer_bases[0])
    return methods


def register_trainers(base: type) -> dict[str, type]:
    """Generate a subclass of `base` for each method, and return the subclasses by name.

    A subclass is registered only if the method has no trainer yet.
    """
    _trainer_bases.append(base)
    trainers = {}
    for method in (*get_installed_methods().values(), *added_methods.values()):
        trainer = _generate_subclass(base, method.trainer, method=method)
        trainers[method.trainer] = register_trainer(trainer)
        registered = TRAINER_REGISTRY.get(method.trainer)
        is_user_method = not method.__module__.startswith("utl.methods.")
        if is_user_method and not hasattr(registered, "load_backbone"):
            raise UTLError(
                f"The trainer name '{method.trainer}' of the method {method.name} is already "
                f"registered by {registered.__module__}. Set another `trainer` in the method."
            )
    return trainers


def register_benchmarks(base: type) -> dict[str, type]:
    """Generate a subclass of `base` for each benchmark, and return the subclasses by name.

    A subclass is registered only if the benchmark has no dataset class yet.
    """
    datasets = {}
    for benchmark in BENCHMARKS.values():
        dataset = _generate_subclass(base, benchmark.dassl_name, benchmark=benchmark)
        datasets[benchmark.dassl_name] = register_dataset(dataset)
    return datasets


def register_trainer[Component: type](trainer: Component) -> Component:
    """Class decorator that adds `trainer` to Dassl's TRAINER_REGISTRY."""
    return _register_class(TRAINER_REGISTRY, trainer)


def register_dataset[Component: type](dataset: Component) -> Component:
    """Class decorator that adds `dataset` to Dassl's DATASET_REGISTRY."""
    return _register_class(DATASET_REGISTRY, dataset)


def register_evaluator[Component: type](evaluator: Component) -> Component:
    """Class decorator that adds `evaluator` to Dassl's EVALUATOR_REGISTRY."""
    return _register_class(EVALUATOR_REGISTRY, evaluator)


def _generate_subclass(base: type, class_name: str, **attributes: Any) -> type:
    subclass = type(class_name, (base,), {"__module__": base.__module__, **attributes})
    _generated_classes.add(subclass)
    return subclass


def _register_class[Component: type](registry: Any, component: Component) -> Component:
    """Keep the first class of a name, except that a user's class replaces a generated one."""
    prepare_process()
    if component.__name__ not in registry.registered_names():
        registry.register(component)
    elif registry.get(component.__name__) in _generated_classes:
        is_installed = component.__module__.startswith("utl_dassl.")
        if not is_installed and component not in _generated_classes:
            registry.register(component, force=True)
    return component
