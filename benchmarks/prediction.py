"""Time `utl predict --fast` from JPEG files to predictions, against the baseline runtimes.

The baselines use UTL's decoding and head. All are warmed up, and their timings are interleaved.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from precisions import fit_splits
from runtimes import build_baselines
from timed_encoder import TimedEncoder
from timing import Measurements, time_once
from torch import Tensor
from torch.nn import functional

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.model import ImagePrediction, Model
from utl.encoders.backbone import Backbone
from utl.encoders.image_encoder import ImageEncoder
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef
from utl.images.transforms import CENTER_CROP
from utl.learning.support_set import subsample_evenly

IMAGE_COUNT = 64  # test images per data set
CHUNK_SIZE = 32  # images per timing, after which the next runtime runs
CALIBRATION_IMAGE_COUNT = 128  # training images, for OpenVINO's int8


class BaselineFeatureExtractor(FeatureExtractor):
    def __init__(
        self, backbone: Backbone, encode_functions: Mapping[str, Callable[[Tensor], Tensor]]
    ) -> None:
        super().__init__(backbone)
        self.encode_functions = encode_functions  # keyed by encoder name

    def encode_pixels(self, pixels: Sequence[np.ndarray], encoder: ImageEncoder) -> Tensor:
        inputs = encoder.normalize_pixels(torch.from_numpy(np.stack(pixels))).contiguous()
        return functional.normalize(self.encode_functions[encoder.name](inputs).float()).cpu()


def _subsample_batches(images: Sequence[ImageRef], count: int, batch_size: int) -> list[ImageRef]:
    """Return at most `count` evenly spaced images, in full batches: baseline graphs are static."""
    indices = subsample_evenly(
        torch.arange(len(images)), min(count, len(images)) // batch_size * batch_size
    )
    return [ImageRef(images[index].name) for index in indices.tolist()]


def _build_baseline_extractors(
    backbone: Backbone, shots: Sequence[ImageRef]
) -> dict[str, FeatureExtractor]:
    """Return the baselines in the backbone's precision, and in int8 if `shots` can calibrate it."""
    encode_functions: dict[str, dict[str, Callable[[Tensor], Tensor]]] = defaultdict(dict)
    for encoder in backbone.image_encoders:
        resolution = encoder.resolution
        batch_size = encoder.micro_batch_size
        crops = [CENTER_CROP.load_pixels(image, [encoder.preprocessing])[0] for image in shots]
        inputs = torch.from_numpy(np.array(crops, np.uint8).reshape(-1, resolution, resolution, 3))
        calibration = (
            encoder.normalize_pixels(inputs).contiguous().split(batch_size) if shots else ()
        )
        timed_encoder = TimedEncoder(encoder.name, backbone.image_device, random_weights=False)
        example = torch.zeros(batch_size, 3, resolution, resolution, device=timed_encoder.device)
        with tempfile.TemporaryDirectory() as directory:
            for name, encode in build_baselines(
                timed_encoder, example, [backbone.precision], directory, calibration
            ):
                encode_functions[name][encoder.name] = encode
    return {
        name: BaselineFeatureExtractor(backbone, functions)
        for name, functions in encode_functions.items()
    }


def time_prediction(
    directories: Sequence[Path], name: str, device: str, calibrate: bool
) -> Measurements:
    """Return each runtime's seconds per image, and its agreement with the default in percent."""
    backbone = Backbone.load(name, device, "auto")
    batch_size = FeatureExtractor(backbone).batch_size
    shots = [image for directory in directories for image in list_images(directory / "train")]
    with torch.no_grad():
        baselines = _build_baseline_extractors(
            backbone,
            _subsample_batches(shots, CALIBRATION_IMAGE_COUNT, batch_size) if calibrate else [],
        )
    seconds = defaultdict[str, float](float)
    labels = defaultdict[str, list](list)

    @torch.no_grad()
    def predict_chunk(model: Model, name: str, images: Sequence[ImageRef]) -> None:
        results = model.predict_images(images, feature_extractor=encoders[name])
        labels[name] += [
            result.prediction.label for result in results if isinstance(result, ImagePrediction)
        ]

    for directory in directories:
        classifier, images, _ = next(fit_splits(directory, backbone))
        model = classifier.model_
        images = _subsample_batches(images, IMAGE_COUNT, batch_size)
        encoders = {
            "default": FeatureExtractor(backbone),
            "fast": model.fast_extractor,
            **baselines,
        }
        for encoder in encoders.values():
            encoder.encode_uncached(images[:batch_size])
        for start in range(0, len(images), CHUNK_SIZE):
            for name in encoders:
                seconds[name] += time_once(
                    partial(predict_chunk, model, name, images[start : start + CHUNK_SIZE])
                )
    measurements = {"folder_photos": float(len(labels["default"]))}
    for name, runtime_labels in labels.items():
        measurements[f"folder_{name}_seconds"] = seconds[name] / len(runtime_labels)
        measurements[f"folder_{name}_same"] = 100 * np.mean(
            np.equal(runtime_labels, labels["default"])
        )
    baseline_seconds = [
        measurements[f"folder_{name}_seconds"] for name in baselines if "int8" not in name
    ]
    return measurements | {"folder_peer_seconds": min(baseline_seconds)}
