"""Reading a checkout's trainers and datasets.

Each public function imports the checkout's train.py, so call it in a separate process.
"""

from __future__ import annotations

import random
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from utl.common.errors import UTLError, make_choice_error
from utl.data.task import ImageDataset
from utl.experiments.source_hashes import SourceHashes, hash_source_files
from utl.training.config_keys import Scope, is_training_key, select_keys
from utl.training.config_values import ConfigValues
from utl_dassl.launcher import prepare_checkout


class TrainerInfo(NamedTuple):
    name: str
    code: SourceHashes
    keys: ConfigValues  # the config keys that the trainer reads, with their defaults


def read_trainers(script: Path, requested_names: Sequence[str]) -> list[TrainerInfo]:
    """Describe the checkout's trainers in `requested_names`, matched case-insensitively."""
    cfg = _import_checkout(script)

    from dassl.engine import TRAINER_REGISTRY

    from utl_dassl.trainer import MethodTrainer

    external_classes = {}
    for trainer_name in TRAINER_REGISTRY.registered_names():
        trainer_class = TRAINER_REGISTRY.get(trainer_name)
        is_builtin = trainer_class.__module__.startswith("dassl.")
        if not is_builtin and not issubclass(trainer_class, MethodTrainer):
            external_classes[trainer_name] = trainer_class
    trainers = []
    for requested_name in requested_names:
        matches = [name for name in external_classes if name.lower() == requested_name.lower()]
        if not matches:
            choices = [*external_classes, "or a UTL method with --method"]
            raise make_choice_error("trainer", requested_name, choices)
        trainers.append(_describe_trainer(cfg, matches[0], external_classes[matches[0]]))
    return trainers


def _describe_trainer(cfg: Any, trainer_name: str, trainer_class: type) -> TrainerInfo:
    from utl_dassl.config_node import flatten_config
    from utl_dassl.external_trainer import has_training_hooks

    code = hash_source_files(trainer_class, include_engine=False)
    source = "".join(
        path.read_text(errors="replace") for path in code.user_files if path.suffix == ".py"
    )
    # A trainer reads the TRAINER block of its name, and any block whose name is in its source.
    other_blocks = [f"TRAINER.{block}" for block in cfg.TRAINER if block != trainer_name.upper()]
    excluded_prefixes = (
        "DATASET.",
        *(f"{block}." for block in other_blocks if block not in source),
    )
    excluded_keys = {*select_keys(added_by_plugin=True), *select_keys(scope=Scope.ARGUMENT)}
    excluded_keys |= {"RESUME", "TEST.EVALUATOR"}
    keys = {
        key: default
        for key, default in flatten_config(cfg).items()
        if key not in excluded_keys and not key.startswith(excluded_prefixes)
        if has_training_hooks(trainer_class) or not is_training_key(key)
    }
    return TrainerInfo(trainer_name, code, keys | select_keys(shared=True))


def read_dataset(script: Path, config_path: Path, root: Path) -> tuple[str, ImageDataset]:
    """Return DATASET.NAME and the images of the checkout's dataset config `config_path`."""
    cfg = _import_checkout(script)

    from utl_dassl.dataset_adapters import read_base_dataset

    cfg.merge_from_file(str(config_path))
    cfg.DATASET.ROOT = str(root)
    cfg.DATASET.BASE = cfg.DATASET.NAME
    random.seed(1)  # without its split file, a CoOp dataset draws a split and saves it
    try:
        dataset, _ = read_base_dataset(cfg)
    except OSError as error:
        raise UTLError(
            f"Cannot read the dataset {config_path.stem} under {root}: {error}. Use the layout in "
            "the checkout's DATASETS.md, or pass another --root."
        ) from error
    train_paths = {image.name for images in dataset.train.values() for image in images}
    if any(image.name in train_paths for images in dataset.test.values() for image in images):
        raise UTLError(
            f"The training and test images of {config_path.stem} overlap. Use a dataset with a "
            "separate training set."
        )
    return cfg.DATASET.NAME, dataset


def _import_checkout(script: Path) -> Any:
    """Import `script`, and return the default config after its `extend_cfg`."""
    sys.stdout = sys.stderr  # the parent's stdout is reserved for the results table
    prepare_checkout(script.parent)

    from dassl.config import get_cfg_default

    try:
        namespace = runpy.run_path(str(script))
    except Exception as error:
        raise UTLError(f"Cannot import {script}: {error!r}") from error
    cfg = get_cfg_default()
    if "extend_cfg" in namespace:
        namespace["extend_cfg"](cfg)
    return cfg
