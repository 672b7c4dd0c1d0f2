"""`ImageRef`: a lazy reference to an image in a file, in bytes or in an array."""

from __future__ import annotations

import hashlib
import io
import logging
import math
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from utl.common.errors import UTLError, is_out_of_memory
from utl.common.file_kinds import SIGNATURE_BYTES, describe_binary_file, describe_foreign_content
from utl.common.files import get_cache_directory, write_atomically
from utl.images import decoding
from utl.images.bit_depth import (
    IntensityRange,
    compute_percentile_range,
    infer_intensity_range,
    sample_values,
    to_8_bits,
)
from utl.images.boxes import Box

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
MAX_BYTES = 2_000_000_000  # MAX_PIXELS uncompressed, in four 16-bit channels
MAX_BUFFERED_BYTES = 2**24
# The sample from which the intensity range of a set of images is computed.
RANGE_SAMPLE_IMAGES = 1000
RANGE_SAMPLE_VALUES = 4096
MAX_DECODED_FRAMES = 4  # kept for the following boxes of the same frame

Decoder = Callable[[int | None], Image.Image]  # takes `min_side`

# A frame's hash selects its lock, so threads with boxes of one frame wait for a single decode.
_FRAME_LOCKS = [threading.Lock() for _ in range(61)]

logger = logging.getLogger(__name__)


class Identity(NamedTuple):
    key: str  # the content hash
    header: decoding.Header


class Region(NamedTuple):
    """A box within an image, which is then called its frame."""

    frame: ImageRef  # shared by all boxes of the frame
    box: Box
    min_box_side: int  # of the frame's smallest box, which sets the resolution of its decode


