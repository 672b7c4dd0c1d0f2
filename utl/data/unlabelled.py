"""A task's unlabelled pool: its test images, its unused training images, or a directory's."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import batched
from operator import or_

from utl.common.errors import UTLError
from utl.common.files import hash_json
from utl.data.outliers import read_outliers
from utl.data.task import ALL_SHOTS, Task, compute_keys, sample_shots
from utl.images.image_ref import ImageRef

TEST = "test"
TRAIN = "train"
SOURCE_KEY = "DATASET.UNLABELLED"
COUNT_KEY = "DATASET.NUM_UNLABELLED"
DEFAULT_MAX_COUNT = 2000
DUPLICATE_CHECK_BATCH_SIZE = 512  # each batch is compared with all test images

logger = logging.getLogger(__name__)


def with_unlabelled(task: Task, source: str, max_count: int) -> Task:
    """Return `task` with unlabelled images from `source`: "test", "train", a directory or "".

    `max_count` limits the images that are sampled from "train" or a directory.
    """
    if not source:
        return task
    track: dict[str, object]
    if source.lower() == TEST:
        images = [sample.image for sample in task.test]
        compute_keys(images)
        track = {SOURCE_KEY: TEST}
    else:
        candidates, track = _list_candidates(task, source)
        images = _select_distinct_images(task, candidates, max_count)
        track[COUNT_KEY] = max_count
    if not images:
        raise UTLError(
            f"'{source}' has no image besides the shots, the test images and their duplicates. Use "
            "fewer shots, or pass --unlabelled a directory of other images."
        )
    # Hash order reveals nothing about the classes.
    return replace(task, unlabelled=sorted(images, key=lambda image: image.key), track=track)


def _list_candidates(task: Task, source: str) -> tuple[list[ImageRef], dict[str, object]]:
    """Return the images of `source` in a seeded order, and the settings that identify them."""
    if source.lower() == TRAIN:
        class_ids = sorted(category.id for category in (*task.known, *task.unknown))
        images = [image for class_id in class_ids for image in task.train_pool.get(class_id, ())]
        if not any(task.train_pool.get(category.id) for category in task.unknown):
            logger.warning("No unknown class of %s has training images to sample.", task.dataset)
        return sample_shots(images, SOURCE_KEY, ALL_SHOTS, task.seed), {SOURCE_KEY: TRAIN}
    ((set_name, images),) = read_outliers([source], [TEST, TRAIN]).items()
    images = [image.with_levels(task.train[0].image.levels) for image in images]
    compute_keys(images)
    content_hash = hash_json(sorted(image.key for image in images))
    images.sort(key=lambda image: hash_json([task.seed, image.key]))
    return images, {SOURCE_KEY: set_name, f"{SOURCE_KEY}_SHA256": content_hash}


def _select_distinct_images(
    task: Task, candidates: Sequence[ImageRef], max_count: int
) -> list[ImageRef]:
    """Return the first `max_count` distinct candidates that duplicate no shot or test image."""
    from utl.cache.populate import (  # PyTorch is slow to import
        create_perceptual_hash_field,
        populate_fields_or_raise,
    )
    from utl.images.duplicates import match_duplicates

    hash_field = create_perceptual_hash_field()
    test_images_by_class = defaultdict(list)
    for sample, class_id in zip(task.test, task.test_classes, strict=True):
        test_images_by_class[class_id].append(sample.image)
    populate_fields_or_raise([sample.image for sample in task.test], [hash_field])
    compute_keys(sample.image for sample in task.train)
    used_keys = {sample.image.key for sample in (*task.train, *task.test)}
    selected: list[ImageRef] = []
    for batch in batched(candidates, DUPLICATE_CHECK_BATCH_SIZE):
        if len(selected) >= max_count:
            break
        populate_fields_or_raise(batch, [hash_field])
        hashes = hash_field.read(batch)
        masks = (
            match_duplicates(hashes, hash_field.read(images))
            for images in test_images_by_class.values()
        )
        for image, is_duplicate in zip(batch, reduce(or_, masks).tolist(), strict=True):
            if not is_duplicate and image.key not in used_keys:
                used_keys.add(image.key)
                selected.append(image)
    return selected[:max_count]
