"""Measure time and memory for large class counts and large feature stores."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import timing
import torch
from encoders import get_imagenet_names, time_text_pass
from timing import Measurements, get_peak_gigabytes, time_median, time_once

from utl.cache.feature_store import KEY_BYTES, FeatureStore
from utl.cli.main import configure_process
from utl.encoders.backbone import Backbone

STORE_SIZES = (130_000, 1_300_000)
SHARD_ROW_COUNT = 1000
LOOKUP_COUNT = 1000


def _time_text_encoder(name: str, device: str, class_count: int, clock: str) -> Measurements:
    configure_process()
    timing.clock = clock
    seconds = time_text_pass(Backbone.load(name, device), get_imagenet_names(class_count))
    return {f"text_{class_count}_seconds": seconds, f"text_{class_count}_gb": get_peak_gigabytes()}


def time_large_class_counts(name: str, device: str) -> Measurements:
    """Time the text encoder per class count, each in a new process to isolate peak memory."""
    measurements: Measurements = {}
    for class_count in (1000, 10_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            measurements |= executor.submit(
                _time_text_encoder, name, device, class_count, timing.clock
            ).result()
    return measurements


def time_large_store() -> Measurements:
    """Time opening and reading a store in the page cache. Writes 2.7 GB of temporary files."""
    measurements = {}
    keys = []
    features = torch.zeros(SHARD_ROW_COUNT, 512)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        writer = FeatureStore(directory)
        for row_count in STORE_SIZES:
            while len(writer) < row_count:
                keys += [os.urandom(KEY_BYTES) for _ in range(SHARD_ROW_COUNT)]
                writer.add(keys[-SHARD_ROW_COUNT:], features)
            measurements[f"store_{row_count}_open_seconds"] = time_median(
                lambda: FeatureStore(directory), 3
            )
            measurements[f"store_{row_count}_lookup_seconds"] = time_once(
                partial(writer.get, keys[:: row_count // LOOKUP_COUNT])
            )
    return measurements
