"""Benchmarks: a built-in data set or a user's directory, with its known/unknown splits."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Self

from utl.common.errors import UTLError, make_choice_error
from utl.common.escaping import to_printable
from utl.common.files import get_cache_directory, hash_json
from utl.data import cifar
from utl.data.clothing import read_clothing
from utl.data.digits import read_digits
from utl.data.image_folder import ImageFolderReader
from utl.data.imagenet import read_imagenet
from utl.data.imagenet_ood import read_imagenet_ood
from utl.data.imagenet_open import SemanticShiftReader, read_long_tailed
from utl.data.imagenet_subsets import ImageNetSubsetReader
from utl.data.inaturalist import read_inaturalist
from utl.data.known_classes import BASE_CLASSES, make_known_split
from utl.data.manifest import is_manifest
from utl.data.openood import OPENOOD_READERS
from utl.data.outliers import read_outliers, resolve_outlier_path
from utl.data.places import read_places
from utl.data.splits import DEFAULT_SPLIT_COUNT, Split, make_seeded_splits, resolve_num_known
from utl.data.task import ImageDataset, Task, make_task, read_categories, read_splits
from utl.data.tiny_imagenet import read_tiny_imagenet
from utl.images.class_directories import get_display_name

IMAGE_FOLDER_DASSL_NAME = "OpenFolder"
SEED_STRIDE = 100  # with --seed-per-split, split i has the seed S + SEED_STRIDE * i

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CheckoutDatasetReader:
    """A reader for a data set whose images a Dassl checkout has already listed."""

    dataset: ImageDataset
    config: Path | None = None  # the data set's config file in the checkout

    def __call__(self, _root: Path) -> ImageDataset:
        return self.dataset

    @property
    def classes(self) -> list[str]:
        """The ids of the classes that have training images."""
        class_ids = [category.id for category in self.dataset.categories]
        return [class_id for class_id in class_ids if class_id in self.dataset.train]


@dataclass(frozen=True)
class Benchmark:
    base_name: str
    dassl_name: str
    reader: Callable[[Path], ImageDataset]  # takes the data root
    splits_file: str = ""  # its stem in resources/splits, if that differs from `base_name`
    classes_file: str = ""  # its stem in resources/classes, if DATASET.NUM_KNOWN is supported
    num_known: int = 0  # if not 0, splits are seeded, with this many known classes
    known: str = ""  # if set, there is one split: "base", or the path of a class list
    outliers: tuple[Path, ...] = ()  # directories and image lists
    seeded_split_count: int = DEFAULT_SPLIT_COUNT  # the number of seeded splits

    @property
    def name(self) -> str:
        if self.known == BASE_CLASSES:
            return f"{self.base_name}-{BASE_CLASSES}"
        if self.known:
            return f"{self.base_name}-known-{to_printable(Path(self.known).stem)}"
        return f"{self.base_name}-{self.num_known}known" if self.num_known else self.base_name

    @property
    def directory(self) -> Path | None:
        """The user's image directory, or None for any other data set."""
        return self.reader.directory if isinstance(self.reader, ImageFolderReader) else None

    @property
    def names_file(self) -> Path | None:
        """The file that maps the subdirectories of `directory` to class names."""
        return self.reader.names_file if isinstance(self.reader, ImageFolderReader) else None

    @cached_property
    def splits(self) -> list[Split]:
        if not self.directory and not self.num_known:
            return read_splits(self.splits_file or self.base_name)
        class_ids = self._get_trainable_classes()
        class_count = resolve_num_known(self.num_known, len(class_ids), self.base_name)
        splits = make_seeded_splits(class_ids, class_count, self.seeded_split_count)
        # A class that only a directory's test subset has is often too small for an episode.
        return [split | {"episodes": class_ids} for split in splits] if self.directory else splits

    def with_known_classes(self, num_known: int, known: str = "") -> Self:
        """Apply DATASET.NUM_KNOWN (0: the default, -1: all classes) or DATASET.KNOWN."""
        if num_known and known:
            raise UTLError(
                f"DATASET.KNOWN ({known}) and DATASET.NUM_KNOWN ({num_known}) are mutually "
                "exclusive. Pass one."
            )
        if known.lower() == BASE_CLASSES:
            return replace(self, known=BASE_CLASSES)
        if known:
            return replace(self, known=os.path.abspath(os.path.expanduser(known)))
        if not num_known:
            return self
        class_count = resolve_num_known(
            num_known, len(self._get_trainable_classes()), self.base_name
        )
        variant = replace(self, num_known=class_count)
        default_splits = [set(split["known"]) for split in self.splits]
        variant_splits = [set(split["known"]) for split in variant.splits]
        return self if variant_splits == default_splits else variant

    def with_outliers(self, paths: Iterable[str | Path]) -> Self:
        """Add each directory or image list as one more set of unknown test images."""
        return replace(self, outliers=(*self.outliers, *map(resolve_outlier_path, paths)))

    def _get_trainable_classes(self) -> list[str]:
        """Return the ids from which seeded splits sample the known classes."""
        if isinstance(self.reader, ImageFolderReader | CheckoutDatasetReader):
            return self.reader.classes
        if not self.classes_file:
            raise UTLError(f"{self.name} has fixed known classes. Remove DATASET.NUM_KNOWN.")
        return sorted(category.id for category in read_categories(self.classes_file))

    def read_dataset(self, root: str | Path) -> ImageDataset:
        """Read the data set under `root`, downloading it if it is missing and has a public URL."""
        return self.reader(resolve_data_root(root))

    def choose_splits(self, requested: Sequence[int] = ()) -> list[int]:
        """Validate and deduplicate the `requested` split indices. The default is all splits."""
        valid_splits = range(1 if self.known else len(self.splits))
        for split in requested:
            if split not in valid_splits:
                raise make_choice_error(f"split of {self.name}", split, map(str, valid_splits))
        return list(dict.fromkeys(requested or valid_splits))

    def make_tasks(
        self,
        root: str | Path,
        splits: Sequence[int],
        shots: Sequence[int],
        seeds: Sequence[int],
        seed_per_split: bool = False,
    ) -> list[Task]:
        """Return a task for each combination of shot count, seed and split."""
        dataset = self.read_dataset(root)
        reserved_names = [*dataset.outliers, *(category.id for category in dataset.categories)]
        outlier_sets = read_outliers(self.outliers, reserved_names)
        class_splits = [make_known_split(self.known, dataset)] if self.known else self.splits
        tasks = []
        for shot_count, seed, split in product(shots, dict.fromkeys(seeds), splits):
            known = class_splits[split]["known"]
            unknown = class_splits[split].get("unknown")
            task_seed = seed + SEED_STRIDE * split if seed_per_split else seed
            task = make_task(
                self.name, dataset, known, unknown, split=split, shots=shot_count, seed=task_seed
            )
            task = replace(task, split_count=len(class_splits))
            if self.known:  # two class lists with the same file name must not share a run
                task = replace(
                    task,
                    dataset_fingerprint=hash_json([task.dataset_fingerprint, [known, unknown]]),
                )
            tasks.append(task.with_outliers(outlier_sets))
        if not all(task.unknown or task.outliers for task in tasks):
            raise UTLError(
                f"All classes of {self.base_name} are known, so no test image is unknown. Pass "
                "--outliers DIRECTORY (DATASET.OUTLIERS in Dassl), or lower DATASET.NUM_KNOWN."
            )
        return tasks


