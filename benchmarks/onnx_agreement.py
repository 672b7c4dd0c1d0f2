"""Evaluate ONNX exports on directories that have `train/` and `test/`.

    python benchmarks/onnx_agreement.py DATA/domains/* [--backbone NAME] [--int8] [--every N]

For each directory it fits the known classes of `utl bench`'s first split, and exports the model.
A new process predicts the test images with onnxruntime, on one thread.
"""

from __future__ import annotations

import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from precisions import Predictions, fit_splits
from tabulate import tabulate
from timing import get_peak_gigabytes

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.encoders.backbone import Backbone

COLUMNS = ["", "Images", "MB", "Memory, MB", "ms", "Agreement", "OSCR", "PyTorch OSCR"]


def predict_with_onnx(file: Path, paths: Sequence[str]) -> tuple[Predictions, float, float]:
    """Return the predictions, the peak memory increase in MB, and the median ms per image."""
    initial_gigabytes = get_peak_gigabytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    outputs = []
    seconds = []
    for path in paths:
        start = time.process_time()
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        outputs.append(session.run(None, {"image": np.asarray(image)})[:3])
        seconds.append(time.process_time() - start)
    predictions = Predictions(*map(np.array, zip(*outputs, strict=True)))
    return (
        predictions,
        1000 * (get_peak_gigabytes() - initial_gigabytes),
        1000 * float(np.median(seconds)),
    )


def evaluate_export(
    directory: Path, backbone: Backbone, int8: bool, stride: int, validate: bool
) -> list:
    classifier, images, targets = next(fit_splits(directory, backbone, validate))
    images, targets = images[::stride], targets[::stride]
    expected = Predictions.from_model(
        classifier.model_, FeatureExtractor(backbone).get_cached_features(images)
    )
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as export_directory, executor:
        classifier.to_onnx(file := Path(export_directory, "model.onnx"), int8=int8)
        actual, *costs = executor.submit(
            predict_with_onnx, file, [image.name for image in images]
        ).result()
        quality = (
            actual.compute_agreement(expected),
            actual.compute_oscr(targets),
            expected.compute_oscr(targets),
        )
        return [len(images), file.stat().st_size / 1e6, *costs, *quality]


@click.command(help=__doc__)
@click.argument(
    "directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option("--backbone", "name", default=DEFAULT_BACKBONE, show_default=True)
@click.option("--int8", is_flag=True)
@click.option("--every", "stride", default=1, metavar="N", help="Use only every N-th test image.")
@click.option("--validate", is_flag=True, help="Read no test image.")
def main(directories: Sequence[Path], name: str, int8: bool, stride: int, validate: bool) -> None:
    backbone = Backbone.load(name, "cpu")
    outputs = {
        directory.name: evaluate_export(directory, backbone, int8, stride, validate)
        for directory in directories
    }
    outputs["Mean"] = np.mean(list(outputs.values()), axis=0).tolist()
    click.echo(tabulate([[name, *row] for name, row in outputs.items()], COLUMNS, floatfmt=".1f"))


if __name__ == "__main__":
    main()
