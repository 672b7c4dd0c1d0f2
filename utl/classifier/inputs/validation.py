"""Validation and conversion of inputs: paths, bytes, PIL images, arrays, features and labels."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from utl.common.errors import UTLError
from utl.data.manifest import is_manifest, read_manifest
from utl.images.boxes import Box
from utl.images.file_discovery import list_directory, warn_about_non_images
from utl.images.image_ref import ImageRef, as_image, crop_frame

Inputs = Sequence[ImageRef] | Tensor  # images, or features [images, dim]

SINGLE_IMAGE_TYPES = str | os.PathLike | bytes | bytearray | memoryview | io.IOBase | Image.Image
MAX_CHANNELS = 4
MIN_IMAGE_SIDE = 64  # a smaller square matrix is always taken as features


class InputError(UTLError, ValueError):
    """Invalid input. It is a ValueError, as scikit-learn expects."""


def find_images(path: Path, columns: Sequence[str] = ()) -> list[ImageRef]:
    """Return the image `path`, the images below a directory, or the samples of a manifest."""
    if is_manifest(path):
        return [record.image for record in read_manifest(path, columns, require_labels=False)]
    if not path.is_dir():
        if not os.path.lexists(path):
            raise UTLError(f"No such file or directory: {path}.")
        return [ImageRef(str(path))]
    images, ignored_files = list_directory(path)
    warn_about_non_images(ignored_files)
    if not images:
        raise UTLError(f"The directory {path} contains no images.")
    return images


def find_images_in_paths(
    paths: Iterable[Path], columns: Sequence[str] = ()
) -> tuple[list[ImageRef], list[UTLError]]:
    """Return the images at `paths`, and an error for each path that has none."""
    images = []
    errors = []
    for path in paths:
        try:
            images += find_images(path, columns)
        except UTLError as error:
            errors.append(error)
    return images, errors


def to_inputs(data: Any) -> Inputs:
    """Convert `data` to a list of images, or to features [images, dim].

    A matrix is taken as features, unless its dtype is unsigned or boolean. An item may be a pair
    (image, box), and the path of a manifest stands for its samples.
    """
    if isinstance(data, str | os.PathLike) and is_manifest(Path(data)):
        return find_images(Path(data))
    if _is_box_pair(data):
        data = [data]
    if isinstance(data, SINGLE_IMAGE_TYPES):
        return [as_image(data, "X")]
    if isinstance(data, Tensor) or hasattr(data, "__array__"):
        array = _to_array(data)
        if array.dtype.kind == "c":
            raise InputError("Complex data not supported. Pass images, or real features.")
        if array.dtype.kind in "buif" and array.shape != (0,):
            return _convert_numeric_array(array)
        data = array.tolist() if array.dtype.kind in "US" else array
    if not isinstance(data, Iterable) or hasattr(data, "toarray"):
        raise InputError(
            f"Expected images or dense (not sparse) features, got {type(data).__name__}."
        )
    items = [_to_array(item) if isinstance(item, Tensor) else item for item in data]
    if any(map(_is_box_pair, items)):
        return _convert_box_pairs(items)
    if items and all(isinstance(item, list | tuple | np.ndarray) for item in items):
        try:
            if all(np.ndim(item) == 1 for item in items):
                return _convert_numeric_array(np.array(items, dtype=np.float32))
        except (TypeError, ValueError) as error:
            raise InputError(f"Features must be numbers [images, dim] ({error}).") from error
    return [as_image(item, f"image {index}") for index, item in enumerate(items)]


def _is_box_pair(item: Any) -> bool:
    if not (isinstance(item, tuple) and len(item) == 2):
        return False
    source, box = item
    is_image = isinstance(source, SINGLE_IMAGE_TYPES) or getattr(source, "ndim", 0) > 1
    return is_image and isinstance(box, list | tuple | np.ndarray | Tensor) and np.ndim(box) == 1


def _convert_box_pairs(items: Sequence[Any]) -> list[ImageRef]:
    """Convert images and (image, box) pairs. The pairs of one path or object share a frame."""
    images: dict[int, ImageRef] = {}
    indices_by_frame: dict[object, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        if not _is_box_pair(item):
            images[index] = as_image(item, f"image {index}")
        else:
            is_path = isinstance(item[0], str | os.PathLike)
            indices_by_frame[os.fspath(item[0]) if is_path else id(item[0])].append(index)
    for indices in indices_by_frame.values():
        source = items[indices[0]][0]
        frame = as_image(
            _to_array(source) if isinstance(source, Tensor) else source, f"image {indices[0]}"
        )
        size = frame.read_size()
        boxes = []
        for index in indices:
            try:
                box = Box.parse_values(items[index][1])
                boxes.append(box.clip_to(size) if size else box)
            except UTLError as error:
                raise InputError(f"Sample {index} of X is invalid. {error}") from None
        images |= zip(indices, crop_frame(frame, boxes), strict=True)
    return [images[index] for index in range(len(items))]


def _to_array(data: Any) -> np.ndarray:
    if isinstance(data, Tensor):
        data = data.detach().cpu()
        return (data.float() if data.is_floating_point() else data).numpy()
    return np.asarray(data)


def _convert_numeric_array(array: np.ndarray) -> Inputs:
    if array.ndim == 2 and array.dtype.kind in "fi":
        _check_not_an_image(array)
        return torch.from_numpy(np.array(array, dtype=np.float32))
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= MAX_CHANNELS):
        return [as_image(array, "X")]
    if array.ndim not in (3, 4):
        raise InputError(
            f"Unsupported array shape {array.shape}. Reshape your data to features "
            "[images, dim], or to images [height, width, channels]."
        )
    if array.ndim == 3 and len(array) in (3, 4):
        raise InputError(
            f"An array of shape {array.shape} could be one image or {len(array)} grayscale "
            "images. Put the channels last, or pass the grayscale images in a list."
        )
    return [as_image(pixels, f"image {index}") for index, pixels in enumerate(array)]


def _check_not_an_image(matrix: np.ndarray) -> None:
    """Raise if `matrix` could be a floating-point grayscale image, such as one of 512 x 512."""
    height, width = matrix.shape
    resembles_image = height == width >= MIN_IMAGE_SIDE and matrix.min() >= 0
    if resembles_image and not np.allclose(np.linalg.norm(matrix, axis=1), 1, atol=0.01):
        raise InputError(
            f"A {height} x {width} matrix could be features or a grayscale image. Normalize "
            "features to unit length, and pass an image as uint8 or in a list."
        )


def normalize_features(features: Tensor, dim: int) -> Tensor:
    """Validate `features` [images, dim], and return them in float32 with unit norm."""
    if features.shape[1] != dim:
        raise InputError(
            f"Expected features [images, {dim}] for this backbone, got {list(features.shape)}. "
            'Pass the backbone that produced them, as in backbone="ViT-B/16". Pass a grayscale '
            "image as uint8, or in a list."
        )
    norms = features.norm(dim=1)
    if not (norms.isfinite().all() and norms.all()):
        raise InputError("Features must be finite, without NaN or inf, and no row may be zero.")
    return functional.normalize(features.float())


def expand_inputs(data: Any) -> Inputs:
    """Return `to_inputs(data)`, with each directory or manifest replaced by its images."""
    inputs = to_inputs(data)
    if isinstance(inputs, Tensor):
        return inputs
    expanded = (
        find_images(Path(image.name)) if image.is_file and not image.box else [image]
        for image in inputs
    )
    return [image for images in expanded for image in images]


def to_labels(data: Iterable[Any]) -> list[Any]:
    """Convert `data` to built-in strings and numbers. An integral float becomes an int."""
    values = data
    if hasattr(data, "__array__"):
        array = _to_array(data)
        values = (array[:, 0] if array.shape[1:] == (1,) else array).tolist()
    labels = [item.item() if isinstance(item, np.generic | Tensor) else item for item in values]
    return [int(item) if isinstance(item, float) and item.is_integer() else item for item in labels]
