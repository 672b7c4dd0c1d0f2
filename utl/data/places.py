"""Places365-Standard, official or in the "easy format". Its `val` subset is the test set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from utl.data.directory_layouts import (
    find_directory,
    find_file,
    make_incomplete_error,
    make_missing_error,
    read_class_directories,
    read_fields,
    require_classes,
)
from utl.data.task import ImageDataset, ImagesByClass, read_categories, read_splits
from utl.images.image_ref import ImageRef

DOWNLOAD_INSTRUCTIONS = (
    "From http://data.csail.mit.edu/places/places365/, download train_256_places365standard.tar, "
    "val_256.tar and filelist_places365-standard.tar"
)
LAYOUT = (
    "places365/data_256/a/airfield/00000001.jpg",
    "places365/val_256/Places365_val_00000001.jpg",
    "places365/{places365_train_standard,places365_val}.txt",
    "or places365/{train,val}/apartment_building-outdoor/*.jpg",
)


def read_places(root: Path) -> ImageDataset:
    base_directory = find_directory(root, "places365", "places365_standard")
    if not base_directory:
        raise make_missing_error("Places365", root, DOWNLOAD_INSTRUCTIONS, LAYOUT)
    directory = find_directory(base_directory, "places365_standard") or base_directory
    categories = read_categories("places365")
    class_ids = [category.id for category in categories]  # such as /a/apartment_building/outdoor
    if train_directory := find_directory(directory, "data_256", "data_256_standard"):
        train = _read_index_file(
            directory, train_directory, "places365_train_standard.txt", class_ids
        )
        test = _read_index_file(
            directory, find_directory(directory, "val_256"), "places365_val.txt", class_ids
        )
    else:
        ids_by_name = {"-".join(class_id.split("/")[2:]): class_id for class_id in class_ids}
        train = read_class_directories(find_directory(directory, "train"), ids_by_name)
        test = read_class_directories(find_directory(directory, "val"), ids_by_name)
    require_classes(directory, "training", train, read_splits("places365")[0]["known"], LAYOUT)
    require_classes(directory, "val", test, class_ids, LAYOUT)
    return ImageDataset(categories, train, {class_id: test[class_id] for class_id in class_ids})


def _read_index_file(
    directory: Path, image_directory: Path | None, name: str, class_ids: Sequence[str]
) -> ImagesByClass:
    """Label images by the index file `name`, as a category's directory may contain others."""
    index_file = find_file(directory, name)
    images = defaultdict(list)
    if not index_file or not image_directory:
        raise make_incomplete_error(
            directory, f"{name} or the directory of its images is missing", LAYOUT
        )
    for row in read_fields(index_file):
        if len(row) != 2 or not row[1].isdecimal() or int(row[1]) >= len(class_ids):
            raise make_incomplete_error(
                directory, f"'{' '.join(row)}' in {name} is not a path and a label", LAYOUT
            )
        images[class_ids[int(row[1])]].append(ImageRef(f"{image_directory}/{row[0].lstrip('/')}"))
    return dict(images)
