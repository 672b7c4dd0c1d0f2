"""miniImageNet and tieredImageNet: from ImageNet itself, or else from a prebuilt copy."""

from __future__ import annotations

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from utl.data import imagenet
from utl.data.directory_layouts import (
    find_directory,
    make_missing_error,
    read_class_directories,
    require_classes,
)
from utl.data.task import ImageDataset, read_categories, read_splits
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef

SUBSETS = ("train", "val", "test")
TEST_DIVISOR = 12  # holds out 50 of miniImageNet's 600 images per class, as in ImageNet's val
DOWNLOAD_INSTRUCTIONS = (
    f"{imagenet.DOWNLOAD_INSTRUCTIONS}, or download the image files that are linked under "
    '"Dataset" at https://github.com/icoz69/DeepEMD. Pickled copies are not supported'
)


@dataclass(frozen=True)
class ImageNetSubsetReader:
    prefix: str  # "mini" or "tiered"

    def __call__(self, root: Path) -> ImageDataset:
        (split,) = read_splits(f"{self.prefix}imagenet")
        wnids = [*split["known"], *split["unknown"]]
        if imagenet.find_imagenet(root):  # preferred, as the copies are often only 84 pixels wide
            return imagenet.read_imagenet(root, wnids, split["known"])

        layout = [
            f"{self.prefix}_imagenet/{{train,val,test}}/<wnid>/*.jpg",
            f"or {self.prefix}imagenet/images/*.jpg with split/{{train,val,test}}.csv",
        ]
        names = [f"{self.prefix}{separator}imagenet" for separator in ("-", "_", "")]
        directory = find_directory(root, *names)
        if not directory:
            layout = [*imagenet.LAYOUT, "or", *layout]
            raise make_missing_error(f"{self.prefix}ImageNet", root, DOWNLOAD_INSTRUCTIONS, layout)
        images = _read_csv_layout(directory)
        class_ids = {wnid: wnid for wnid in wnids}
        for subset in SUBSETS:
            subset_images = read_class_directories(find_directory(directory, subset), class_ids)
            for wnid in subset_images:
                images[wnid] += subset_images[wnid]
        require_classes(directory, "usable", images, wnids, layout)

        # The copies are split by class, which leaves a known class no test images.
        train = {}
        test = {}
        for wnid in wnids:
            sorted_images = sorted(images[wnid], key=lambda image: Path(image.name).name)
            test_count = max(1, len(sorted_images) // TEST_DIVISOR)
            train[wnid] = sorted_images[:-test_count]
            test[wnid] = sorted_images[-test_count:]
        categories = [category for category in read_categories("imagenet1k") if category.id in test]
        return ImageDataset(categories, train, test)


def _read_csv_layout(directory: Path) -> dict[str, list[ImageRef]]:
    """Read images/ by the `filename,label` rows of {train,val,test}.csv, beside it or in split/."""
    images: dict[str, list[ImageRef]] = defaultdict(list)
    image_directory = find_directory(directory, "images")
    if not image_directory:
        return images
    files = {Path(image.name).name.lower(): image for image in list_images(image_directory)}
    for subset in SUBSETS:
        candidates = (directory / f"{subset}.csv", directory / "split" / f"{subset}.csv")
        path = next(filter(Path.is_file, candidates), None)
        if path is None:
            continue
        lines = path.read_text(encoding="utf-8-sig", errors="replace").lower().splitlines()
        for file_name, wnid in (row[:2] for row in csv.reader(lines) if len(row) > 1):
            if file_name not in ("filename", ""):  # a missing file is reported when it is read
                image = files.get(file_name) or ImageRef(f"{image_directory}/{file_name}")
                images[wnid.strip()].append(image)
    return images