def resolve_data_root(root: str | Path) -> Path:
    """Return `root` as an absolute path, or data/ in the cache directory if `root` is empty."""
    return Path(root).expanduser().absolute() if root else get_cache_directory() / "data"


def make_checkout_benchmark(name: str, reader: CheckoutDatasetReader) -> Benchmark:
    """No protocol fixes the number of known classes, so the benchmark's name always states it."""
    return Benchmark(
        name, "OpenSplit", reader, num_known=resolve_num_known(0, len(reader.classes), name)
    )


def _read_imagenet200(root: Path) -> ImageDataset:
    return read_imagenet(root, train_wnids=read_splits("imagenet200")[0]["known"])


def _make_openood_benchmark(name: str, dassl_name: str) -> Benchmark:
    reader = OPENOOD_READERS[name]
    return Benchmark(name, dassl_name, reader, reader.splits_file)


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("digits", "OpenDigits", read_digits, classes_file="digits"),
        Benchmark("clothing", "OpenClothing", read_clothing, classes_file="clothing"),
        Benchmark("cifar10", "OpenCIFAR10", cifar.read_cifar10, classes_file="cifar10"),
        Benchmark("cifar10+10", "OpenCIFAR10Plus10", cifar.read_cifar_plus),
        Benchmark("cifar10+50", "OpenCIFAR10Plus50", cifar.read_cifar_plus),
        Benchmark("cifar100", "OpenCIFAR100", cifar.read_cifar100, classes_file="cifar100"),
        Benchmark(
            "tinyimagenet", "OpenTinyImageNet", read_tiny_imagenet, classes_file="tinyimagenet"
        ),
        Benchmark("tinyimagenet-hard", "OpenTinyImageNetHard", read_tiny_imagenet),
        Benchmark("miniimagenet", "OpenMiniImageNet", ImageNetSubsetReader("mini")),
        Benchmark("tieredimagenet", "OpenTieredImageNet", ImageNetSubsetReader("tiered")),
        Benchmark("imagenet200", "OpenImageNet200", _read_imagenet200),
        Benchmark("inaturalist", "OpenINaturalist", read_inaturalist),
        Benchmark("imagenet-easy", "OpenImageNetEasy", SemanticShiftReader("easy"), "imagenet1k"),
        Benchmark("imagenet-hard", "OpenImageNetHard", SemanticShiftReader("hard"), "imagenet1k"),
        Benchmark("imagenet-lt", "OpenImageNetLT", read_long_tailed, "imagenet1k"),
        Benchmark("imagenet-ood", "OpenImageNetOOD", read_imagenet_ood, "imagenet1k", "imagenet1k"),
        Benchmark("places365", "OpenPlaces365", read_places),
        _make_openood_benchmark("openood-cifar10", "OpenOODCIFAR10"),
        _make_openood_benchmark("openood-cifar100", "OpenOODCIFAR100"),
        _make_openood_benchmark("openood-imagenet200", "OpenOODImageNet200"),
        _make_openood_benchmark("openood-imagenet", "OpenOODImageNet"),
    )
}


