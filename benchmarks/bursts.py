"""Simulated bursts: the frames that a hand-held camera takes of one subject."""

from __future__ import annotations

import numpy as np
from PIL import Image

from utl.images.image_ref import ImageRef

FRAME_COUNT = 8


def simulate_burst(image: ImageRef) -> list[ImageRef]:
    """Return crops of 80% to 92% of the side of `image`, each rotated by up to 4 degrees."""
    pil_image = image.open().convert("RGB")
    rng = np.random.default_rng(0)
    frames = []
    for index in range(FRAME_COUNT):
        scale = rng.uniform(0.8, 0.92)
        left, top = rng.uniform(0.02, 0.98 - scale, 2)
        box = np.array([left, top, left + scale, top + scale]) * (pil_image.size * 2)
        frame = pil_image.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC).crop(tuple(box))
        frames.append(ImageRef(f"{image.name} frame {index}", np.asarray(frame)))
    return frames
