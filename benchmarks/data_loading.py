"""Time data loading from JPEG files to the feature store, against PyTorch's DataLoader.

The encoder is a no-op, so the result bounds the rate at which the host can supply a GPU.
"""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from commands import write_image
from timing import Measurements, time_interleaved
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from utl.cache.feature_extractor import FeatureExtractor
from utl.encoders.backbone import Backbone
from utl.encoders.config import ModelConfig, PretrainedModel
from utl.images.file_discovery import list_images
from utl.images.transforms import PIXEL_MEAN, PIXEL_STD

IMAGE_SETS = {"vga": ((640, 480), 512), "12_megapixels": ((4000, 3000), 16)}  # (size, count)
CORE_COUNTS = (1, 2)
BATCH_SIZE = 8
ROUND_COUNT = 3
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(PIXEL_MEAN, PIXEL_STD),
    ]
)


def _run_utl_loader(directory: Path) -> None:
    backbone = Backbone([PretrainedModel("free", {}, ModelConfig(224, text=None), "free")], "cpu")
    backbone.image_encoders[0].tower = lambda pixels, _: pixels[:, 0, 0]
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, UTL_CACHE=cache_directory),
    ):
        FeatureExtractor(backbone).populate_cache(list_images(directory))


def _run_data_loader(directory: Path, worker_count: int) -> None:
    for _ in DataLoader(
        datasets.ImageFolder(directory, TRANSFORM), BATCH_SIZE, num_workers=worker_count
    ):
        pass


def time_data_loading() -> Measurements:
    """Return seconds per image. The DataLoader's time is the best of 0 workers and one per core."""
    if not hasattr(os, "sched_setaffinity"):
        return {}
    measurements = {}
    available_cores = sorted(os.sched_getaffinity(0))
    thread_count = torch.get_num_threads()
    for name, (size, image_count) in IMAGE_SETS.items():
        with tempfile.TemporaryDirectory() as directory:
            for index in range(image_count):
                write_image(Path(directory, "all", f"{index}.jpg"), 0, index, size)
            for core_count in CORE_COUNTS[: len(available_cores)]:
                os.sched_setaffinity(0, available_cores[:core_count])
                torch.set_num_threads(1)  # data loading gains nothing from intra-op threads
                workloads = {
                    f"{worker_count}": partial(_run_data_loader, Path(directory), worker_count)
                    for worker_count in (0, core_count)
                }
                seconds = time_interleaved(
                    workloads | {"utl": partial(_run_utl_loader, Path(directory))}, ROUND_COUNT
                )
                measurements[f"utl_feed_{name}_{core_count}_seconds"] = (
                    seconds.pop("utl") / image_count
                )
                measurements[f"peer_feed_{name}_{core_count}_seconds"] = (
                    min(seconds.values()) / image_count
                )
    os.sched_setaffinity(0, available_cores)
    torch.set_num_threads(thread_count)
    return measurements
