"""Receiving an image, as the raw request body or as the file of a multipart form."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from utl.images.image_ref import ImageRef

MAX_PENDING_BYTES = 4_000_000_000  # of all open uploads together, in temporary files
CHUNK_TIMEOUT_SECONDS = 30
RETRY_AFTER_SECONDS = 5


class Upload(NamedTuple):
    """A received file. It is on disk, unless it is smaller than `spool_max_size` (1 MB)."""

    file: IO[bytes]
    byte_count: int

    def read_image(self) -> ImageRef:
        self.file.seek(0)
        return ImageRef("in the request body", data=self.file.read())


def make_unavailable_error(cause: str) -> HTTPException:
    """Return the 503 for a valid request that the server lacks the resources for."""
    detail = f"{cause} Retry after {RETRY_AFTER_SECONDS} s."
    return HTTPException(503, detail, {"Retry-After": str(RETRY_AFTER_SECONDS)})


class UploadSpool:
    """Keeps uploads in temporary files, so waiting requests and slow clients hold no memory."""

    def __init__(self) -> None:
        self._byte_counts: dict[Request, int] = {}

    @asynccontextmanager
    async def open_upload(self, request: Request) -> AsyncIterator[Upload]:
        """Receive the image of `request`, and delete it on exit."""
        is_form = request.headers.get("content-type", "").lower().startswith("multipart/")
        receive_file = _receive_form if is_form else _receive_body
        async with AsyncExitStack() as stack:
            self._byte_counts[request] = 0
            stack.callback(self._byte_counts.pop, request)
            try:
                file = await receive_file(request, self._iter_chunks(request), stack)
            except OSError as error:
                raise make_unavailable_error(
                    f"The server cannot write the upload to a temporary file: {error.strerror}."
                ) from error
            byte_count = file.file.seek(0, os.SEEK_END)
            if not byte_count:
                raise HTTPException(400, "The request body has no data. Send an image file.")
            yield Upload(file.file, byte_count)

    async def _iter_chunks(self, request: Request) -> AsyncGenerator[bytes]:
        chunks = request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(chunks, b""), CHUNK_TIMEOUT_SECONDS):
                if sum(self._byte_counts.values()) + len(chunk) > MAX_PENDING_BYTES:
                    raise make_unavailable_error(
                        f"The open uploads together exceed {MAX_PENDING_BYTES:,} bytes."
                    )
                self._byte_counts[request] += len(chunk)
                yield chunk
        except (TimeoutError, ClientDisconnect):
            message = f"The upload disconnected or stalled for {CHUNK_TIMEOUT_SECONDS} s."
            raise HTTPException(408, f"{message} Send it again.") from None


async def _receive_body(
    request: Request, chunks: AsyncGenerator[bytes], stack: AsyncExitStack
) -> UploadFile:
    file = UploadFile(SpooledTemporaryFile(MultiPartParser.spool_max_size))  # type: ignore[arg-type]  # noqa: SIM115
    stack.push_async_callback(file.close)
    async for chunk in chunks:
        await file.write(chunk)
    return file


async def _receive_form(
    request: Request, chunks: AsyncGenerator[bytes], stack: AsyncExitStack
) -> UploadFile:
    try:
        form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=8).parse()
    except MultiPartException as error:
        raise HTTPException(400, f"Expected a form with one file. {error.message}") from error
    stack.push_async_callback(form.close)
    match form.multi_items():
        case [(_, UploadFile() as file)]:
            return file
        case items:
            field_names = [name for name, value in items if isinstance(value, str)]
            raise HTTPException(
                422,
                "Expected a form with one complete file, as from curl -F file=@image.jpg, got "
                f"the text fields {field_names}. Parameters go in the query string.",
            )
