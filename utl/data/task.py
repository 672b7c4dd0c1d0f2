"""An image data set, and a task drawn from it: known classes with their shots, and a test set."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.files import RESOURCES, hash_json, read_resource_table
from utl.common.serialization import FileFormat
from utl.images.image_ref import ImageRef, Sample
from utl.metrics import UNKNOWN
from utl.vocabulary.word_filter import Category

SPLITS_FORMAT = FileFormat("splits")
ALL_SHOTS = -1  # as in Dassl's DATASET.NUM_SHOTS

ImagesByClass = Mapping[str, Sequence[ImageRef]]

logger = logging.getLogger(__name__)


def read_categories(name: str) -> list[Category]:
    """Return the classes in utl/resources/classes/`name`.tsv."""
    return [Category(**row) for row in read_resource_table(f"classes/{name}.tsv")]


def read_splits(name: str) -> list[dict[str, list[str]]]:
    """Return the splits in utl/resources/splits/`name`.json.

    Each maps "known" to class ids. "unknown" defaults to all other classes, and "episodes", the
    classes from which episodes are sampled, to all classes.
    """
    return list(SPLITS_FORMAT.read_json(RESOURCES / "splits" / f"{name}.json")["splits"])


def compute_keys(images: Iterable[ImageRef]) -> None:
    """Set the content hash of each image, from the file hash cache where possible."""
    from utl.cache.file_hashes import (
        hash_images,  # imports PyTorch, which selecting a data set must not
    )

    hash_images(images)


def get_keys_by_class(images_by_class: ImagesByClass) -> dict[str, list[str]]:
    """Return the sorted content hashes of each class."""
    compute_keys(image for images in images_by_class.values() for image in images)
    return {name: sorted(image.key for image in images) for name, images in images_by_class.items()}


@dataclass(frozen=True)
class ImageDataset:
    """The training and test images of a data set, by class id."""

    categories: Sequence[Category]
    train: ImagesByClass
    test: ImagesByClass
    long_tailed: bool = False  # if true, a class with fewer images than shots contributes them all
    outliers: ImagesByClass = field(default_factory=dict)  # its protocol's outlier sets, by name

    def sample_class_shots(self, class_id: str, shot_count: int, seed: int) -> list[ImageRef]:
        """Return `shot_count` training images of the class, or all for `ALL_SHOTS`."""
        images = self.train.get(class_id, [])
        if self.long_tailed and 0 < len(images) < shot_count:
            shot_count = ALL_SHOTS
        return sample_shots(images, class_id, shot_count, seed)

    def get_episode_images(self, class_id: str) -> list[ImageRef]:
        """Return the images of the class from which an episode samples support and queries."""
        return [*self.train.get(class_id, ()), *self.test[class_id]]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that distinguishes variants of a data set, such as a subset or a lossy copy."""
        train_counts = {class_id: len(images) for class_id, images in self.train.items()}
        return hash_json([train_counts, get_keys_by_class(self.test)])


