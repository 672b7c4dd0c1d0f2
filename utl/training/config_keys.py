"""The table of config keys, in Dassl's dotted notation.

`OPTIM.*` and `TRAINER.<NAME>.*` have no row per key: their keys and defaults are the fields of the
optimizer's settings and of each method's `Settings`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from utl.data.unlabelled import DEFAULT_MAX_COUNT


class Scope(Enum):
    """Which runs read a key."""

    RUN = auto()  # every run
    TRAINING = auto()  # runs that train
    AUGMENTATION = auto()  # runs that train, and every external trainer
    TASK = auto()  # selects the classes and images, so it is hashed with the task
    ARGUMENT = auto()  # `utl bench` sets it from `ConfigKey.argument`, and rejects it as a key
    FIXED = auto()  # in CoOp's files; UTL's methods accept only the default
    UNSUPPORTED = auto()  # Dassl's; UTL's trainers reject a changed value
    DASSL = auto()  # read only in a Dassl process


@dataclass(frozen=True)
class ConfigKey:
    """One row of `CONFIG_KEYS`.

    Attributes:
        name: The dotted key. With a trailing dot, it stands for all keys with that prefix.
        scope: Which runs read it.
        field: The `RunConfig` field that holds its value, if any.
        default: None if the method or Dassl defines the default.
        affects_result: If False, the key is excluded from a run's settings and directory hash.
        argument: The command-line argument that sets a key of `Scope.ARGUMENT`.
        added_by_plugin: Dassl lacks the key, so the plugin declares it with `default`.
        shared: The plugin applies the key to external trainers too.
    """

    name: str
    scope: Scope
    field: str = ""
    default: Any = None
    affects_result: bool = True
    argument: str = ""
    added_by_plugin: bool = False
    shared: bool = False


_ROWS = (
    ConfigKey("MODEL.BACKBONE.NAME", Scope.RUN, "backbone"),
    ConfigKey(
        "MODEL.DEVICE",
        Scope.RUN,
        "device",
        "auto",
        affects_result=False,
        added_by_plugin=True,
        shared=True,
    ),
    ConfigKey("MODEL.PRECISION", Scope.RUN, "precision", "float32", added_by_plugin=True),
    ConfigKey("OPTIM.", Scope.TRAINING),
    ConfigKey("DATALOADER.TRAIN_X.", Scope.TRAINING),
    ConfigKey("DATALOADER.TRAIN_X.BATCH_SIZE", Scope.TRAINING, "batch_size"),
    ConfigKey("DATALOADER.TRAIN_X.SAMPLER", Scope.TRAINING, "sampler", "RandomSampler"),
    ConfigKey("DATALOADER.TEST.BATCH_SIZE", Scope.RUN, "test_batch_size"),
    ConfigKey("DATALOADER.NUM_WORKERS", Scope.DASSL, "num_workers", 4, affects_result=False),
    ConfigKey("DATASET.KNOWN", Scope.TASK, "known", "", added_by_plugin=True, shared=True),
    ConfigKey("DATASET.NUM_KNOWN", Scope.TASK, "num_known", 0, added_by_plugin=True, shared=True),
    ConfigKey("DATASET.UNLABELLED", Scope.TASK, "unlabelled", "", added_by_plugin=True),
    ConfigKey(
        "DATASET.NUM_UNLABELLED",
        Scope.TASK,
        "num_unlabelled",
        DEFAULT_MAX_COUNT,
        added_by_plugin=True,
    ),
    ConfigKey("INPUT.CROPS", Scope.AUGMENTATION, "crops", 0, added_by_plugin=True),
    ConfigKey("INPUT.RRCROP_SCALE", Scope.AUGMENTATION, "crop_scale", (0.08, 1.0)),
    # The empty default selects the method's own score rule.
    ConfigKey("TEST.SCORE", Scope.RUN, "score_rule", "", added_by_plugin=True, shared=True),
    ConfigKey("TRAIN.CHECKPOINT_FREQ", Scope.RUN, "checkpoint_freq", 10, affects_result=False),
    ConfigKey("TRAIN.PRINT_FREQ", Scope.DASSL, "print_freq", 5, affects_result=False),
    ConfigKey("DATASET.BASE", Scope.DASSL, default="", added_by_plugin=True),
    ConfigKey("RESUME", Scope.DASSL, affects_result=False),
    ConfigKey("VERBOSE", Scope.DASSL, affects_result=False),
    ConfigKey(
        "DATASET.FOLDER",
        Scope.ARGUMENT,
        default="",
        argument="the directory argument",
        added_by_plugin=True,
    ),
    ConfigKey("DATASET.NAME", Scope.ARGUMENT, argument="DATASET"),
    ConfigKey(
        "DATASET.NAMES", Scope.ARGUMENT, default="", argument="--names", added_by_plugin=True
    ),
    ConfigKey("DATASET.NUM_SHOTS", Scope.ARGUMENT, argument="SHOTS"),
    # Declared as None, so that yacs accepts one directory or a list of them.
    ConfigKey("DATASET.OUTLIERS", Scope.ARGUMENT, argument="--outliers", added_by_plugin=True),
    ConfigKey("DATASET.ROOT", Scope.ARGUMENT, argument="--root"),
    ConfigKey("DATASET.SPLIT", Scope.ARGUMENT, default=0, argument="--split", added_by_plugin=True),
    ConfigKey("OUTPUT_DIR", Scope.ARGUMENT, argument="--output", affects_result=False),
    ConfigKey("SEED", Scope.ARGUMENT, argument="--seed"),
    ConfigKey("TRAINER.NAME", Scope.ARGUMENT, argument="--method or --trainer"),
    ConfigKey("INPUT.SIZE", Scope.FIXED, default=(224, 224)),
    ConfigKey("INPUT.INTERPOLATION", Scope.FIXED, default="bicubic"),
    ConfigKey("INPUT.PIXEL_MEAN", Scope.FIXED, default=[0.48145466, 0.4578275, 0.40821073]),
    ConfigKey("INPUT.PIXEL_STD", Scope.FIXED, default=[0.26862954, 0.26130258, 0.27577711]),
    ConfigKey(
        "INPUT.TRANSFORMS", Scope.FIXED, default=("random_resized_crop", "random_flip", "normalize")
    ),
    ConfigKey("TEST.EVALUATOR", Scope.FIXED, default="OpenSet", affects_result=False),
    ConfigKey("DATALOADER.K_TRANSFORMS", Scope.UNSUPPORTED),
    ConfigKey("DATALOADER.RETURN_IMG0", Scope.UNSUPPORTED),
    ConfigKey("MODEL.HEAD.NAME", Scope.UNSUPPORTED),
    ConfigKey("MODEL.INIT_WEIGHTS", Scope.UNSUPPORTED),
    ConfigKey("OPTIM.STAGED_LR", Scope.UNSUPPORTED),
)

CONFIG_KEYS = {row.name: row for row in _ROWS}


def select_keys(**columns: Any) -> dict[str, Any]:
    """Return {name: default} for the rows with these column values, such as `scope=Scope.TASK`."""
    return {
        row.name: row.default
        for row in _ROWS
        if all(getattr(row, column) == value for column, value in columns.items())
    }


def get_key_fields() -> dict[str, str]:
    """Return {name: `RunConfig` field} for the keys that have a field."""
    return {row.name: row.field for row in _ROWS if row.field}


def is_training_key(name: str) -> bool:
    """Return True if only a run that trains reads the key."""
    return name.startswith(tuple(select_keys(scope=Scope.TRAINING)))
