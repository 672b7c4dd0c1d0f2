"""Mapping of high-bit-depth pixel values to the range 0 to 255.

A file rarely declares its effective bit depth: a 16-bit file may hold 12-bit sensor values. A set
of such images therefore shares one intensity range, and a single image's range is inferred.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 31, 32)
NO_DATA_MAGNITUDE = 1e30  # geospatial rasters mark missing values with the largest float
OVERSHOOT_FRACTION = 0.25  # filtered float images exceed their nominal range by up to this much
TAIL_FRACTION = 0.001  # of the values at each end, such as hot pixels, which a range ignores
DEFAULT_SAMPLE_SIZE = 2**15

IntensityRange = tuple[float, float]  # the values that map to black and to white


def to_8_bits(values: np.ndarray, levels: IntensityRange) -> np.ndarray:
    """Map `levels` linearly to 0 to 255, and clip. NaN maps to 0."""
    black, white = levels
    scaled = (values.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(scaled + 0.5).clip(0, 255).astype(np.uint8)


def sample_values(arrays: Iterable[np.ndarray], size: int = DEFAULT_SAMPLE_SIZE) -> np.ndarray:
    """Return about `size` evenly strided values of each array, without NaN and no-data values."""
    sample = np.concatenate([array.ravel()[:: (array.size // size) | 1] for array in arrays])
    valid_values = sample[np.abs(sample.astype(np.float64)) < NO_DATA_MAGNITUDE]
    return valid_values if len(valid_values) else np.zeros(1, sample.dtype)


def compute_percentile_range(sample: np.ndarray) -> IntensityRange:
    """Return the range of `sample` without `TAIL_FRACTION` of its values at each end."""
    sorted_values = np.sort(sample)
    tail_count = int(TAIL_FRACTION * len(sample))
    black = float(sorted_values[tail_count])
    white = float(sorted_values[-1 - tail_count])
    return black, white if white > black else black + 1


def infer_intensity_range(sample: np.ndarray) -> IntensityRange:
    """Return the smallest standard range that contains `sample`, the values of one image."""
    low, high = compute_percentile_range(sample)
    if low < -OVERSHOOT_FRACTION * high or high >= 2 ** BIT_DEPTHS[-1]:
        return low, high  # physical measurements, such as a CT scan
    if sample.dtype.kind == "f":
        for white in (1, 255):
            if np.mean(sample > (1 + OVERSHOOT_FRACTION) * white) <= TAIL_FRACTION:
                return 0, white
    step = 2 ** (_infer_bit_depth(sample.astype(np.float64)) - 8)
    offset = (step - 1) / 2  # makes `to_8_bits` truncate the low bits instead of rounding
    return offset, offset + 255 * step


def _infer_bit_depth(sample: np.ndarray) -> int:
    """Return the smallest depth that holds `sample`.

    A dark 8-bit image that was scaled to a larger depth is recognized by its quantization step.
    """
    candidates = [depth for depth in BIT_DEPTHS if np.mean(sample >= 2**depth) <= TAIL_FRACTION]
    if candidates[0] > 8:
        for depth in reversed(candidates):
            for step in (2 ** (depth - 8), (2**depth - 1) / 255):
                residuals = np.abs(sample - np.round(sample / step) * step)
                if np.mean(residuals >= 1) <= TAIL_FRACTION:
                    return depth
    return candidates[0]
