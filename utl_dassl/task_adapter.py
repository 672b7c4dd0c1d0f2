"""Conversion between the engine's `Task` and Dassl's `DatasetBase`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from dassl.data.datasets import DatasetBase, Datum
from yacs.config import CfgNode

from utl.cache.file_hashes import hash_images
from utl.common.errors import UTLError, make_choice_error
from utl.common.files import hash_json
from utl.data.task import Task
from utl.experiments.predictions import shuffle_test_samples
from utl.images.image_ref import ImageRef, Sample
from utl.metrics import UNKNOWN
from utl.vocabulary.word_filter import Category

FINAL_MODELS = ("last_step", "best_val")
_DATASET_KEY_HINTS = {
    "BASE": "It requires DATASET.NAME OpenSplit.",
    "FOLDER": "It requires DATASET.NAME OpenFolder.",
    "KNOWN": "Use that dataset as the DATASET.BASE of OpenSplit.",
    "NAMES": "It requires DATASET.NAME OpenFolder.",
    "OUTLIERS": "Use that dataset as the DATASET.BASE of OpenSplit, with DATASET.NUM_KNOWN -1.",
    "SUBSAMPLE_CLASSES": "For CoOp's base classes, set DATASET.KNOWN base.",
}

# Dassl passes an evaluator the config but not the dataset, so tasks are stored by `id(cfg)`.
# The reference to the config prevents its id from being reused.
_tasks: dict[int, tuple[CfgNode, Task]] = {}


def get_task(cfg: CfgNode) -> Task | None:
    return _tasks[id(cfg)][1] if id(cfg) in _tasks else None


def set_task(cfg: CfgNode, task: Task) -> None:
    _tasks[id(cfg)] = (cfg, task)


def get_seed(cfg: CfgNode) -> int:
    """Return SEED, or 1 for an unseeded run, as in `utl bench`: the shots are reproducible."""
    return int(cfg.SEED) if cfg.SEED >= 0 else 1


def reject_dataset_keys(cfg: CfgNode, *key_names: str) -> None:
    """Raise `UTLError` if DATASET.<name> is set for a name in `key_names`."""
    for key_name in key_names:
        value = cfg.DATASET.get(key_name)
        if value not in (None, "", "all", (), []):
            raise UTLError(
                f"DATASET.{key_name} ({value!r}) has no effect on {cfg.DATASET.NAME}. "
                + _DATASET_KEY_HINTS[key_name]
            )


def check_external_dataset_keys(cfg: CfgNode) -> None:
    """Reject the keys that only the plugin's datasets read."""
    reject_dataset_keys(cfg, "FOLDER", "KNOWN", "NAMES", "OUTLIERS")


def _register_task(cfg: CfgNode, task: Task, val_samples: Sequence[Sample]) -> None:
    """Validate `cfg` against `task`, and store `task` for the evaluator."""
    _check_model_selection(cfg, task, val_samples)
    _check_evaluator(cfg, task)
    set_task(cfg, task)


def _check_model_selection(cfg: CfgNode, task: Task, val_samples: Sequence[Sample]) -> None:
    """Reject `best_val` on test images. CoOp's ImageNet uses its test set for validation."""
    if cfg.TEST.FINAL_MODEL not in FINAL_MODELS:
        raise make_choice_error("TEST.FINAL_MODEL", cfg.TEST.FINAL_MODEL, FINAL_MODELS)
    test_paths = {sample.image.name for sample in task.test}
    has_leak = any(image.name in test_paths or label == UNKNOWN for image, label in val_samples)
    if cfg.TEST.FINAL_MODEL == "best_val" and (has_leak or not val_samples):
        raise UTLError(
            "TEST.FINAL_MODEL best_val requires a validation set of known classes that is disjoint "
            f"from the test set, and {cfg.DATASET.NAME} has none. Set last_step."
        )


def _check_evaluator(cfg: CfgNode, task: Task) -> None:
    """OpenSet requires unknown test images, and Classification requires that there are none."""
    has_unknown_images = any(sample.label == UNKNOWN for sample in task.test)
    if has_unknown_images and cfg.TEST.EVALUATOR == "Classification":
        raise UTLError(
            f"{cfg.DATASET.NAME} has test images of unknown classes, which TEST.EVALUATOR "
            "Classification would count as errors. Set TEST.EVALUATOR OpenSet."
        )
    if not has_unknown_images and cfg.TEST.EVALUATOR == "OpenSet":
        raise UTLError(
            f"TEST.EVALUATOR OpenSet requires test images of unknown classes, and {task.dataset} "
            "has none. Use it as the DATASET.BASE of DATASET.NAME OpenSplit, with an unknown "
            "class or DATASET.OUTLIERS."
        )


class TaskDataset(DatasetBase):
    """A `Task` as a Dassl dataset. Known classes have labels from 0, and unknown images -1."""

    def __init__(self, cfg: CfgNode, task: Task, val_samples: Sequence[Sample] = ()) -> None:
        _register_task(cfg, task, val_samples)
        self.task = task
        super().__init__(train_x=self._to_data(task.train), val=self._to_data(val_samples))
        print(f"Split {task.split}, seed {task.seed}. Known: {', '.join(task.class_names)}")

    @cached_property
    def test(self) -> list[Datum]:
        """Lazy, as it writes in-memory images to files, which UTL's trainers do not need."""
        return self._to_data(shuffle_test_samples(self.task))

    def _to_data(self, samples: Iterable[Sample]) -> list[Datum]:
        class_names = {**dict(enumerate(self.task.class_names)), UNKNOWN: "unknown"}
        return [
            Datum(str(image.as_file()), label, classname=class_names[label])
            for image, label in samples
        ]


def to_samples(data: Iterable[Datum] | None) -> list[Sample]:
    return [Sample(ImageRef(datum.impath), datum.label) for datum in data or ()]


def build_task(cfg: CfgNode, dataset: DatasetBase) -> Task:
    """Return the task of any Dassl dataset. Its `train_x` is the support set."""
    if isinstance(dataset, TaskDataset):
        return dataset.task
    check_external_dataset_keys(cfg)
    if sorted(dataset.lab2cname) != list(range(dataset.num_classes)):
        raise UTLError(
            f"The training labels of {cfg.DATASET.NAME} must be contiguous from 0, but it has "
            f"{len(dataset.lab2cname)} labels with a maximum of {dataset.num_classes - 1}."
        )
    unknown_names = sorted({datum.classname for datum in dataset.test if datum.label == UNKNOWN})
    test_samples = to_samples(dataset.test)
    hash_images(sample.image for sample in test_samples)
    task = Task(
        dataset=cfg.DATASET.NAME,
        split=cfg.DATASET.SPLIT,
        seed=get_seed(cfg),
        shots=cfg.DATASET.NUM_SHOTS,
        known=[Category(str(label), name) for label, name in enumerate(dataset.classnames)],
        unknown=[Category(f"unknown {name}".strip(), name) for name in unknown_names],
        train=to_samples(dataset.train_x),
        test=test_samples,
        dataset_fingerprint=hash_json(sorted(sample.image.key for sample in test_samples)),
        test_classes=[
            f"unknown {datum.classname}".strip() if datum.label == UNKNOWN else str(datum.label)
            for datum in dataset.test
        ],
    )
    _register_task(cfg, task, to_samples(dataset.val))
    return task
