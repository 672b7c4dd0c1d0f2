"""The 8 x 8 handwritten digits bundled with scikit-learn."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from utl.data.task import ImageDataset, read_categories
from utl.images.image_ref import ImageRef

TEST_IMAGES_PER_CLASS = 20  # few, so that a first run on a CPU is short


def read_digits(_root: Path) -> ImageDataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    gray = np.round(digits.images * 255 / 16).astype(np.uint8)
    arrays = np.repeat(gray[..., None], 3, axis=-1)
    categories = read_categories("digits")
    train = {}
    test = {}
    for label, category in enumerate(categories):
        indices = np.flatnonzero(digits.target == label)
        images = [ImageRef(f"digit_{index:04}", arrays[index]) for index in indices]
        train[category.id] = images[:-TEST_IMAGES_PER_CLASS]
        test[category.id] = images[-TEST_IMAGES_PER_CLASS:]
    return ImageDataset(categories, train, test)