def get_benchmark(name: str | Path, names: str | Path | None = None) -> Benchmark:
    """Return the entry `name` of `BENCHMARKS`, or a benchmark for the image directory `name`.

    `names` is a file that maps the directory's subdirectories to class names.
    """
    directory = Path(os.path.abspath(os.path.expanduser(name)))
    if isinstance(name, str) and name.lower() in BENCHMARKS:
        if names:
            raise UTLError(
                f"--names applies only to a directory, and {name} is a built-in data set. Remove "
                f"it, or pass the directory as ./{name}."
            )
        if directory.is_dir():
            logger.info("Using the built-in data set %s. For the directory, pass ./%s", name, name)
        return BENCHMARKS[name.lower()]
    if not name or not (directory.is_dir() or is_manifest(directory)):
        choices = [*BENCHMARKS, "or the path of a directory or a manifest"]
        raise make_choice_error("data set", name, choices)
    display_name = get_display_name(directory)
    # A built-in name would bring that benchmark's defaults and published metrics.
    if display_name.lower() in BENCHMARKS:
        display_name += "-folder"
    names_file = Path(names).expanduser().absolute() if names else None
    return Benchmark(
        display_name, IMAGE_FOLDER_DASSL_NAME, ImageFolderReader(directory, names_file)
    )
