"""A perceptual hash: some hundred bytes that duplicates share and that cannot restore the image.

Its *spectrum* holds the magnitudes of the DCT coefficients, without sign or orientation. It is
invariant to recompression, resizing, brightness, flips and 90-degree rotations. Its *color
histogram* is approximately invariant to other rotations and to crops.
"""

from __future__ import annotations

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional

THUMBNAIL_SIDE = 48
MIN_DECODED_SIDE = 4 * THUMBNAIL_SIDE
LUMA_FREQUENCIES = 20
CHROMA_FREQUENCIES = 6
# The upper triangles of the Y, Cb and Cr coefficients, and the means of Cb and Cr.
SPECTRUM_BYTES = 2 + sum(
    side * (side + 1) // 2 for side in (LUMA_FREQUENCIES, CHROMA_FREQUENCIES, CHROMA_FREQUENCIES)
)
HISTOGRAM_BINS = 8  # per channel


def make_thumbnail(pil_image: Image.Image) -> np.ndarray:
    """Return a YCbCr thumbnail, uint8 [3, THUMBNAIL_SIDE, THUMBNAIL_SIDE]."""
    resized = pil_image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.LANCZOS)
    return np.asarray(resized.convert("YCbCr")).transpose(2, 0, 1)


def compute_perceptual_hash(pil_image: Image.Image) -> np.ndarray:
    """Return the spectrum followed by the color histogram, uint8 [bytes]."""
    planes = make_thumbnail(pil_image).astype(float)
    parts = (_compute_spectrum(planes), _compute_color_histogram(planes))
    return np.concatenate([(255 * part / part.max()).round() for part in parts]).astype(np.uint8)


def get_spectrum_vectors(hashes: Tensor) -> Tensor:
    """Return the spectra in `hashes` [images, bytes] as unit vectors."""
    return functional.normalize(hashes[:, :SPECTRUM_BYTES].float())


def get_color_vectors(hashes: Tensor) -> Tensor:
    """Return the color histograms in `hashes` [images, bytes] as unit vectors."""
    return functional.normalize(hashes[:, SPECTRUM_BYTES:].float())


def _compute_spectrum(planes: np.ndarray) -> np.ndarray:
    positions = np.arange(THUMBNAIL_SIDE) + 0.5
    basis = np.cos(np.outer(np.arange(LUMA_FREQUENCIES), positions) * np.pi / THUMBNAIL_SIDE)
    magnitudes = np.abs(basis @ planes @ basis.T) / THUMBNAIL_SIDE
    rows, columns = np.triu_indices(LUMA_FREQUENCIES)
    # Natural image spectra fall off as 1/f. Multiplying by f whitens them and drops the DC term.
    whitened = (magnitudes[:, rows, columns] + magnitudes[:, columns, rows]) * np.hypot(
        rows, columns
    )
    chroma_spectra = whitened[1:, columns < CHROMA_FREQUENCIES].ravel()
    chroma_means = planes[1:].mean(axis=(1, 2))  # distinguishes uniform images
    return np.concatenate([whitened[0], chroma_spectra, 1 + chroma_means])


def _compute_color_histogram(planes: np.ndarray) -> np.ndarray:
    """Return the root of a soft YCbCr histogram, center-weighted as crops change the border."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, THUMBNAIL_SIDE)] * 2)
    weights = (1 - x**2 - y**2).clip(0).ravel()
    values = planes.reshape(3, -1) - [[0], [88], [88]]  # chroma is rarely outside 88 to 168
    positions = (values / [[255], [80], [80]]).clip(0, 1) * (HISTOGRAM_BINS - 1)
    luma, blue, red = (1 - np.abs(positions[:, None] - np.arange(HISTOGRAM_BINS)[:, None])).clip(0)
    return np.sqrt((luma[:, None] * blue) @ (red * weights).T).ravel()
