"""Phone camera images of ten clothing classes: alexeygrigorev/clothing-dataset-small, CC0."""

from __future__ import annotations

from pathlib import Path

from utl.data.directory_layouts import (
    find_directory,
    make_missing_error,
    read_class_directories,
    require_classes,
)
from utl.data.task import ImageDataset, read_categories

DOWNLOAD_INSTRUCTIONS = "Clone https://github.com/alexeygrigorev/clothing-dataset-small"
LAYOUT = ("clothing/{train,test}/dress/*.jpg",)


def read_clothing(root: Path) -> ImageDataset:
    directory = find_directory(root, "clothing", "clothing-dataset-small")
    if not directory:
        raise make_missing_error("The clothing data set", root, DOWNLOAD_INSTRUCTIONS, LAYOUT)
    categories = read_categories("clothing")
    class_ids = {category.id: category.id for category in categories}
    train = read_class_directories(find_directory(directory, "train"), class_ids)
    test = read_class_directories(find_directory(directory, "test"), class_ids)
    require_classes(directory, "training", train, class_ids, LAYOUT)
    require_classes(directory, "test", test, class_ids, LAYOUT)
    return ImageDataset(categories, train, test)