@dataclass(frozen=True)
class Task:
    """One open-set problem: a data set at one split, shot count and seed."""

    dataset: str
    split: int
    seed: int
    shots: int
    known: Sequence[Category]  # in label order
    unknown: Sequence[Category]
    train: Sequence[Sample]
    test: Sequence[Sample]
    dataset_fingerprint: str  # the fingerprint of the data set and of any outlier sets
    test_classes: Sequence[str] = ()  # for each test image, its class id or its outlier set
    outliers: Mapping[str, range] = field(default_factory=dict)  # each set's indices in `test`
    train_pool: ImagesByClass = field(default_factory=dict)  # all training images, of any class
    unlabelled: Sequence[ImageRef] = ()
    track: Mapping[str, object] = field(default_factory=dict)  # the settings behind `unlabelled`
    split_count: int | None = None  # of the data set, if it is known

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.known]

    @property
    def images(self) -> list[ImageRef]:
        return [*(sample.image for sample in (*self.train, *self.test)), *self.unlabelled]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the class names, shots, test images and outlier sets."""
        content: list[object] = [self.class_names]
        for samples in (self.train, self.test):
            content.append(sorted((sample.label, sample.image.key) for sample in samples))
        if self.outliers:
            outlier_sets = {
                name: [self.test[index].image for index in indices]
                for name, indices in self.outliers.items()
            }
            content.append(get_keys_by_class(outlier_sets))
        return hash_json(content)

    def with_outliers(self, outlier_sets: ImagesByClass) -> Self:
        """Append `outlier_sets` to the test set as unknowns, except images of a known class."""
        if not outlier_sets:
            return self
        known_images = [image for image, label in (*self.train, *self.test) if label != UNKNOWN]
        compute_keys(known_images)
        known_keys = {image.key for image in known_images}
        dataset_fingerprint = hash_json([self.dataset_fingerprint, get_keys_by_class(outlier_sets)])
        test = list(self.test)
        test_classes = list(self.test_classes)
        index_ranges = dict(self.outliers)
        for set_name, images in outlier_sets.items():
            outliers = _exclude_known_images(set_name, images, known_keys)
            index_ranges[set_name] = range(len(test), len(test) + len(outliers))
            test += [
                Sample(image.with_levels(known_images[0].levels), UNKNOWN) for image in outliers
            ]
            if self.test_classes:
                test_classes += [set_name] * len(outliers)
        return replace(
            self,
            test=test,
            test_classes=test_classes,
            outliers=index_ranges,
            dataset_fingerprint=dataset_fingerprint,
        )

    def get_shot_file_names(self) -> dict[str, list[str]]:
        """Return the file names of the shots, by class id."""
        file_names: dict[str, list[str]] = {category.id: [] for category in self.known}
        for image, label in self.train:
            file_names[self.known[label].id].append(Path(image.name).name)
        return file_names


def _exclude_known_images(
    set_name: str, images: Sequence[ImageRef], known_keys: set[str]
) -> list[ImageRef]:
    duplicates = [to_printable(image.name) for image in images if image.key in known_keys]
    if len(duplicates) == len(images):
        raise UTLError(
            f"The outlier set '{set_name}' has only images of known classes, such as "
            f"{duplicates[0]}. Pass a directory with images of other classes."
        )
    if duplicates:
        message = "Skipping the outliers that are also images of a known class: %d, such as %s"
        logger.warning(message, len(duplicates), duplicates[0])
    return [image for image in images if image.key not in known_keys]


def sample_shots(
    images: Sequence[ImageRef], class_id: str, shot_count: int, seed: int
) -> list[ImageRef]:
    """Return the first `shot_count` images of a permutation seeded by `class_id` and `seed`."""
    if shot_count != ALL_SHOTS and not 0 < shot_count <= len(images):
        raise UTLError(
            f"Cannot take {shot_count} shots of class '{class_id}', which has {len(images)} "
            f"training images. Pass 1 to {len(images)} shots, or 'all'."
        )
    sorted_images = sorted(images, key=lambda image: (Path(image.name).stem.lower(), image.name))
    order = np.random.RandomState(int(hash_json([class_id, seed], 8), 16)).permutation(len(images))
    if shot_count != ALL_SHOTS:
        order = order[:shot_count]
    return [sorted_images[index] for index in order]


def make_task(
    dataset_name: str,
    dataset: ImageDataset,
    known: Sequence[str],
    unknown: Sequence[str] | None = None,
    *,
    split: int,
    shots: int,
    seed: int,
) -> Task:
    """`known` and `unknown` are class ids. `unknown` defaults to every other class."""
    categories = {category.id: category for category in dataset.categories}
    known_labels = {class_id: label for label, class_id in enumerate(known)}
    if unknown is None:
        unknown = [class_id for class_id in categories if class_id not in known_labels]
    labels = dict.fromkeys(unknown, UNKNOWN) | known_labels
    train = [
        Sample(image, labels[class_id])
        for class_id in known
        for image in dataset.sample_class_shots(class_id, shots, seed)
    ]
    test: list[Sample] = []
    test_classes: list[str] = []
    for class_id, images in dataset.test.items():
        if class_id in labels:
            test += [Sample(image, labels[class_id]) for image in images]
            test_classes += [class_id] * len(images)
    task = Task(
        dataset_name,
        split,
        seed,
        shots,
        known=[categories[class_id] for class_id in known],
        unknown=[categories[class_id] for class_id in unknown],
        train=train,
        test=test,
        dataset_fingerprint=dataset.fingerprint,
        test_classes=test_classes,
        train_pool=dataset.train,
    )
    return task.with_outliers(dataset.outliers)
