"""Base classes of the plugin's datasets: a benchmark, an image directory, or a class split."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum
from yacs.config import CfgNode

from utl.common.errors import UTLError, make_choice_error
from utl.data.benchmarks import (
    Benchmark,
    CheckoutDatasetReader,
    get_benchmark,
    make_checkout_benchmark,
)
from utl.data.splits import DEFAULT_SPLIT_COUNT
from utl.data.task import ALL_SHOTS, ImageDataset, ImagesByClass, Task, sample_shots
from utl.images.image_ref import ImageRef, Sample
from utl.methods.base import require_setting
from utl.vocabulary.word_filter import Category
from utl_dassl.task_adapter import TaskDataset, get_seed, reject_dataset_keys

MAX_VAL_SHOTS = 4  # per class, as in CoOp


class BenchmarkDataset(TaskDataset):
    """DATASET.SPLIT selects the known classes and SEED the shots, as in `utl bench`."""

    benchmark: ClassVar[Benchmark]

    def __init__(self, cfg: CfgNode) -> None:
        reject_dataset_keys(cfg, "BASE", "FOLDER", "NAMES", "SUBSAMPLE_CLASSES")
        super().__init__(cfg, _build_benchmark_task(cfg, self.benchmark))


class FolderDataset(TaskDataset):
    """The images in DATASET.FOLDER, split as in `utl bench DIRECTORY`."""

    def __init__(self, cfg: CfgNode) -> None:
        reject_dataset_keys(cfg, "BASE", "SUBSAMPLE_CLASSES")
        directory = Path(cfg.DATASET.FOLDER).expanduser()
        is_directory = bool(cfg.DATASET.FOLDER) and directory.is_dir()
        expected = "a directory with one subdirectory per class"
        require_setting(is_directory, "DATASET.FOLDER", cfg.DATASET.FOLDER, expected)
        benchmark = get_benchmark(directory, cfg.DATASET.NAMES or None)
        super().__init__(cfg, _build_benchmark_task(cfg, benchmark))


class SplitDataset(TaskDataset):
    """The dataset DATASET.BASE. The known classes are KNOWN, or NUM_KNOWN drawn with seed SPLIT.

    Unknown classes are removed from the validation set too, so they cannot affect model selection.
    """

    def __init__(self, cfg: CfgNode) -> None:
        reject_dataset_keys(cfg, "FOLDER", "NAMES")
        split = cfg.DATASET.SPLIT
        require_setting(split >= 0, "DATASET.SPLIT", split, "at least 0")
        image_dataset, val_images = read_base_dataset(cfg)
        benchmark = make_checkout_benchmark(cfg.DATASET.BASE, CheckoutDatasetReader(image_dataset))
        task = _build_benchmark_task(
            cfg, replace(benchmark, seeded_split_count=max(DEFAULT_SPLIT_COUNT, split + 1))
        )
        shot_count = cfg.DATASET.NUM_SHOTS
        val_shot_count = None if shot_count == ALL_SHOTS else min(shot_count, MAX_VAL_SHOTS)
        val_samples = []
        for label, category in enumerate(task.known):
            class_images = val_images.get(category.id, [])
            shuffled_images = sample_shots(class_images, category.id, ALL_SHOTS, get_seed(cfg))
            val_samples += [Sample(image, label) for image in shuffled_images[:val_shot_count]]
        super().__init__(cfg, task, val_samples)


def _build_benchmark_task(cfg: CfgNode, benchmark: Benchmark) -> Task:
    benchmark = benchmark.with_known_classes(cfg.DATASET.NUM_KNOWN, cfg.DATASET.KNOWN)
    benchmark = benchmark.with_outliers(_get_outlier_directories(cfg))
    splits = benchmark.choose_splits([cfg.DATASET.SPLIT])
    (task,) = benchmark.make_tasks(
        cfg.DATASET.ROOT, splits, [cfg.DATASET.NUM_SHOTS], [get_seed(cfg)]
    )
    return task


def _get_outlier_directories(cfg: CfgNode) -> list[str]:
    value = cfg.DATASET.OUTLIERS or []
    if isinstance(value, list | tuple):
        return [str(directory) for directory in value]
    return [str(value)]


def read_base_dataset(cfg: CfgNode) -> tuple[ImageDataset, ImagesByClass]:
    """Return DATASET.BASE without few-shot sampling, and its validation images by class id."""
    base_names = [
        dataset_name
        for dataset_name in DATASET_REGISTRY.registered_names()
        if not issubclass(DATASET_REGISTRY.get(dataset_name), TaskDataset)
    ]
    if cfg.DATASET.BASE not in base_names:
        raise make_choice_error("DATASET.BASE", cfg.DATASET.BASE, base_names)
    base_cfg = cfg.clone()
    base_cfg.defrost()
    base_cfg.DATASET.NAME = cfg.DATASET.BASE
    base_cfg.DATASET.NUM_SHOTS = ALL_SHOTS
    dataset = DATASET_REGISTRY.get(cfg.DATASET.BASE)(base_cfg)
    categories = _build_categories(dataset)
    train_images = _group_by_class(dataset.train_x, categories)
    val_images = _group_by_class(dataset.val, categories)
    test_images = _group_by_class(dataset.test, categories)
    return ImageDataset(list(categories.values()), train_images, test_images), val_images


def _build_categories(dataset: DatasetBase) -> dict[int, Category]:
    """Return the classes by label. The id is the name, plus the label if the name is not unique."""
    class_names = {datum.label: datum.classname for datum in dataset.test or ()}
    class_names |= dataset.lab2cname
    if not all(class_names[label] for label in dataset.lab2cname):
        raise UTLError("A Datum of DATASET.BASE has an empty classname. Prompts need class names.")
    name_counts = Counter(class_names.values())
    categories = {}
    for label, class_name in sorted(class_names.items()):
        class_id = class_name if name_counts[class_name] == 1 else f"{class_name} {label}"
        categories[label] = Category(class_id, class_name.replace("_", " "))
    return categories


def _group_by_class(
    data: Iterable[Datum] | None, categories: Mapping[int, Category]
) -> dict[str, list[ImageRef]]:
    images = defaultdict(list)
    for datum in data or ():
        if datum.label in categories:
            images[categories[datum.label].id].append(ImageRef(datum.impath))
    return dict(images)
