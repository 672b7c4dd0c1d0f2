"""Synthetic data sets in the directory layouts of the small benchmarks."""

import pickle

import numpy as np
from PIL import Image

from utl.data.task import read_categories


def make_noise(*seed, size=32):
    return np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8)


def save_image(path, array, image_format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, image_format)


def make_cifar_images(class_count, subset):
    count = {"train": 5, "test": 2}[subset]
    return [
        (f"thing_s_{(label * 7 + index * 3) % 5}{label:03}{index}.png", label, image)
        for index in range(count)
        for label in range(class_count)
        for image in [make_noise(class_count, label, index, count)]
    ]


def write_cifar_pickles(root, class_count):
    directory = root / {10: "cifar-10-batches-py", 100: "cifar-100-python"}[class_count]
    directory.mkdir(parents=True)
    train, test = make_cifar_images(class_count, "train"), make_cifar_images(class_count, "test")
    files = {"train": train, "test": test}
    if class_count == 10:
        files = {f"data_batch_{number + 1}": train[number::5] for number in range(5)} | {
            "test_batch": test
        }
    for file, rows in files.items():
        names, labels, images = zip(*rows, strict=True)
        batch = {
            "data": np.stack(images).transpose(0, 3, 1, 2).reshape(len(rows), -1),
            "labels" if class_count == 10 else "fine_labels": list(labels),
            "filenames": list(names),
        }
        (directory / file).write_bytes(pickle.dumps(batch, protocol=2))
    return directory


def write_cifar_folders(base_directory, class_count, name_template="{name}"):
    categories = read_categories(f"cifar{class_count}")
    for subset in ("train", "test"):
        for file, label, image in make_cifar_images(class_count, subset):
            directory = name_template.format(name=categories[label].id, label=label)
            save_image(base_directory / subset / directory / file, image)
    return base_directory


def write_tiny_imagenet(root, train="train/{wnid}/images", val="val/images"):
    directory, lines = root / "tiny-imagenet-200", []
    for label, category in enumerate(read_categories("tinyimagenet")):
        wnid = category.id
        for index in range(3):
            path = directory / train.format(wnid=wnid) / f"{wnid}_{index}.JPEG"
            save_image(
                path, make_noise(label, index, size=8), "PNG"
            )  # the extension need not match the format
        gray = make_noise(label, size=8)[..., 0]
        save_image(directory / val.format(wnid=wnid) / f"val_{199 - label}.JPEG", gray, "JPEG")
        lines.append(f"val_{199 - label}.JPEG\t{wnid}\t0\t0\t7\t7\n")
    if val == "val/images":
        (directory / "val" / "val_annotations.txt").write_text("".join(lines))
    return directory


def write_clothing(directory):
    for label, category in enumerate(read_categories("clothing")):
        for index, subset in enumerate(["train", "train", "test"]):
            save_image(directory / subset / category.id / f"{index}.jpg", make_noise(label, index))
