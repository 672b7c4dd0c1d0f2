"""Tiny-ImageNet, official or with class directories. Its labelled `val` subset is the test set."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from utl.data.directory_layouts import (
    find_directory,
    make_balanced_dataset,
    make_incomplete_error,
    read_class_directories,
    read_fields,
)
from utl.data.download import Archive, fetch_archive
from utl.data.task import ImageDataset, ImagesByClass, read_categories
from utl.images.file_discovery import list_images

ARCHIVE = Archive(
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    "90528d7ca1a48142e341f4ef8d21d0de",
    "tiny-imagenet-200",
)


def read_tiny_imagenet(root: Path) -> ImageDataset:
    directory = find_directory(root, ARCHIVE.directory_name) or fetch_archive(ARCHIVE, root)
    categories = read_categories("tinyimagenet")
    class_ids = {category.id: category.id for category in categories}
    val = find_directory(directory, "val", "valid")
    if not val:
        raise make_incomplete_error(directory, "it has no val/ directory")
    test = (
        read_class_directories(val, class_ids)
        or read_class_directories(find_directory(val, "images"), class_ids)
        or _read_annotated_val(directory, val / "val_annotations.txt")
    )
    train = read_class_directories(find_directory(directory, "train"), class_ids)
    return make_balanced_dataset(directory, categories, train, test)


def _read_annotated_val(directory: Path, annotations: Path) -> ImagesByClass:
    if not annotations.is_file():
        raise make_incomplete_error(directory, f"{annotations.name} is missing")
    labels = {row[0].lower(): row[1].lower() for row in read_fields(annotations) if len(row) > 1}
    images = defaultdict(list)
    for image in list_images(annotations.parent):
        name = Path(image.name).name
        if name.lower() not in labels:
            raise make_incomplete_error(directory, f"{annotations.name} has no line for {name}")
        images[labels.pop(name.lower())].append(image)
    if labels:
        raise make_incomplete_error(
            directory, f"{len(labels)} val images are missing, such as {min(labels)}"
        )
    return images
