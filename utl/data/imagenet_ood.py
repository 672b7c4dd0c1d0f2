"""The protocol of MCM and LoCoOp: all of ImageNet-1k is known, against four outlier sets.

The sets are those of Huang and Li (CVPR 2021), who removed the classes that overlap with ImageNet.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from utl.data import imagenet
from utl.data.directory_layouts import find_directory, make_incomplete_error, make_missing_error
from utl.data.task import ImageDataset
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef

DOWNLOAD_INSTRUCTIONS = (
    "Download iNaturalist, SUN and Places as sampled at "
    "https://github.com/deeplearning-wisc/large_scale_ood, and the textures from "
    "https://www.robots.ox.ac.uk/~vgg/data/dtd/"
)
LAYOUT = (
    "{iNaturalist,SUN,Places}/images/*.jpg",
    "dtd/images/banded/*.jpg   (or Texture/ for dtd/)",
    "or all four in ImageNet_OOD_dataset/",
    "and",
    *imagenet.LAYOUT,
)

logger = logging.getLogger(__name__)


class OutlierSet(NamedTuple):
    name: str
    directory_names: tuple[str, ...]
    image_count: int


OUTLIER_SETS = (
    OutlierSet("iNaturalist", ("inaturalist",), 10_000),
    OutlierSet("SUN", ("sun",), 10_000),
    OutlierSet("Places", ("places",), 10_000),
    OutlierSet("Textures", ("dtd", "texture", "textures"), 5_640),
)


def read_imagenet_ood(root: Path) -> ImageDataset:
    outlier_sets = {
        outlier_set.name: _read_outlier_set(root, outlier_set) for outlier_set in OUTLIER_SETS
    }
    return replace(imagenet.read_imagenet(root), outliers=outlier_sets)


def _read_outlier_set(root: Path, outlier_set: OutlierSet) -> list[ImageRef]:
    base_directory = find_directory(root, "imagenet_ood_dataset", "ood_data") or root
    directory = find_directory(base_directory, *outlier_set.directory_names)
    if not directory:
        raise make_missing_error(
            f"The outlier set {outlier_set.name}", root, DOWNLOAD_INSTRUCTIONS, LAYOUT
        )
    images = list_images(find_directory(directory, "images") or directory)
    # A larger set is the unsampled source data set, which contains ImageNet classes.
    if not 0 < len(images) <= outlier_set.image_count:
        cause = (
            f"expected 1 to {outlier_set.image_count:,} images, got {len(images):,}. "
            f"{DOWNLOAD_INSTRUCTIONS}"
        )
        raise make_incomplete_error(directory, cause, LAYOUT)
    if len(images) < outlier_set.image_count:
        message = "%s has only %d of the protocol's %d images"
        logger.warning(message, directory, len(images), outlier_set.image_count)
    return images
