"""Data loaders whose batches do not depend on the worker count or the start method.

PyTorch seeds each worker process, so a random crop depends on which worker loads the sample. Here
the main process draws one seed per sample, and the sample's transforms run under that seed.
"""

from __future__ import annotations

import multiprocessing
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

SEED_LIMIT = 2**32  # exclusive; the limit of `np.random.seed`


@dataclass
class SeededSampler:
    """Yields (index, seed) for each index of `sampler`."""

    sampler: Any

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        # All draws precede the first batch, so prefetching cannot interleave them with the model's.
        indices = list(self.sampler)
        seeds = torch.randint(SEED_LIMIT, (len(indices),)).tolist()
        yield from zip(indices, seeds, strict=True)


def build_reproducible_loader(
    loader: DataLoader[Any], initialize_worker: Callable[[], None]
) -> DataLoader[Any]:
    """Return a copy of Dassl's `loader` with per-sample seeds.

    `initialize_worker` must be picklable. It runs once in each worker process.
    """
    # `DataLoader` calls `__getitems__`, if it exists, with the sampler's items for one batch.
    vars(loader.dataset)["__getitems__"] = partial(_load_samples, loader.dataset)
    # A worker that is not forked imports PyTorch when it starts, so it is kept across epochs.
    is_persistent = loader.num_workers > 0 and multiprocessing.get_start_method() != "fork"
    return DataLoader(
        loader.dataset,
        batch_size=loader.batch_size,
        sampler=SeededSampler(loader.sampler),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        drop_last=loader.drop_last,
        worker_init_fn=partial(_start_worker, initialize_worker, Image.MAX_IMAGE_PIXELS),
        # Persistent workers draw a base seed once, others in every epoch: not from the global RNG.
        generator=torch.Generator(),
        persistent_workers=is_persistent,
    )


def replace_forkserver_with_fork() -> None:
    """Restore the start method that Linux had before Python 3.14, which Dassl was written for.

    Under `forkserver`, each worker imports train.py, and transforms that hold a lambda, such as
    Dassl's AutoAugment policies, cannot be pickled.
    """
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)


def _start_worker(
    initialize_worker: Callable[[], None], max_image_pixels: int | None, worker_id: int
) -> None:
    Image.MAX_IMAGE_PIXELS = max_image_pixels
    initialize_worker()


def _load_samples(dataset: Any, seeded_indices: Sequence[tuple[int, int]]) -> list[Any]:
    samples = []
    with _preserve_rng_state():
        for index, seed in seeded_indices:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            samples.append(dataset[index])
    return samples


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    """With `num_workers=0`, loading must not advance the CPU generators that the trainer uses."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
