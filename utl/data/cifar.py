"""CIFAR-10 and CIFAR-100, from the official pickles or from directories of images."""

from __future__ import annotations

import codecs
import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from utl.data.directory_layouts import (
    find_directory,
    make_balanced_dataset,
    make_incomplete_error,
    read_class_directories,
)
from utl.data.download import Archive, fetch_archive
from utl.data.task import ImageDataset, ImagesByClass, read_categories
from utl.images.image_ref import ImageRef
from utl.vocabulary.word_filter import Category

_RECONSTRUCT_ARRAY = np.empty(0).__reduce__()[0]


class _ArrayUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays, as an unrestricted pickle can execute arbitrary code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT_ARRAY,
            ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT_ARRAY,
            ("_codecs", "encode"): codecs.encode,
        }
        if (module, name) not in allowed_globals:
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return allowed_globals[module, name]


@dataclass(frozen=True)
class CifarReader:
    class_count: int
    archive: Archive
    train_files: Sequence[str]
    test_file: str
    label_key: str

    def __call__(self, root: Path) -> ImageDataset:
        name = f"cifar{self.class_count}"
        categories = read_categories(name)
        base_directory = find_directory(
            root, name, f"cifar-{self.class_count}", f"cifar-{self.class_count}-dataset"
        )
        # The pickles are preferred, as Dassl's JPEG copies beside them are lossy.
        pickle_directory = find_directory(root, self.archive.directory_name) or (
            base_directory and find_directory(base_directory, self.archive.directory_name)
        )
        if (
            base_directory
            and not pickle_directory
            and find_directory(base_directory, "train", "test")
        ):
            class_ids = _map_directory_names(categories)
            train = read_class_directories(find_directory(base_directory, "train"), class_ids)
            test = read_class_directories(find_directory(base_directory, "test"), class_ids)
            return make_balanced_dataset(base_directory, categories, train, test)
        directory = pickle_directory or fetch_archive(self.archive, root)
        return make_balanced_dataset(
            directory,
            categories,
            self._read_pickles(directory, self.train_files, categories),
            self._read_pickles(directory, [self.test_file], categories),
        )

    def _read_pickles(
        self, directory: Path, files: Sequence[str], categories: Sequence[Category]
    ) -> ImagesByClass:
        images = defaultdict(list)
        for file in files:
            try:
                with (directory / file).open("rb") as stream:
                    batch = _ArrayUnpickler(stream, encoding="latin1").load()
                arrays = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                names = batch.get("filenames") or [f"{file}_{i:05}" for i in range(len(arrays))]
                for name, array, label in zip(names, arrays, batch[self.label_key], strict=True):
                    images[categories[label].id].append(ImageRef(name, array))
            except (OSError, EOFError, pickle.UnpicklingError, LookupError, ValueError) as error:
                raise make_incomplete_error(
                    directory, f"{file} cannot be read ({error})"
                ) from error
        return images


def _map_directory_names(categories: Sequence[Category]) -> dict[str, str]:
    """Return the class id for each directory name that a known copy of CIFAR uses."""
    class_ids = {"cra": "crab"}  # misspelt in one revision of the Hugging Face copy
    for label, category in enumerate(categories):
        names = (category.id, category.name, f"{label:03}", f"{label:03}_{category.id}")
        class_ids.update(dict.fromkeys(names, category.id))
    return class_ids


_BASE_URL = "https://www.cs.toronto.edu/~kriz"
read_cifar10 = CifarReader(
    class_count=10,
    archive=Archive(
        f"{_BASE_URL}/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        "cifar-10-batches-py",
    ),
    train_files=[f"data_batch_{number}" for number in range(1, 6)],
    test_file="test_batch",
    label_key="labels",
)
read_cifar100 = CifarReader(
    class_count=100,
    archive=Archive(
        f"{_BASE_URL}/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
    ),
    train_files=["train"],
    test_file="test",
    label_key="fine_labels",
)


def read_cifar_plus(root: Path) -> ImageDataset:
    """Return CIFAR-10's training set with both test sets, whose class ids are disjoint."""
    cifar10 = read_cifar10(root)
    cifar100 = read_cifar100(root)
    return ImageDataset(
        [*cifar10.categories, *cifar100.categories],
        cifar10.train,
        {**cifar10.test, **cifar100.test},
    )
