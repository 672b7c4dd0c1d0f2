"""Synthetic data sets in the layouts of the large benchmarks, with one or two images per class."""

import io
import json

from PIL import Image

from tests.synthetic_datasets import make_noise
from utl.data.imagenet import read_image_numbers
from utl.data.imagenet_open import read_unknown_categories
from utl.data.task import read_categories, read_splits


def write_image(path, mode="RGB", image_format="BMP"):
    """Write a noise image seeded by the file name, in `image_format` whatever the extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(make_noise(*path.name.encode(), size=4)).convert(mode)
    image.save(content := io.BytesIO(), image_format)
    path.write_bytes(content.getvalue())


def write_imagenet(directory, flat_val=True):
    """Write ImageNet, and MCM's outlier sets beside it."""
    write_outlier_sets(directory.parent / "ImageNet_OOD_dataset")
    for wnid, numbers in read_image_numbers("imagenet1k_val").items():
        write_image(directory / "train" / wnid / f"{wnid}_1.JPEG")
        val = directory / "val" if flat_val else directory / "val" / wnid
        write_image(val / f"ILSVRC2012_val_{min(numbers):08}.JPEG", "L")
    write_image(directory / "train/n01440764/n01440764_2.JPEG", "CMYK", "JPEG")
    write_image(directory / "train/n02105855/n02105855_2933.JPEG", "RGBA", "PNG")


def write_shift(directory, level):
    """Each class has one image of the benchmark's list, and one that is not on it."""
    numbers = read_image_numbers("ssb_val")
    for category in read_unknown_categories(f"ssb-{level}"):
        for number in (min(numbers[category.id]), 9_999_999):
            write_image(directory / category.id / f"{category.id}_{number}.JPEG")


def write_outlier_sets(directory, textures="dtd"):
    """Write two images in each of MCM's four sets."""
    relative_paths = [f"{name}/images" for name in ("iNaturalist", "SUN", "Places")]
    for number, relative_path in enumerate([*relative_paths, f"{textures}/images/banded"]):
        for index in range(2):
            write_image(directory / relative_path / f"outlier_{number}_{index}.jpg")
    write_image(directory / textures / "thumbnails" / "banded.png")


def write_long_tail(directory):
    wnids = [category.id for category in read_categories("imagenet1k")]
    lines = [f"train/{wnid}/{wnid}_1.JPEG {label}" for label, wnid in enumerate(wnids)]
    for index in range(5):
        write_image(directory / "ImageNet_LT_open" / f"ILSVRC2010_val_{index:08}.JPEG")
    lines.append("train/n01440764/n01440764_2.JPEG 0")
    (directory / "ImageNet_LT_train.txt").write_text("\r\n".join([*lines, "", ""]))


def write_subset(directory, name, with_csv_files, count=3):
    """Write mini- or tieredImageNet: images/ with CSV files, or class directories."""
    (split,) = read_splits(name)
    val = [wnid for wnid in split["unknown"] if wnid not in split["episodes"]]
    for subset, wnids in {"train": split["known"], "val": val, "test": split["episodes"]}.items():
        rows = [
            (f"{wnid}{number:08}.jpg", wnid) for wnid in wnids for number in range(5, 5 + count)
        ]
        for file, wnid in rows:
            write_image(
                directory / "images" / file if with_csv_files else directory / subset / wnid / file
            )
        if with_csv_files:
            lines = ["filename,label", *map(",".join, rows)]
            (directory / f"{subset}.csv").write_text("\n".join(lines))


def write_inaturalist(directory):
    obfuscated = [{"id": number, "name": "EXSPMP"} for number in range(1010)]
    for subset in ("train", "val"):
        images = [
            {"id": number + 7, "file_name": f"train_val2019/Plants/{number}/{subset}{number}.jpg"}
            for number in range(1010)
        ]
        for image in images:
            write_image(directory / image["file_name"])
        labels = [
            {"image_id": number + 7, "category_id": number} for number in reversed(range(1010))
        ]
        content = {"images": images, "annotations": labels, "categories": obfuscated}
        (directory / f"{subset}2019.json").write_text(json.dumps(content))
    categories = [{"id": number, "name": f"Rosa {number}"} for number in range(1010)]
    (directory / "categories.json").write_text(json.dumps(categories))


def write_places(directory, official):
    train = []
    val = []
    for label, category in enumerate(read_categories("places365")):
        flat_name = category.id[3:].replace("/", "-")
        name = f"Places365_val_{label:08}.jpg"
        write_image(
            directory
            / (f"data_256{category.id}" if official else f"train/{flat_name}")
            / f"{label}.jpg"
        )
        write_image(directory / ("val_256" if official else f"val/{flat_name}") / name)
        train.append(f"{category.id}/{label}.jpg {label}")
        val.append(f"{name} {label}")
    if official:
        (directory / "places365_train_standard.txt").write_text("\n".join(train))
        (directory / "places365_val.txt").write_text("\n".join(val))
