"""Decoding of image files to upright 8-bit RGB, with transparency composited on white."""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile
from pillow_heif import register_heif_opener

from utl.images.bit_depth import IntensityRange, infer_intensity_range, sample_values, to_8_bits
from utl.images.boxes import Box

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
JPEG_FORMATS = ("JPEG", "MPO")
HUGE_PIXELS = 40_000_000  # a larger image is downscaled while it is converted
STRIP_PIXELS = 1_000_000  # converted at a time, which limits peak memory
JPEG_END_MARKER = b"\xff\xd9"
TAG = ExifTags.Base
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAPS = [ORIENTATION_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]

type ValueReader = Callable[[Box], np.ndarray]

_huge_image_lock = threading.Lock()  # only one huge image is in memory at a time

# With thumbnails, `draft` would decode an embedded thumbnail in place of the primary image.
register_heif_opener(thumbnails=False)


class Header(NamedTuple):
    """The properties of a file's header that enter its cache key."""

    reducible_side: int = 0  # the shorter side if the image can be decoded downscaled, or else 0
    is_nonstandard: bool = False  # whether it has a high bit depth, or is a TIFF with swapped axes


def open_header(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open `file` lazily. Given a path, Pillow would mmap it and scramble a rotated TIFF."""
    return Image.open(file, formats=FORMATS)


def read_header(file: IO[bytes]) -> Header:
    with suppress(Exception), open_header(file) as image:  # `decode_image` reports corruption
        is_reducible = image.format in JPEG_FORMATS or _is_huge(image)
        has_swapped_axes = _get_tiff_tag(image, TAG.Orientation) in (5, 6, 7, 8)
        is_high_depth = is_high_depth_gray(image) or _is_high_depth_color(image)
        return Header(min(image.size) if is_reducible else 0, is_high_depth or has_swapped_axes)
    return Header()


def read_upright_size(file: IO[bytes]) -> tuple[int, int]:
    """Return the (width, height) that `decode_image` gives at full resolution."""
    with open_header(file) as image:
        # Pillow reports a TIFF's size with its orientation already applied.
        if image.format != "TIFF" and _get_upright_transpose(image) in AXIS_SWAPS:
            return image.height, image.width
        return image.size


def decode_image(
    file: IO[bytes], min_side: int | None, max_pixels: int, levels: IntensityRange | None = None
) -> Image.Image:
    """Decode `file`. A JPEG or a huge image is downscaled, keeping both sides >= `min_side`."""
    image = _open_draft(file, min_side, max_pixels)
    is_huge = _is_huge(image)
    with _huge_image_lock if is_huge else nullcontext():
        factor = max(1, min(image.size) // min_side) if is_huge and min_side else 1
        try:
            return to_upright_rgb(image, factor, file, levels)
        except OSError:
            if image.format not in JPEG_FORMATS:
                raise
            # If a JPEG lacks only its end marker, padding before the marker changes no pixel.
            file.seek(0)
            content = file.read()
            candidates = []
            for padding in (b"\0" * 64, b"\xaa" * 64):
                padded_file = io.BytesIO(content + padding + JPEG_END_MARKER)
                padded_image = _open_draft(padded_file, min_side, max_pixels)
                candidates.append(to_upright_rgb(padded_image, factor))
            if candidates[0].tobytes() != candidates[1].tobytes():
                raise
            return candidates[0]


def _open_draft(file: IO[bytes], min_side: int | None, max_pixels: int) -> ImageFile.ImageFile:
    image = open_header(file)
    if image.width * image.height > max_pixels:
        raise Image.DecompressionBombError
    if min_side:
        image.draft(None, (min_side, min_side))
    return image


def to_upright_rgb(
    image: Image.Image,
    factor: int = 1,
    file: IO[bytes] | None = None,
    levels: IntensityRange | None = None,
) -> Image.Image:
    """Return `image` upright, in RGB and downscaled by `factor`. The result may be `image` itself.

    16-bit color values are read from `file`. If `levels` is None, it is inferred from the image.
    """
    read_values = _make_high_depth_reader(image, file)
    image.load()
    transpose = _get_upright_transpose(image)
    if read_values:
        levels = levels or infer_intensity_range(_sample_strips(image, read_values))
        read_strip = partial(_read_8_bit_strip, image, read_values, levels)
        image = _convert_strips(image, read_strip, factor)
    elif image.mode != "RGB" or image.has_transparency_data or factor > 1:
        image = _convert_strips(image, image.crop, factor)
    if transpose is not None:
        image = image.transpose(transpose)
        image.info = {}  # drops the EXIF orientation, which must not be applied twice
    return image


def sample_high_depth_values(file: IO[bytes], value_count: int) -> np.ndarray | None:
    """Return about `value_count` pixel values, or None if the image has at most 8 bits."""
    image = open_header(file)
    read_values = _make_high_depth_reader(image, file)
    if read_values is None:
        return None
    return sample_values([_sample_strips(image, read_values)], value_count)


def _sample_strips(image: Image.Image, read_values: ValueReader) -> np.ndarray:
    return sample_values(map(read_values, _iter_strips(image)))


def _get_upright_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # corrupt EXIF data is ignored, as image viewers do
        return ORIENTATION_TRANSPOSES.get(image.getexif().get(TAG.Orientation, 1))
    return None


def _convert_strips(
    image: Image.Image, read_strip: Callable[[Box], Image.Image], factor: int
) -> Image.Image:
    """Convert each horizontal strip to RGB on white, downscale it by `factor`, and join them."""
    output = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for box in _iter_strips(image, factor):
        strip = read_strip(box)
        if strip.has_transparency_data:
            background = Image.new("RGBA", strip.size, "white")
            strip = Image.alpha_composite(background, strip.convert("RGBA"))
        output.paste(strip.convert("RGB").reduce(factor), (0, box[1] // factor))
    return output


def _iter_strips(image: Image.Image, factor: int = 1) -> Iterator[Box]:
    strip_height = factor * max(1, STRIP_PIXELS // (image.width * factor))
    for top in range(0, image.height, strip_height):
        yield Box(0, top, image.width, min(top + strip_height, image.height))


def _make_high_depth_reader(image: Image.Image, file: IO[bytes] | None) -> ValueReader | None:
    """Return a reader of the unclipped values, or None if `image` has at most 8 bits."""
    if is_high_depth_gray(image):
        sample_format = _get_tiff_tag(image, TAG.SampleFormat)
        is_unsigned = image.format == "TIFF" and sample_format in (None, (1,))
        if is_unsigned and image.mode == "I":
            return lambda box: np.asarray(image.crop(box)).view(np.uint32)
        return lambda box: np.asarray(image.crop(box))
    if file is None or not _is_high_depth_color(image):
        return None
    # Pillow keeps each value's high byte. With the byte order swapped, it keeps the low byte.
    low_bytes = open_header(file)
    raw_mode = "RGB;16L" if _get_raw_mode(low_bytes) == "RGB;16B" else "RGB;16B"
    low_bytes.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in low_bytes.tile
    ]

    def read_values(box: Box) -> np.ndarray:
        return 256 * np.asarray(image.crop(box), np.uint16) + np.asarray(low_bytes.crop(box))

    return read_values


def _read_8_bit_strip(
    image: Image.Image, read_values: ValueReader, levels: IntensityRange, box: Box
) -> Image.Image:
    pixels = to_8_bits(read_values(box), levels)
    if "transparency" in image.info and pixels.ndim == 2:
        pixels[read_values(box) == image.info["transparency"]] = 255
    is_white_zero = _get_tiff_tag(image, TAG.PhotometricInterpretation) == 0
    return Image.fromarray(255 - pixels if is_white_zero else pixels)


def _is_huge(image: Image.Image) -> bool:
    return image.width * image.height > HUGE_PIXELS


def is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _is_high_depth_color(image: Image.Image) -> bool:
    return _get_raw_mode(image) in ("RGB;16B", "RGB;16L", "RGB;16N")


def _get_raw_mode(image: Image.Image) -> object:
    """Return Pillow's raw mode (the stored pixel layout), or None once `image` is loaded."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _get_tiff_tag(image: Image.Image, tag: int) -> object:
    return getattr(image, "tag_v2", {}).get(tag)
