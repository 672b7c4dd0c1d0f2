"""Image transforms: the resizing and cropping that produce an encoder's input pixels."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from utl.images.image_ref import Decoder, ImageRef

PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
PIXEL_STD = (0.26862954, 0.26130258, 0.27577711)

# Part of the name of every feature store. Change it whenever a change to decoding, to a transform
# or to an image tower changes the features. tests/cache/test_golden_features.py detects that.
PREPROCESSING_VERSION = "bicubic1"
# An image may be decoded at a reduced size that is at least this multiple of the target size.
OVERSAMPLING = 3
# PyTorch resizes five times as fast as Pillow, but rounds a few values differently. Images up to
# this area, which covers the standard benchmarks, use Pillow, as the reference transforms do.
MAX_PILLOW_RESIZE_AREA = 512 * 512
# An image with a more extreme aspect ratio is cropped before it is resized, to bound memory use.
MAX_ASPECT_RATIO = 100
# As in torchvision's RandomResizedCrop.
MAX_CROP_ATTEMPTS = 10
MAX_CROP_ASPECT_RATIO = 4 / 3

type CropBox = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Preprocessing:
    """The input format of an encoder. The defaults are those of OpenAI's CLIP.

    The shorter side is resized to `scaled_size`, or both sides if `squash`. The result is
    center-cropped to `size`, scaled to [0, 1], and normalized with `mean` and `std`.
    """

    size: int = 224
    mean: tuple[float, ...] = PIXEL_MEAN
    std: tuple[float, ...] = PIXEL_STD
    squash: bool = False
    interpolation: str = "bicubic"  # the name of a Pillow resampling filter
    crop_fraction: float = 1.0  # timm's crop_pct, at most 1

    @property
    def scaled_size(self) -> int:
        return math.floor(self.size / self.crop_fraction)

    def resize(self, pil_image: Image.Image, width: int, height: int) -> np.ndarray:
        """Return `pil_image` resized with `interpolation`, as uint8 [height, width, 3]."""
        if (
            self.interpolation == "bicubic"
            and pil_image.width * pil_image.height > MAX_PILLOW_RESIZE_AREA
        ):
            pixels = torch.from_numpy(np.array(pil_image))[None].permute(0, 3, 1, 2)
            pixels = functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
            return pixels[0].permute(1, 2, 0).numpy()
        resampling = Image.Resampling[self.interpolation.upper()]
        return np.asarray(pil_image.resize((width, height), resampling))


class ImageTransform(ABC):
    """A deterministic transform of an image into a square. Its `str` is part of the cache key."""

    @abstractmethod
    def get_min_decode_size(self, preprocessing: Preprocessing) -> int:
        """Return the minimum length of the shorter side at which an image may be decoded."""

    @abstractmethod
    def _resize_and_crop(
        self, image: ImageRef, pil_image: Image.Image, preprocessing: Preprocessing
    ) -> np.ndarray:
        """Transform `pil_image`, the decoded `image`, into uint8 [size, size, 3]."""

    def render_image(self, image: ImageRef, size: int) -> Image.Image:
        """Return the transformed `image` under CLIP's preprocessing at `size` pixels."""
        return Image.fromarray(self.load_pixels(image, [Preprocessing(size)])[0])

    def load_pixels(
        self, image: ImageRef, preprocessings: Sequence[Preprocessing]
    ) -> list[np.ndarray]:
        """Return uint8 [size, size, 3] per preprocessing. Equal decode sizes share one decode."""
        with image.open_decoder() as decode:
            return [
                self.apply_transform(image, decode, preprocessing)
                for preprocessing in preprocessings
            ]

    def apply_transform(
        self, image: ImageRef, decode: Decoder, preprocessing: Preprocessing
    ) -> np.ndarray:
        """Decode `image` with `decode`, and transform it into contiguous uint8 [size, size, 3]."""
        pil_image = decode(self.get_min_decode_size(preprocessing))
        return np.ascontiguousarray(self._resize_and_crop(image, pil_image, preprocessing))


@dataclass(frozen=True)
class CenterCrop(ImageTransform):
    """The evaluation transform of an encoder, as its `Preprocessing` defines it."""

    def get_min_decode_size(self, preprocessing: Preprocessing) -> int:
        return OVERSAMPLING * preprocessing.scaled_size

    def _resize_and_crop(
        self, image: ImageRef, pil_image: Image.Image, preprocessing: Preprocessing
    ) -> np.ndarray:
        size = preprocessing.size
        scaled_size = preprocessing.scaled_size
        shorter_side = min(pil_image.size)
        if preprocessing.squash:
            width = height = scaled_size
        elif max(pil_image.size) > MAX_ASPECT_RATIO * shorter_side:
            width = height = scaled_size
            pil_image = ImageOps.fit(pil_image, (width, height), Image.Resampling.BICUBIC)
        else:
            width = scaled_size * pil_image.width // shorter_side
            height = scaled_size * pil_image.height // shorter_side
        left = round((width - size) / 2)
        top = round((height - size) / 2)
        return preprocessing.resize(pil_image, width, height)[top : top + size, left : left + size]

    def __str__(self) -> str:
        return "centre"  # stored in cache keys, so the spelling must not change


@dataclass(frozen=True)
class RandomCrop(ImageTransform):
    """CoOp's training transform: a random resized crop and a horizontal flip.

    The random generator is seeded with the image's content hash and `seed`. `scale` is the range
    of the crop's area, as a fraction of the image's.
    """

    seed: str
    scale: tuple[float, float] = (0.08, 1.0)

    def get_min_decode_size(self, preprocessing: Preprocessing) -> int:
        return math.ceil(OVERSAMPLING * preprocessing.size / math.sqrt(self.scale[0]))

    def _resize_and_crop(
        self, image: ImageRef, pil_image: Image.Image, preprocessing: Preprocessing
    ) -> np.ndarray:
        box, is_flipped = self.sample_crop(image.key, pil_image.width, pil_image.height)
        pixels = preprocessing.resize(pil_image.crop(box), preprocessing.size, preprocessing.size)
        return pixels[:, ::-1] if is_flipped else pixels

    def sample_crop(self, image_key: str, width: int, height: int) -> tuple[CropBox, bool]:
        """Return ((left, top, right, bottom), is_flipped) for a decoded image of this size."""
        rng = random.Random(f"{image_key} {self.seed}")
        box = self._sample_box(width, height, rng)
        return box, rng.random() < 0.5

    def _sample_box(self, width: int, height: int, rng: random.Random) -> CropBox:
        for _ in range(MAX_CROP_ATTEMPTS):
            area = width * height * rng.uniform(*self.scale)
            aspect_ratio = MAX_CROP_ASPECT_RATIO ** rng.uniform(-1, 1)
            crop_width = round(math.sqrt(area * aspect_ratio))
            crop_height = round(math.sqrt(area / aspect_ratio))
            if 0 < crop_width <= width and 0 < crop_height <= height:
                left = int(rng.random() * (width - crop_width + 1))
                top = int(rng.random() * (height - crop_height + 1))
                break
        else:  # no sampled box fits an elongated image, so fall back to a center crop
            crop_width = min(width, round(height * MAX_CROP_ASPECT_RATIO))
            crop_height = min(height, round(width * MAX_CROP_ASPECT_RATIO))
            left = (width - crop_width) // 2
            top = (height - crop_height) // 2
        return left, top, left + crop_width, top + crop_height

    def __str__(self) -> str:
        return f"crop {self.seed} {float(self.scale[0])} {float(self.scale[1])}"


CENTER_CROP = CenterCrop()
