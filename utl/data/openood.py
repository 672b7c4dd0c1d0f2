"""The benchmarks of OpenOOD 1.5 (Zhang et al., 2023), read from its image lists.

All classes are known, and the outlier sets form a near and a far group. The `val_` lists and the
covariate-shifted sets of the full-spectrum benchmarks are not read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from utl.common.errors import UTLError
from utl.data.directory_layouts import (
    find_directory,
    find_file,
    make_incomplete_error,
    make_missing_error,
    require_classes,
)
from utl.data.image_lists import LISTS_DIRECTORY, read_image_list
from utl.data.task import ImageDataset, ImagesByClass, read_categories, read_splits

DOWNLOAD_INSTRUCTIONS = (
    "Download the images and their lists with scripts/download/download.py of "
    "https://github.com/Jingkang50/OpenOOD"
)
LAYOUT = (
    "benchmark_imglist/{cifar10,cifar100,imagenet200,imagenet}/{train,test}_*.txt",
    "images_classic/{cifar10,cifar100,tin,mnist,svhn,texture,places365}/",
    "images_largescale/{imagenet_1k,ssb_hard,ninco,inaturalist,openimage_o}/",
    "or these three directories in openood/ or OpenOOD/data/",
)
CIFAR_FAR_SETS = ("mnist", "svhn", "texture", "places365")
IMAGENET_GROUPS = {
    "near": ("ssb_hard", "ninco"),
    "far": ("inaturalist", "textures", "openimage_o"),
}


@dataclass(frozen=True, eq=False)
class OpenOODReader:
    name: str  # OpenOOD's name of the benchmark
    classes_file: str  # a stem in resources/classes
    splits_file: str  # a stem in resources/splits. A list's label indexes its known classes
    outlier_groups: Mapping[str, Sequence[str]]  # set names, by group name

    def __call__(self, root: Path) -> ImageDataset:
        parents = ("", "openood/", "openood/data/")
        directory = find_directory(
            root, *(f"{parent}{LISTS_DIRECTORY}/{self.name}" for parent in parents)
        )
        if not directory:
            raise make_missing_error(f"OpenOOD's {self.name}", root, DOWNLOAD_INSTRUCTIONS, LAYOUT)
        class_ids = read_splits(self.splits_file)[0]["known"]
        categories = {category.id: category for category in read_categories(self.classes_file)}
        outlier_sets = {
            name: [entry.image for entry in read_image_list(_find_list(directory, "test", name))]
            for name in chain(*self.outlier_groups.values())
        }
        return ImageDataset(
            [categories[class_id] for class_id in class_ids],
            train=self._read_subset(directory, "train", class_ids),
            test=self._read_subset(directory, "test", class_ids),
            outliers=outlier_sets,
        )

    def _read_subset(self, directory: Path, subset: str, class_ids: Sequence[str]) -> ImagesByClass:
        list_file = _find_list(directory, subset, self.name)
        images = defaultdict(list)
        for line_number, image, label in read_image_list(list_file):
            if not 0 <= label < len(class_ids):
                raise UTLError(
                    f"Line {line_number} of {list_file}: expected a label from 0 to "
                    f"{len(class_ids) - 1}, got {label}."
                )
            images[class_ids[label]].append(image)
        require_classes(directory, subset, images, class_ids, LAYOUT)
        return {class_id: images[class_id] for class_id in class_ids}


def _find_list(directory: Path, subset: str, set_name: str) -> Path:
    file_name = f"{subset}_{set_name}.txt"
    if list_file := find_file(directory, file_name):
        return list_file
    raise make_incomplete_error(directory, f"it has no {file_name}", LAYOUT)


OPENOOD_READERS = {
    "openood-cifar10": OpenOODReader(
        "cifar10",
        classes_file="cifar10",
        splits_file="openood-cifar10",
        outlier_groups={"near": ("cifar100", "tin"), "far": CIFAR_FAR_SETS},
    ),
    "openood-cifar100": OpenOODReader(
        "cifar100",
        classes_file="cifar100",
        splits_file="openood-cifar100",
        outlier_groups={"near": ("cifar10", "tin"), "far": CIFAR_FAR_SETS},
    ),
    "openood-imagenet200": OpenOODReader(
        "imagenet200",
        classes_file="imagenet1k",
        splits_file="openood-imagenet200",
        outlier_groups=IMAGENET_GROUPS,
    ),
    "openood-imagenet": OpenOODReader(
        "imagenet",
        classes_file="imagenet1k",
        splits_file="imagenet1k",
        outlier_groups=IMAGENET_GROUPS,
    ),
}
