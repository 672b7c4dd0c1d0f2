"""A user's data set: a manifest, or class directories, optionally below train/ and test/."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

from utl.common.errors import UTLError, raise_if_errors
from utl.common.escaping import to_printable
from utl.common.files import hash_json
from utl.data.class_names import NameIndex, resolve_class_names
from utl.data.manifest import YOLO_SUFFIXES, read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL, ImageRecord, split_records
from utl.data.sources import resolve_source
from utl.data.task import ImageDataset, ImagesByClass, get_keys_by_class
from utl.images.bit_depth import IntensityRange
from utl.images.class_directories import find_subsets, list_class_directories, read_classes
from utl.images.image_ref import ImageRef, compute_shared_range
from utl.vocabulary.word_filter import Category

if TYPE_CHECKING:
    from torch import Tensor

TEST_FRACTION = 0.2  # of each class, if the directory has no test subset

type Subset = dict[str, list[ImageRef]]  # images by class id
type HashLookup = Callable[[Sequence[ImageRef]], Tensor]  # perceptual hashes [images, bytes]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFolderDataset(ImageDataset):
    distinct_images: ImagesByClass = field(default_factory=dict)  # one per duplicate cluster

    def get_episode_images(self, class_id: str) -> list[ImageRef]:
        return list(self.distinct_images[class_id])

    @cached_property
    def fingerprint(self) -> str:
        """Also covers class names and training images, as a directory name identifies nothing."""
        keys = [get_keys_by_class(self.train), get_keys_by_class(self.test)]
        return hash_json([self.categories, *keys])


@dataclass(frozen=True)
class ImageFolderReader:
    directory: Path  # or a manifest
    names_file: Path | None = None

    def __call__(self, _root: Path) -> ImageDataset:
        return self._dataset

    @property
    def classes(self) -> list[str]:
        """The sorted ids of the classes with training images. Any other class is always unknown."""
        train, _ = self._subsets
        return sorted(train)

    @cached_property
    def _subsets(self) -> tuple[Subset, Subset]:
        """The training and test images as stored. The latter is empty without a test subset."""
        if (source := resolve_source(self.directory)).is_file():
            return _read_manifest_subsets(source)
        directories = find_subsets(self.directory)
        if directories and "train" not in directories:
            raise UTLError(
                f"{self.directory} has no train/ beside {next(iter(directories.values())).name}/. "
                "Add it, or pass a directory with one subdirectory per class."
            )
        train_directory = directories.pop("train", self.directory)
        train = _read_subset(train_directory)
        if len(train) < 2:
            raise UTLError(
                f"{train_directory} has only one class, '{min(train)}'. Pass a directory with one "
                f"subdirectory per class, such as {train_directory / min(train)} if it has those."
            )
        if not directories:
            return train, {}
        # A competition's test/ has no labels, in which case val/ is the test set.
        candidates = [directories[name] for name in ("test", "val") if name in directories]
        test_directory = next(filter(_has_labels, candidates), None)
        if test_directory is None:
            raise UTLError(
                f"{max(directories.values())} has no class subdirectories. Sort its images by "
                f"class, or pass {train_directory} to hold out test images from that."
            )
        for unused_directory in set(directories.values()) - {test_directory}:
            logger.info("Testing on %s, and skipping %s", test_directory, unused_directory)
        return train, _match_classes(train, _read_subset(test_directory), test_directory)

    @cached_property
    def _dataset(self) -> ImageDataset:
        train, test = self._subsets
        class_ids = sorted({*train, *test})
        class_names = [
            name.replace("_", " ") for name in resolve_class_names(class_ids, self.names_file)
        ]
        levels = compute_shared_range([image for images in train.values() for image in images])
        train = _apply_intensity_range(train, levels)
        test = _apply_intensity_range(test, levels)
        all_images = {name: [*train.get(name, ()), *test.get(name, ())] for name in class_ids}
        get_hashes = _compute_hashes(all_images)
        if not test:
            train, test = _split_train_test(train, get_hashes)
        test = _exclude_train_duplicates(
            train, {name: test[name] for name in class_ids}, get_hashes
        )
        distinct_images = {
            class_id: [cluster[0] for cluster in _cluster_images(images, get_hashes)]
            for class_id, images in all_images.items()
        }
        categories = list(map(Category, class_ids, class_names))
        return ImageFolderDataset(categories, train, test, distinct_images=distinct_images)


def _read_manifest_subsets(file: Path) -> tuple[Subset, Subset]:
    """YOLO declares its subsets. Other manifests hold out whole frames and groups."""
    train_records = read_manifest(file, subset="train")
    if file.suffix.lower() in YOLO_SUFFIXES:
        test_records = read_manifest(file)
    else:
        train_records, test_records = split_records(train_records, TEST_FRACTION)
    train = _group_by_label(train_records)
    if len(train) < 2:
        raise UTLError(f"{file} has {len(train)} class to train on. Expected 2.")
    return train, _match_classes(train, _group_by_label(test_records), file)


def _has_labels(directory: Path) -> bool:
    return bool(list_class_directories(directory)) or resolve_source(directory).is_file()


def _group_by_label(records: Sequence[ImageRecord]) -> Subset:
    subset: Subset = defaultdict(list)
    for record in records:
        if record.label not in (REJECT_LABEL, UNLABELLED_LABEL):
            subset[record.label].append(record.image)
    return dict(subset)


def _read_subset(directory: Path) -> Subset:
    """Return the images by class. Raise if a class directory is empty."""
    if (source := resolve_source(directory)).is_file():
        return _group_by_label(read_manifest(source))
    subset = read_classes(directory)
    # `utl bench .` writes its runs to output/, beside the class directories.
    if subset.get("output") == []:
        del subset["output"]
    empty_directories = [directory / name for name, images in subset.items() if not images]
    raise_if_errors(
        empty_directories, "These directories have no images. Add images, or remove them:"
    )
    return subset


def _apply_intensity_range(subset: Subset, levels: IntensityRange | None) -> Subset:
    return {name: [image.with_levels(levels) for image in subset[name]] for name in subset}


def _match_classes(train: Subset, test: Subset, test_directory: Path) -> Subset:
    """Return `test` keyed by the class ids of `train`, whose spelling may differ."""
    class_ids = list(train)
    lookup = NameIndex(class_ids)
    matched: Subset = defaultdict(list)
    for name, images in test.items():
        index = lookup.find_index(name)
        matched[name if index is None else class_ids[index]] += images
    if untested_ids := [class_id for class_id in train if class_id not in matched]:
        message = f"{test_directory} has no images of the class '{untested_ids[0]}'. Add some."
        if test_only_ids := [class_id for class_id in matched if class_id not in train]:
            message += f" If one of these is its directory, rename it: {', '.join(test_only_ids)}"
        raise UTLError(message)
    return dict(matched)


def _compute_hashes(subset: Subset) -> HashLookup:
    """Cache the perceptual hashes of all images, and return the function that looks them up."""
    from utl.cache.populate import (  # PyTorch is slow to import
        create_perceptual_hash_field,
        populate_fields_or_raise,
    )

    hash_field = create_perceptual_hash_field()
    populate_fields_or_raise(
        [image for images in subset.values() for image in images], [hash_field]
    )
    return hash_field.read


def _sort_by_key(images: Sequence[ImageRef]) -> list[ImageRef]:
    return sorted(images, key=lambda image: image.key)


def _cluster_images(
    images: list[ImageRef], get_hashes: HashLookup, high_recall: bool = False
) -> list[list[ImageRef]]:
    """Return the duplicate clusters of one class, independently of file names."""
    from utl.images.duplicates import cluster_duplicates

    sorted_images = _sort_by_key(images)
    cluster_ids = cluster_duplicates(get_hashes(sorted_images), None, high_recall)
    clusters = defaultdict(list)
    for cluster_id, image in zip(cluster_ids.tolist(), sorted_images, strict=True):
        clusters[cluster_id].append(image)
    return list(clusters.values())


def _split_train_test(subset: Subset, get_hashes: HashLookup) -> tuple[Subset, Subset]:
    test = {
        class_id: _sample_test_images(_cluster_images(images, get_hashes, high_recall=True))
        for class_id, images in subset.items()
    }
    test_images = {image for images in test.values() for image in images}
    train = {
        class_id: [image for image in images if image not in test_images]
        for class_id, images in subset.items()
    }
    return train, test


def _sample_test_images(clusters: list[list[ImageRef]]) -> list[ImageRef]:
    """Return about `TEST_FRACTION` of a class as complete clusters, seeded by image content."""
    if len(clusters) < 2:
        raise UTLError(
            f"The class of {clusters[0][0].name} has only that image and its duplicates, so none "
            "can be held out for testing. Add other images, or remove its directory."
        )
    target_count = round(TEST_FRACTION * sum(map(len, clusters)))
    shuffled = sorted(clusters, key=lambda cluster: hash_json(["held out", cluster[0].key]))
    test_images: list[ImageRef] = []
    for cluster in shuffled:
        if len(test_images) + len(cluster) <= target_count:
            test_images += cluster
    smallest_cluster = min(shuffled, key=len)
    return sorted(test_images or smallest_cluster, key=lambda image: image.name)


def _exclude_train_duplicates(train: Subset, test: Subset, get_hashes: HashLookup) -> Subset:
    """Return `test` without exact duplicates of `train`, or near-duplicates within a class."""
    from utl.images.duplicates import match_duplicates

    leaked_keys = {image.key for images in train.values() for image in images}
    for class_id, train_images in train.items():
        mask = match_duplicates(get_hashes(test[class_id]), get_hashes(_sort_by_key(train_images)))
        leaked_keys.update(image.key for image in compress(test[class_id], mask.tolist()))
    clean_test = {
        class_id: [image for image in images if image.key not in leaked_keys]
        for class_id, images in test.items()
    }
    for class_id, images in clean_test.items():
        if not images:
            raise UTLError(
                f"Every test image of '{class_id}', such as {test[class_id][0].name}, is a "
                "duplicate of a training image. Add other test images."
            )
    leaked = [
        image.name for images in test.values() for image in images if image.key in leaked_keys
    ]
    if leaked:
        message = "Skipping the test images that duplicate training images: %d, such as %s"
        logger.warning(message, len(leaked), to_printable(", ".join(leaked[:3])))
    return clean_test
