"""Sampling the classes and images of episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from utl.common.errors import UTLError
from utl.common.files import hash_json
from utl.data.benchmarks import Benchmark
from utl.data.task import ImageDataset, Task, make_task, sample_shots
from utl.images.image_ref import ImageRef, Sample
from utl.methods.meta_learning import QUERY_COUNT, WAY_COUNT
from utl.metrics import UNKNOWN

MAX_IMAGES_PER_BASE_CLASS = 64
TEST_CLASS_FRACTION = 0.4  # for a benchmark that does not define its base classes
CLASSES_PER_EPISODE = 2 * WAY_COUNT  # known and unknown
MIN_BASE_CLASSES = CLASSES_PER_EPISODE + 1  # SEMAN-G attends to a class outside the episode


def split_base_classes(class_ids: Sequence[str], seed: int) -> tuple[list[str], list[str]]:
    """Return the base classes, and the classes of the test episodes."""
    shuffled = sorted(class_ids, key=lambda class_id: hash_json(["base classes", seed, class_id]))
    test_count = max(CLASSES_PER_EPISODE, round(TEST_CLASS_FRACTION * len(shuffled)))
    return sorted(shuffled[test_count:]), sorted(shuffled[:test_count])


@dataclass(frozen=True)
class EpisodeSampler:
    """Samples support images from a dataset's training set, and queries from its test set.

    If `pooled`, both are sampled from all images of a class. That applies to an image directory,
    and to the classes that a benchmark reserves for episodes.
    """

    dataset: str
    collection: ImageDataset
    classes: Sequence[str]
    shots: int
    seed: int
    pooled: bool
    base_classes: Sequence[str] = ()  # reserved for meta-training, and in no episode

    @classmethod
    def from_benchmark(
        cls, benchmark: Benchmark, root: str, shots: int, seed: int, meta_training: bool = False
    ) -> Self:
        if shots < 1:
            raise UTLError("SHOTS of an episode must be a number, such as 1 or 5, got 'all'.")
        collection = benchmark.read_dataset(root)
        split = benchmark.splits[0]
        pooled = "episodes" in split

        def has_enough_images(class_id: str) -> bool:
            if pooled:
                return len(collection.get_episode_images(class_id)) >= shots + QUERY_COUNT
            train_count = len(collection.train.get(class_id, ()))
            return train_count >= shots and len(collection.test[class_id]) >= QUERY_COUNT

        classes = list(filter(has_enough_images, split.get("episodes") or sorted(collection.test)))
        if len(classes) < CLASSES_PER_EPISODE:
            raise UTLError(
                f"An episode needs {CLASSES_PER_EPISODE} classes with {shots} support and "
                f"{QUERY_COUNT} query images each, but {benchmark.name} has {len(classes)}."
            )
        base_classes: Sequence[str] = ()
        if meta_training and set(split["known"]).isdisjoint(classes):
            base_classes = split["known"]
        elif meta_training:
            base_classes, classes = split_base_classes(classes, seed)
        return cls(benchmark.name, collection, classes, shots, seed, pooled, base_classes)

    def build_base_task(self) -> Task:
        """Return the meta-training task: the base classes with more than `shots` images."""
        class_ids = [
            class_id
            for class_id in self.base_classes
            if len(self.collection.train.get(class_id, ())) > self.shots
        ]
        if len(class_ids) < MIN_BASE_CLASSES:
            raise UTLError(
                f"Meta-training needs {MIN_BASE_CLASSES} base classes with {self.shots + 1} "
                f"training images each, but {self.dataset} has {len(class_ids)}. Use a dataset "
                f"of at least {MIN_BASE_CLASSES + CLASSES_PER_EPISODE} classes, or another method."
            )
        image_count = max(MAX_IMAGES_PER_BASE_CLASS, self.shots + QUERY_COUNT)
        # In a long-tailed dataset, a class with fewer images contributes all of them.
        collection = replace(self.collection, long_tailed=True)
        task = make_task(
            self.dataset, collection, class_ids, split=0, shots=image_count, seed=self.seed
        )
        return replace(task, shots=self.shots, test=[])

    def sample_task(self, index: int) -> Task:
        """Return episode `index`. It depends only on that and `seed`, so all methods share it."""
        episode_seed = int(hash_json(["episode", self.seed, index], 8), 16)
        class_order = np.random.RandomState(episode_seed).permutation(len(self.classes))
        class_ids = [self.classes[position] for position in class_order[:CLASSES_PER_EPISODE]]
        support = []
        queries = []
        for position, class_id in enumerate(class_ids):
            support_images, query_images = self._sample_images(class_id, episode_seed)
            label = position if position < WAY_COUNT else UNKNOWN
            if label != UNKNOWN:
                support += [Sample(image, label) for image in support_images]
            queries += [Sample(image, label) for image in query_images]
        categories = {category.id: category for category in self.collection.categories}
        known = [categories[class_id] for class_id in class_ids[:WAY_COUNT]]
        unknown = [categories[class_id] for class_id in class_ids[WAY_COUNT:]]
        fingerprint = self.collection.fingerprint
        return Task(
            self.dataset,
            index,
            self.seed,
            self.shots,
            known,
            unknown,
            support,
            queries,
            fingerprint,
        )

    def _sample_images(self, class_id: str, seed: int) -> tuple[list[ImageRef], list[ImageRef]]:
        """Return the support images and the query images of a class."""
        collection = self.collection
        if self.pooled:
            images = sample_shots(
                collection.get_episode_images(class_id), class_id, QUERY_COUNT + self.shots, seed
            )
            return images[QUERY_COUNT:], images[:QUERY_COUNT]
        support_images = sample_shots(
            collection.train.get(class_id, ()), class_id, self.shots, seed
        )
        return support_images, sample_shots(collection.test[class_id], class_id, QUERY_COUNT, seed)
