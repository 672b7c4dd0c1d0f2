"""Random crops on a GPU: each image is decoded once, kept as uint8, and resampled there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.prefetch import prefetch_batches
from utl.encoders.backbone import Backbone
from utl.images.image_ref import ImageRef
from utl.images.transforms import Preprocessing, RandomCrop

# Per run, as a fraction of the GPU's memory. Images beyond it are decoded again in every epoch.
MAX_RESIDENT_FRACTION = 1 / 64
DECODE_BATCH_SIZE = 32


def supports_device_crops(backbone: Backbone) -> bool:
    """PyTorch's antialiased resampling reproduces only these two of Pillow's filters."""
    return backbone.device.type == "cuda" and all(
        encoder.preprocessing.interpolation in ("bicubic", "bilinear")
        for encoder in backbone.image_encoders
    )


def resize_crop(
    image: Tensor, box: tuple[int, int, int, int], is_flipped: bool, preprocessing: Preprocessing
) -> Tensor:
    """Resample `box` of uint8 [3, height, width] to float32 [3, size, size], without rounding."""
    left, top, right, bottom = box
    crop = image[None, :, top:bottom, left:right]
    if is_flipped:
        crop = crop.flip(-1)
    mode = preprocessing.interpolation
    return functional.interpolate(crop.float(), preprocessing.size, mode=mode, antialias=True)[0]


class DeviceCropEncoder:
    """Encodes the crops of a `RandomCrop`, whose `scale` must be the same in every call."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        self.extractor = extractor
        self.device = extractor.backbone.device
        total_bytes = torch.cuda.get_device_properties(self.device).total_memory
        self._free_bytes = MAX_RESIDENT_FRACTION * total_bytes
        self._resident_images: dict[ImageRef, Tensor] = {}

    def encode(self, images: Sequence[ImageRef], view: RandomCrop) -> Tensor:
        """Return the features [images, ...] on the device, without waiting for its kernels."""
        encoders = self.extractor.backbone.image_encoders
        min_side = max(view.get_min_decode_size(encoder.preprocessing) for encoder in encoders)
        crops: list[list[Tensor]] = [[] for _ in encoders]
        for image, pixels in zip(images, self._iter_pixels(images, min_side), strict=True):
            box, is_flipped = view.sample_crop(image.key, pixels.shape[2], pixels.shape[1])
            for encoder, encoder_crops in zip(encoders, crops, strict=True):
                encoder_crops.append(resize_crop(pixels, box, is_flipped, encoder.preprocessing))
        features = []
        for encoder, encoder_crops in zip(encoders, crops, strict=True):
            batch = torch.stack(encoder_crops).round_().clamp_(0, 255).permute(0, 2, 3, 1)
            batch = batch.to(torch.uint8, memory_format=torch.contiguous_format)
            features.append(encoder.encode_uint8(batch, self.extractor.patches))
        return self.extractor.backbone.join(features)

    def _iter_pixels(self, images: Sequence[ImageRef], min_side: int) -> Iterator[Tensor]:
        """Yield each image as uint8 [3, height, width] on the device."""
        is_resident = [image in self._resident_images for image in images]
        missing_images = [image for image in images if image not in self._resident_images]
        decoded = self._iter_decoded(missing_images, min_side)
        for image, resident in zip(images, is_resident, strict=True):
            yield self._resident_images[image] if resident else next(decoded)

    def _iter_decoded(self, images: Sequence[ImageRef], min_side: int) -> Iterator[Tensor]:
        batches = prefetch_batches(
            lambda image: np.array(image.open(min_side)), images, DECODE_BATCH_SIZE
        )
        for arrays, errors in batches:
            for error in errors.values():
                raise error
            for image, array in arrays:
                pixels = torch.from_numpy(array).to(self.device).permute(2, 0, 1).contiguous()
                if pixels.nbytes <= self._free_bytes:
                    self._free_bytes -= pixels.nbytes
                    self._resident_images[image] = pixels
                yield pixels