@dataclass(frozen=True, eq=False)
class ImageRef:
    """An image file, an RGB `array` [height, width, 3], or the encoded `data` of a file.

    `name` is the file's path, or else a name for messages. `levels` is the intensity range that
    applies if the image has a high bit depth. With a `region`, from `crop_frame`, the image is
    that crop of its frame.
    """

    name: str
    array: np.ndarray | None = field(default=None, repr=False)
    data: bytes | None = field(default=None, repr=False)
    levels: IntensityRange | None = None
    region: Region | None = field(default=None, repr=False)

    @property
    def box(self) -> Box | None:
        return self.region and self.region.box

    @property
    def frame(self) -> ImageRef:
        """The whole image, with the same intensity range."""
        return self.region.frame.with_levels(self.levels) if self.region else self

    @property
    def display_name(self) -> str:
        return f"{self.name} [{self.box}]" if self.box else self.name

    @property
    def is_file(self) -> bool:
        return self.array is None and self.data is None

    def read_bytes(self) -> bytes:
        """Return the encoded bytes. An array is encoded as PPM, so its file copy has its key."""
        if self.array is not None:
            height, width, _ = self.array.shape
            return f"P6 {width} {height} 255\n".encode() + self.array.tobytes()
        if self.data is not None:
            return self.data
        with self._convert_read_errors():
            self._get_file_size()
            return Path(self.name).read_bytes()

    @cached_property
    def identity(self) -> Identity:
        """The hash and header of the whole image."""
        if self.region:
            return self.region.frame.identity
        with self._convert_read_errors(), self._open_stream(MAX_BUFFERED_BYTES) as file:
            return Identity(_hash_content(file), decoding.read_header(file))

    @property
    def key(self) -> str:
        """The hash of the content and, if there is one, of the box."""
        return compute_sample_key(self.identity.key, self.box)

    @property
    def has_identity(self) -> bool:
        """Whether `identity` is available without reading the file."""
        return self.region.frame.has_identity if self.region else "identity" in vars(self)

    def set_identity(self, identity: Identity) -> None:
        """Set `identity` to a cached value. Decoding verifies it against the content."""
        vars(self.region.frame if self.region else self)["identity"] = identity

    def with_crop(self, crop: Box | None) -> ImageRef:
        """Return the image restricted to `crop`, unless it already has a box."""
        return crop_frame(self, [crop])[0] if crop and not self.region else self

    def read_size(self) -> tuple[int, int] | None:
        """Return the whole upright image's (width, height), or None if it is unreadable."""
        with suppress(Exception), self._open_stream(0) as file:  # `open` reports the cause
            return decoding.read_upright_size(file)
        return None

    def with_levels(self, levels: IntensityRange | None) -> Self:
        if levels == self.levels:
            return self
        copy = replace(self, levels=levels)
        if self.has_identity:
            copy.set_identity(self.identity)
        return copy

    def get_cache_key(self, min_side: int | None = None) -> str:
        """Return the cache key of this image as `open(min_side)` decodes it."""
        key = self.key
        header = self.identity.header
        if min_side and header.reducible_side >= 2 * min_side:
            if not self.region:
                key += f" reduced to {min_side}"
            elif self.region.min_box_side >= 2 * min_side:
                key += f" reduced to {min_side} of {self.region.min_box_side}"
        return f"{key} with levels {self.levels}" if header.is_nonstandard else key

    def as_file(self) -> Path:
        """Return a path for external readers. An in-memory image gets a lossless cached copy."""
        # External readers know no box, and would clip high-depth values.
        if self.region or (self.levels and self.identity.header.is_nonstandard):
            return ImageRef(self.name, np.asarray(self.open())).as_file()
        if self.is_file:
            return Path(self.name).absolute()
        file_name = self.key if self.array is None else f"{self.key}.ppm"
        path = get_cache_directory().absolute() / "images" / self.key[:2] / file_name
        content = self.read_bytes()
        with suppress(OSError):
            if path.read_bytes() == content:
                return path
        write_atomically(path, content)
        return path

    def open(self, min_side: int | None = None) -> Image.Image:
        """Decode to upright RGB. The format is detected from the content, not the extension.

        A JPEG or a huge image is downscaled, keeping both sides >= `min_side`.
        """
        with self.open_decoder() as decode:
            return decode(min_side)

    @contextmanager
    def open_decoder(self) -> Iterator[Decoder]:
        """Read and hash the content once, and yield a memoized equivalent of `open`."""
        if self.region:
            yield cache(self._decode_region)
            return
        with self._open_verified() as file:
            yield cache(
                lambda min_side: decoding.decode_image(file, min_side, MAX_PIXELS, self.levels)
            )

    def _decode_region(self, min_side: int | None) -> Image.Image:
        assert self.region is not None
        frame, box, min_box_side = self.region
        # Below a reduction by 2 the frame is decoded in full, once for all values of `min_side`.
        scale = min_side / min_box_side if min_side and min_box_side >= 2 * min_side else None
        with _FRAME_LOCKS[hash(frame) % len(_FRAME_LOCKS)]:
            pil_frame, size = _decode_frame(frame, scale, self.levels)
        try:
            return pil_frame.crop(box.clip_to(size).scale_to(size, pil_frame.size))
        except UTLError as error:
            raise UTLError(f"Cannot crop the image {self.name}. {error}") from None

    @contextmanager
    def _open_verified(self) -> Iterator[io.BytesIO | io.BufferedReader]:
        """Open the content, and set `identity` or check that the content still has it."""
        with self._convert_read_errors(), self._open_stream(MAX_BUFFERED_BYTES) as file:
            key = _hash_content(file)
            if not self.has_identity:
                self.set_identity(Identity(key, decoding.read_header(file)))
            elif key != self.key:
                raise UTLError(
                    f"The image {self.name} has changed since UTL first read it. Run the command "
                    f"again. If the error persists, delete {get_cache_directory() / 'files'}."
                )
            yield file

    def sample_high_depth_values(self, value_count: int) -> np.ndarray | None:
        """Return about `value_count` pixel values. For 8 bits, read the header and return None."""
        if self.array is not None or (
            self.has_identity and not self.identity.header.is_nonstandard
        ):
            return None
        with suppress(Exception), self._open_stream(0) as file:  # `open` reports corruption
            return decoding.sample_high_depth_values(file, value_count)
        return None

    def _open_stream(self, max_buffered_bytes: int) -> io.BytesIO | io.BufferedReader:
        """Open the content. Up to `max_buffered_bytes`, it is a snapshot that cannot change."""
        if self.is_file and self._get_file_size() > max_buffered_bytes:
            return Path(self.name).open("rb")
        return io.BytesIO(self.read_bytes())

    def _get_file_size(self) -> int:
        """Return the size in bytes. Raise unless this is a regular file of at most `MAX_BYTES`."""
        status = os.stat(self.name)
        if stat.S_ISDIR(status.st_mode):
            raise UTLError(f"{self.name} is a directory, not an image. Pass the files in it.")
        if not stat.S_ISREG(status.st_mode):  # reading a pipe could block indefinitely
            raise self._make_read_error("not a regular file")
        if status.st_size > MAX_BYTES:
            raise self._make_size_error(f"{MAX_BYTES:,} bytes")
        return status.st_size

    @contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except UTLError:
            raise
        except Image.UnidentifiedImageError as error:
            raise self._make_format_error() from error
        except Image.DecompressionBombError as error:
            pillow_limit = 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
            raise self._make_size_error(f"{min(MAX_PIXELS, pillow_limit):,} pixels") from error
        except Exception as error:  # Pillow's decoders raise many exception types on corrupt files
            if is_out_of_memory(error):  # the file may be valid, so it must not be skipped
                raise MemoryError(f"Out of memory while reading the image {self.name}.") from error
            raise self._make_read_error(getattr(error, "strerror", None) or str(error)) from error

    def _make_format_error(self) -> UTLError:
        if self.is_file:
            description = describe_binary_file(Path(self.name))
        else:
            description = describe_foreign_content((self.data or b"")[:SIGNATURE_BYTES])
        cause = f"it is {description}" if description else "not an image file."
        return UTLError(
            f"Cannot read the image {self.name}: {cause} The supported formats are "
            f"{', '.join(decoding.FORMATS)}."
        )

    def _make_read_error(self, cause: str) -> UTLError:
        return UTLError(
            f"Cannot read the image {self.name}: {cause.strip()}. Replace or remove the file."
        )

    def _make_size_error(self, limit: str) -> UTLError:
        return UTLError(f"The image {self.name} exceeds the limit of {limit}. Downscale it.")


