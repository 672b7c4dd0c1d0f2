"""Batching of the concurrent requests of `utl serve`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from utl.classifier.model import ImagePrediction, Model, Prediction
from utl.common.errors import UTLError, is_out_of_memory
from utl.images.boxes import Box
from utl.images.image_ref import ImageRef, clear_frame_cache
from utl.web.uploads import Upload, make_unavailable_error

MAX_BATCH_SIZE = 32
MAX_BATCH_BYTES = 100_000_000  # a larger upload is a batch of its own


class PredictionRequest(NamedTuple):
    upload: Upload
    box: Box | None
    top_count: int


class RequestBatcher:
    """Batches the requests that queue during inference, with no added delay.

    Only the uploads of the current batch are in memory.
    """

    def __init__(self, model: Model, fast: bool) -> None:
        self._model = model
        self._extractor = model.fast_extractor if fast else None
        self._executor = ThreadPoolExecutor(1)
        self._pending: list[PredictionRequest] = []
        self._results: dict[PredictionRequest, Prediction | Exception] = {}
        self._lock = asyncio.Lock()
        # The box replaces the model's crop, which may lie outside this image.
        warmup_image = ImageRef("blank", np.zeros((8, 8, 3), np.uint8)).with_crop(Box(0, 0, 8, 8))
        self._executor.submit(self._predict_images, [warmup_image], 0).result()

    async def predict_request(self, request: PredictionRequest) -> Prediction:
        self._pending.append(request)
        # The lock is FIFO, so a holder without a result is at the head of `_pending`.
        async with self._lock:
            if request not in self._results:
                batch = self._pop_batch()
                results = await asyncio.wrap_future(self._executor.submit(self._run_batch, batch))
                self._results.update(zip(batch, results, strict=True))
        result = self._results.pop(request)
        if isinstance(result, Exception):
            raise result
        return result._replace(top=result.top[: request.top_count])

    def _pop_batch(self) -> list[PredictionRequest]:
        totals = accumulate(request.upload.byte_count for request in self._pending[:MAX_BATCH_SIZE])
        batch_size = max(1, sum(total <= MAX_BATCH_BYTES for total in totals))
        batch = self._pending[:batch_size]
        del self._pending[:batch_size]
        return batch

    def _run_batch(self, batch: list[PredictionRequest]) -> Sequence[Prediction | Exception]:
        """Return the prediction or the error of each request."""
        try:
            return self._predict_images(
                [request.upload.read_image().with_crop(request.box) for request in batch],
                max(request.top_count for request in batch),
            )
        except Exception as error:
            if not is_out_of_memory(error):
                return [error] * len(batch)
        finally:
            clear_frame_cache()  # no later request shares a frame
        # This is outside the handler, whose traceback references the batch's pixels.
        if len(batch) == 1:
            return [make_unavailable_error("The server is out of memory.")]
        return [result for request in batch for result in self._run_batch([request])]

    def _predict_images(
        self, images: list[ImageRef], top_count: int
    ) -> list[Prediction | UTLError]:
        images = self._model.prepare_images(images)
        results = list(self._model.predict_images(images, top_count, self._extractor))
        predictions = {
            result.image: result.prediction
            for result in results
            if isinstance(result, ImagePrediction)
        }
        errors = (result for result in results if isinstance(result, UTLError))  # in image order
        return [predictions.get(image) or next(errors) for image in images]
