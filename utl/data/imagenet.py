"""ImageNet-1k in its common layouts. Its `val` subset is the test set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from utl.common.files import read_resource_table
from utl.data.directory_layouts import (
    find_directory,
    make_incomplete_error,
    make_missing_error,
    read_class_directories,
    require_classes,
)
from utl.data.task import ImageDataset, ImagesByClass, read_categories
from utl.images.file_discovery import list_images

DOWNLOAD_INSTRUCTIONS = (
    "Register at https://image-net.org, and download ILSVRC2012_img_train.tar and "
    "ILSVRC2012_img_val.tar"
)
LAYOUT = (
    "imagenet/train/n01440764/n01440764_18.JPEG",
    "imagenet/val/ILSVRC2012_val_00000001.JPEG   (or one subdirectory per class)",
)


def find_imagenet(root: Path) -> Path | None:
    """Return the parent of train/ and val/, in the plain layout, CoOp's or Kaggle's."""
    base_directory = (
        find_directory(root, "imagenet", "imagenet-1k", "imagenet1k", "ilsvrc2012") or root
    )
    kaggle_directory = find_directory(base_directory, "ilsvrc/data/cls-loc")
    if base_directory == root:
        return kaggle_directory
    return kaggle_directory or find_directory(base_directory, "images") or base_directory


def read_imagenet(
    root: Path, wnids: Sequence[str] = (), train_wnids: Sequence[str] = ()
) -> ImageDataset:
    """Read the classes `wnids`, of which `train_wnids` need training images (default: all)."""
    directory = find_imagenet(root)
    if not directory:
        raise make_missing_error("ImageNet", root, DOWNLOAD_INSTRUCTIONS, LAYOUT)
    selected_wnids = set(wnids)
    categories = [
        category
        for category in read_categories("imagenet1k")
        if not selected_wnids or category.id in selected_wnids
    ]
    class_ids = {category.id: category.id for category in categories}
    val = find_directory(directory, "val")
    train = read_class_directories(find_directory(directory, "train"), class_ids)
    test = read_class_directories(val, class_ids) or _read_flat_val(directory, val)
    require_classes(directory, "training", train, train_wnids or class_ids, LAYOUT)
    require_classes(directory, "val", test, class_ids, LAYOUT)
    return ImageDataset(categories, train, {wnid: test[wnid] for wnid in class_ids})


def read_image_numbers(table: str) -> dict[str, set[int]]:
    """Return the file numbers by WordNet id, from utl/resources/images/`table`.tsv."""
    rows = read_resource_table(f"images/{table}.tsv")
    return {row["wnid"]: set(map(int, row["numbers"].split())) for row in rows}


def parse_file_number(path: str) -> int | None:
    """Return the number at the end of the file name: 18 for `n01440764_18.JPEG`."""
    digits = Path(path).stem.rpartition("_")[2]
    return int(digits) if digits.isdecimal() else None


def _read_flat_val(directory: Path, val: Path | None) -> ImagesByClass:
    """Group the images of a val/ without subdirectories by their official labels."""
    wnids_by_number = {
        number: wnid
        for wnid, numbers in read_image_numbers("imagenet1k_val").items()
        for number in numbers
    }
    images = defaultdict(list)
    for image in list_images(val) if val else ():
        number = parse_file_number(image.name)
        if number not in wnids_by_number:
            raise make_incomplete_error(
                directory, f"{image.name} is not the file name of a val image", LAYOUT
            )
        images[wnids_by_number[number]].append(image)
    return images