def compute_sample_key(file_hash: str, box: Box | None) -> str:
    return hashlib.sha256(f"{file_hash} {box}".encode()).hexdigest()[:32] if box else file_hash


def crop_frame(frame: ImageRef, boxes: Sequence[Box]) -> list[ImageRef]:
    """Return an image per box. Decoding them one after another decodes `frame` once."""
    min_box_side = min(box.shorter_side for box in boxes)
    return [replace(frame, region=Region(frame, box, min_box_side)) for box in boxes]


def group_by_frame(images: Sequence[ImageRef]) -> list[ImageRef]:
    """Reorder `images` so that each frame's boxes follow its first one."""
    groups: dict[ImageRef, list[ImageRef]] = {}
    for image in images:
        groups.setdefault(image.region.frame if image.region else image, []).append(image)
    return [image for group in groups.values() for image in group]


def clear_frame_cache() -> None:
    """Release the frames that are kept for further boxes."""
    _decode_frame.cache_clear()


@lru_cache(MAX_DECODED_FRAMES)
def _decode_frame(
    frame: ImageRef, scale: float | None, levels: IntensityRange | None
) -> tuple[Image.Image, tuple[int, int]]:
    """Return `frame` at no less than `scale` times its size, and its full (width, height)."""
    with frame._open_verified() as file:
        if scale is None:
            pil_frame = decoding.decode_image(file, None, MAX_PIXELS, levels)
            return pil_frame, pil_frame.size
        size = decoding.read_upright_size(file)
        return decoding.decode_image(file, math.ceil(scale * min(size)), MAX_PIXELS, levels), size


class Sample(NamedTuple):
    image: ImageRef
    label: int


def compute_shared_range(images: Sequence[ImageRef]) -> IntensityRange | None:
    """Return one intensity range for `images`, or None if under half have a high bit depth."""
    sampled_images = images[:: 1 + len(images) // RANGE_SAMPLE_IMAGES]
    samples = [
        sample
        for image in sampled_images
        if (sample := image.sample_high_depth_values(RANGE_SAMPLE_VALUES)) is not None
    ]
    if not samples or 2 * len(samples) < len(sampled_images):
        return None
    levels = compute_percentile_range(np.concatenate(samples))
    logger.info("The images have more than 8 bits. Black is %g, and white %g.", *levels)
    return levels


def as_image(source: object, name: str) -> ImageRef:
    """Wrap a path, a binary file or its bytes, a Pillow image, or a gray, RGB or RGBA array.

    `name` identifies the image in messages, unless `source` is a path.
    """
    if isinstance(source, ImageRef):
        return source
    if isinstance(source, str | os.PathLike):
        return ImageRef(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return ImageRef(name, data=bytes(source))
    if isinstance(source, io.BufferedIOBase | io.RawIOBase):
        return ImageRef(name, data=source.read())
    if isinstance(source, Image.Image):
        return _from_pil_image(source, name)
    if isinstance(source, np.ndarray):
        return _from_array(source, name)
    raise UTLError(
        f"Cannot convert {name} to an image: expected a path, a file's bytes, a Pillow image or "
        f"a NumPy array, got {type(source).__name__}."
    )


def _from_pil_image(pil_image: Image.Image, name: str) -> ImageRef:
    with ImageRef(name)._convert_read_errors():
        # Loading a lazily opened TIFF could scramble it: see `decoding.open_header`.
        if isinstance(pil_image, TiffImageFile) and pil_image.tile and not pil_image.tell():
            if pil_image.fp is None:
                raise ValueError("its file is closed")
            pil_image.fp.seek(0)
            return ImageRef(name, data=pil_image.fp.read())
        # The intensity range depends on the model, so the original values are kept.
        if decoding.is_high_depth_gray(pil_image):
            buffer = io.BytesIO()
            pil_image.save(buffer, "TIFF" if pil_image.mode in "IF" else "PNG")
            return ImageRef(name, data=buffer.getvalue())
        return ImageRef(name, np.asarray(decoding.to_upright_rgb(pil_image)))


def _from_array(array: np.ndarray, name: str) -> ImageRef:
    pixels = array[..., None] if array.ndim == 2 else array  # [height, width, channels]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not array.size or array.dtype.kind not in "buif":
        raise UTLError(
            f"Cannot convert {name} to an image: expected a numeric array [height, width] or "
            f"[height, width, channels] in RGB or RGBA order, got {array.dtype} {array.shape}."
        )
    is_gray = pixels.shape[2] == 1
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * 255
    elif pixels.dtype != np.uint8 and is_gray:
        pixels = pixels.astype(np.uint16 if pixels.dtype == np.uint16 else np.float32)
    elif pixels.dtype != np.uint8:
        pixels = to_8_bits(pixels, infer_intensity_range(sample_values([pixels])))
    return _from_pil_image(Image.fromarray(pixels[..., 0] if is_gray else pixels), name)


def _hash_content(file: io.BytesIO | io.BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]
