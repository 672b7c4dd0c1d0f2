"""Prefetching of image reads and decodes in a thread pool."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from utl.common.errors import UTLError
from utl.images.image_ref import ImageRef

MAX_THREADS = 16  # each may hold a large decoded image


def get_thread_count() -> int:
    """Return this process's number of cores. PyTorch's count is 1 under torchrun."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    cores_per_process = (core_count or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores_per_process, 1), MAX_THREADS)


def prefetch_batches[Result](
    function: Callable[[ImageRef], Result], images: Iterable[ImageRef], batch_size: int
) -> Generator[tuple[list[tuple[ImageRef, Result]], dict[ImageRef, UTLError]], None, None]:
    """Yield the results and errors of `function` for each batch, and prefetch the next batch."""

    def try_image(image: ImageRef) -> tuple[ImageRef, Result | UTLError]:
        try:
            return image, function(image)
        except UTLError as error:
            return image, UTLError(str(error))  # without the traceback, which references pixels

    pending_images = iter(images)
    with ThreadPoolExecutor(get_thread_count()) as executor:
        prefetched = executor.map(try_image, islice(pending_images, batch_size))
        while batch := list(prefetched):
            prefetched = executor.map(try_image, islice(pending_images, batch_size))
            yield (
                [(image, result) for image, result in batch if not isinstance(result, UTLError)],
                {image: result for image, result in batch if isinstance(result, UTLError)},
            )
