"""Measure how predictions change in another precision, and with `utl predict --fast`.

    python benchmarks/precisions.py DATA/domains/* [--backbone NAME] [--validate]

For each directory and each of `utl bench`'s five splits, it fits a model in `--precision`, then
predicts the test images in every precision and with the cascade of --fast.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from photos import generate_splits, read_subsets
from tabulate import tabulate
from torch import Tensor

from utl import OpenSetClassifier, metrics
from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.cascade import Cascade
from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.classifier.model import Model
from utl.encoders.backbone import Backbone
from utl.images.image_ref import ImageRef
from utl.metrics import UNKNOWN

PRECISIONS = ("float32", "bfloat16", "int8")
COLUMNS = ["Agreement", "OSCR", "Both encoders"]


class Predictions(NamedTuple):
    nearest: np.ndarray  # class indices
    known: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_model(cls, model: Model, features: Tensor) -> Predictions:
        index = model.metadata.labels.index
        predictions = model.predict_features(features)
        rows = [
            (index(prediction.nearest), prediction.label is not None, prediction.score)
            for prediction in predictions
        ]
        return cls(*map(np.array, zip(*rows, strict=True)))

    def compute_agreement(self, other: Predictions) -> float:
        labels, other_labels = (
            np.where(predictions.known, predictions.nearest, UNKNOWN)
            for predictions in (self, other)
        )
        return 100 * float(np.mean(labels == other_labels))

    def compute_oscr(self, targets: np.ndarray) -> float:
        known = targets != UNKNOWN
        scores = torch.tensor(self.scores)
        is_correct = torch.tensor(self.nearest == targets)
        return 100 * metrics.oscr(scores[known], is_correct[known], scores[~known])


def fit_splits(
    directory: Path, backbone: Backbone, validate: bool = False
) -> Iterator[tuple[OpenSetClassifier, list[ImageRef], np.ndarray]]:
    """Yield each split's classifier, all test images, and their target class indices."""
    train, test = read_subsets(directory, validate)
    for known, *_ in generate_splits(directory, list(train)):
        shots, names = zip(*((image, name) for name in known for image in train[name]), strict=True)
        classifier = OpenSetClassifier(backbone=backbone).fit(shots, names)
        index = {
            label: class_index
            for class_index, label in enumerate(classifier.model_.metadata.labels)
        }
        targets = [index.get(name, UNKNOWN) for name in test for _ in test[name]]
        yield classifier, [image for name in test for image in test[name]], np.array(targets)


def simulate_cascade(model: Model, features: Tensor) -> tuple[Tensor, float]:
    """Return the features that --fast computes, and the percentage that need both encoders."""
    if not isinstance(fast := model.fast_extractor, Cascade):
        return features, 100
    first_features = fast.backbone.split(features)[0]
    estimates = fast.backbone.join([first_features, fast.feature_estimator(first_features)])
    uncertain_indices = fast.find_uncertain(estimates)
    estimates[uncertain_indices] = features[uncertain_indices]
    return estimates, 100 * len(uncertain_indices) / len(features)


def evaluate_precisions(
    directory: Path, fit_backbone: Backbone, other_backbones: Sequence[Backbone], validate: bool
) -> dict[str, np.ndarray]:
    """Return the `COLUMNS` of each mode, as means over the splits in percent."""
    mode_metrics = defaultdict(list)
    for classifier, images, targets in fit_splits(directory, fit_backbone, validate):
        model = classifier.model_
        expected = Predictions.from_model(
            model, FeatureExtractor(fit_backbone).get_cached_features(images)
        )
        modes = {
            backbone.precision: (FeatureExtractor(backbone).get_cached_features(images), 100.0)
            for backbone in other_backbones
        }
        modes["--fast"] = simulate_cascade(
            model, FeatureExtractor(model.fast_extractor.backbone).get_cached_features(images)
        )
        for name, (features, both_encoders_percent) in modes.items():
            actual = Predictions.from_model(model, features)
            mode_metrics[name].append(
                [
                    actual.compute_agreement(expected),
                    actual.compute_oscr(targets),
                    both_encoders_percent,
                ]
            )
    return {name: np.mean(rows, axis=0) for name, rows in mode_metrics.items()}


@click.command(help=__doc__)
@click.argument(
    "directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option("--backbone", "name", default=DEFAULT_BACKBONE, show_default=True)
@click.option("--precision", default="auto", show_default=True)
@click.option("--validate", is_flag=True, help="Read no test image.")
def main(directories: Sequence[Path], name: str, precision: str, validate: bool) -> None:
    fit_backbone, *other_backbones = (
        Backbone.load(name, "cpu", precision_name) for precision_name in (precision, *PRECISIONS)
    )
    results = {
        directory.name: evaluate_precisions(directory, fit_backbone, other_backbones, validate)
        for directory in directories
    }
    for mode in [*PRECISIONS, "--fast"]:
        rows = {directory: mode_metrics[mode] for directory, mode_metrics in results.items()}
        rows["Mean"] = np.mean(list(rows.values()), axis=0)
        cells = [[directory, *row] for directory, row in rows.items()]
        click.echo(tabulate(cells, [mode, *COLUMNS], floatfmt=".2f") + "\n")


if __name__ == "__main__":
    main()
