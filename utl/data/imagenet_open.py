"""All of ImageNet-1k as known, against unknown classes from ImageNet-21K or ILSVRC2010."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from utl.common.files import read_resource_table
from utl.data import imagenet
from utl.data.directory_layouts import (
    find_directory,
    find_file,
    make_incomplete_error,
    make_missing_error,
    read_class_directories,
    read_fields,
    require_classes,
)
from utl.data.task import ImageDataset
from utl.images.file_discovery import list_images
from utl.vocabulary.word_filter import Category
from utl.vocabulary.wordnet import load_nouns

SEMANTIC_SHIFT_LAYOUT = (
    "imagenet21k_val/n00005787/*.JPEG   (ImageNet-21K-P, winter21)",
    "or winter21_whole/n00005787/n00005787_10450.JPEG",
)
LONG_TAIL_LAYOUT = (
    "ImageNet_LT/ImageNet_LT_train.txt",
    "ImageNet_LT/ImageNet_LT_open/*.JPEG",
)


def read_unknown_categories(list_name: str) -> list[Category]:
    rows = [
        row
        for row in read_resource_table("classes/large_benchmarks.tsv")
        if row["list"] == list_name
    ]
    entries = [(row["wnid"], load_nouns().lemmas[row["wnid"]]) for row in rows]
    return [Category(wnid, lemmas.split(",")[0], wnid, lemmas) for wnid, lemmas in entries]


@dataclass(frozen=True)
class SemanticShiftReader:
    """The Easy or Hard split of the Semantic Shift Benchmark (Vaze et al., ICLR 2022)."""

    level: str  # "easy" or "hard"

    def __call__(self, root: Path) -> ImageDataset:
        unknown = read_unknown_categories(f"ssb-{self.level}")
        class_ids = {category.id: category.id for category in unknown}
        base_directory = find_directory(root, "imagenet21k", "imagenet-21k", "imagenet21k_resized")
        val = find_directory(root, "imagenet21k_val")
        val = val or (base_directory and find_directory(base_directory, "imagenet21k_val", "val"))
        directory = val or find_directory(root, "winter21_whole")
        if not directory:
            instructions = (
                "Register at https://image-net.org, and download ImageNet-21K-P (winter21)"
            )
            raise make_missing_error(
                "ImageNet-21K",
                root,
                instructions,
                [*SEMANTIC_SHIFT_LAYOUT, "and", *imagenet.LAYOUT],
            )
        test = read_class_directories(directory, class_ids)
        if not val:
            numbers = imagenet.read_image_numbers("ssb_val")
            test = {
                wnid: [
                    image
                    for image in images
                    if imagenet.parse_file_number(image.name) in numbers[wnid]
                ]
                for wnid, images in test.items()
            }
        require_classes(directory, "val", test, class_ids, SEMANTIC_SHIFT_LAYOUT)
        known_dataset = imagenet.read_imagenet(root)
        return ImageDataset(
            [*known_dataset.categories, *unknown],
            known_dataset.train,
            {**known_dataset.test, **test},
        )


def read_long_tailed(root: Path) -> ImageDataset:
    """ImageNet-LT (Liu et al., CVPR 2019)."""
    base_directory = find_directory(root, "imagenet_lt", "imagenet-lt") or root
    index_file = find_file(base_directory, "imagenet_lt_train.txt")
    open_directory = find_directory(base_directory, "imagenet_lt_open") or find_directory(
        root, "imagenet_lt_open"
    )
    if not index_file or not open_directory:
        instructions = (
            "Follow the link in https://github.com/zhmiao/OpenLongTailRecognition-OLTR. "
            f"{imagenet.DOWNLOAD_INSTRUCTIONS} too"
        )
        raise make_missing_error(
            "ImageNet-LT", root, instructions, [*LONG_TAIL_LAYOUT, *imagenet.LAYOUT]
        )
    full_dataset = imagenet.read_imagenet(root)
    listed_names = {Path(row[0]).name.lower() for row in read_fields(index_file)}
    train = defaultdict(list)
    for wnid, images in full_dataset.train.items():
        for image in images:
            if (name := Path(image.name).name.lower()) in listed_names:
                train[wnid].append(image)
                listed_names.remove(name)
    if listed_names:
        cause = (
            f"{index_file.name} lists {len(listed_names)} images that ImageNet lacks, such as "
            f"{min(listed_names)}"
        )
        raise make_incomplete_error(base_directory, cause, imagenet.LAYOUT)
    require_classes(base_directory, "training", train, full_dataset.test, LONG_TAIL_LAYOUT)

    # The open images are unlabelled, so all are assigned to the first unknown class.
    unknown = read_unknown_categories("ilsvrc2010")
    test = {**full_dataset.test, unknown[0].id: list_images(open_directory)}
    if not test[unknown[0].id]:
        raise make_incomplete_error(
            base_directory, f"{open_directory.name} has no images", LONG_TAIL_LAYOUT
        )
    return ImageDataset([*full_dataset.categories, *unknown], train, test, long_tailed=True)
