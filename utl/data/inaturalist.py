"""iNaturalist 2019. Its `val` subset is the test set."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from utl.data.directory_layouts import (
    find_directory,
    find_file,
    make_incomplete_error,
    make_missing_error,
    require_classes,
)
from utl.data.task import ImageDataset, ImagesByClass, read_splits
from utl.images.image_ref import ImageRef
from utl.vocabulary.word_filter import Category

DOWNLOAD_INSTRUCTIONS = (
    "From https://ml-inat-competition-datasets.s3.amazonaws.com/2019/, download "
    "train_val2019.tar.gz (74 GB), train2019.json.tar.gz, val2019.json.tar.gz and "
    "categories.json.tar.gz"
)
LAYOUT = (
    "inaturalist/train_val2019/Plants/400/<hash>.jpg",
    "inaturalist/{train2019,val2019,categories}.json",
)


def read_inaturalist(root: Path) -> ImageDataset:
    directory = find_directory(
        root, "inaturalist", "inaturalist2019", "inaturalist-2019", "inat2019"
    )
    if not directory:
        raise make_missing_error("iNaturalist 2019", root, DOWNLOAD_INSTRUCTIONS, LAYOUT)
    try:
        # The names in the other two files are obfuscated, so this one is required.
        category_rows = _read_json(directory, "categories.json")
        if isinstance(category_rows, dict):
            category_rows = category_rows["categories"]
        categories = [Category(str(row["id"]), row["name"]) for row in category_rows]
        train = _read_subset(directory, "train2019.json")
        test = _read_subset(directory, "val2019.json")
    except (KeyError, TypeError, ValueError) as error:
        raise make_incomplete_error(
            directory, f"a JSON file is invalid ({error!r})", LAYOUT
        ) from error
    if all(category.name.isupper() for category in categories):
        raise make_incomplete_error(directory, "categories.json has obfuscated class names", LAYOUT)
    (split,) = read_splits("inaturalist")
    class_ids = [*split["known"], *split["unknown"]]
    if missing_ids := set(class_ids) - {category.id for category in categories}:
        raise make_incomplete_error(
            directory, f"categories.json lacks category {min(missing_ids)}", LAYOUT
        )
    require_classes(directory, "training", train, split["known"], LAYOUT)
    require_classes(directory, "val", test, class_ids, LAYOUT)
    return ImageDataset(categories, train, test, long_tailed=True)


def _read_json(directory: Path, name: str) -> Any:
    path = find_file(directory, name)
    if not path:
        raise make_incomplete_error(directory, f"{name} is missing", LAYOUT)
    return json.loads(path.read_bytes())


def _read_subset(directory: Path, name: str) -> ImagesByClass:
    """Read the images in the JSON file `name`. Training and val images share a directory."""
    content = _read_json(directory, name)
    images = defaultdict(list)
    files = {image["id"]: image["file_name"] for image in content["images"]}
    for row in content["annotations"]:
        images[str(row["category_id"])].append(ImageRef(str(directory / files[row["image_id"]])))
    return dict(images)
