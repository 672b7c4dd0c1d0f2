"""Measure the calibration of `utl fit` on directories that have `train/` and `test/`.

    python benchmarks/photos.py DATA/domains/* [--backbone NAME] [--precision bfloat16] [--validate]

For each directory and each of `utl bench`'s five splits, it fits the known classes twice: with
--keep, and with --false-accept and 4 reject images for each of half the unknown classes.
With --validate it reads no test image: a quarter of the training images are held out instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from sklearn.metrics import adjusted_rand_score
from tabulate import tabulate
from torch import from_numpy

from utl import OpenSetClassifier
from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.evaluation.evaluator import Reliability
from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.classifier.sorting.clustering import cluster_features
from utl.data.splits import resolve_num_known, sample_known_classes
from utl.encoders.backbone import Backbone
from utl.images.class_directories import read_classes
from utl.images.image_ref import ImageRef

SPLIT_COUNT = 5
TARGET_TPR = 0.95
TARGET_FPR = 0.05

ImagesByClass = dict[str, list[ImageRef]]


class Split(NamedTuple):
    known: list[str]
    reject_classes: list[str]  # the unknown classes that provide reject images
    unseen_classes: list[str]


def read_subsets(directory: Path, validate: bool) -> tuple[ImagesByClass, ImagesByClass]:
    train = read_classes(directory / "train")
    if not validate:
        return train, read_classes(directory / "test")
    train_counts = {name: len(images) * 3 // 4 for name, images in train.items()}
    return {name: train[name][: train_counts[name]] for name in train}, {
        name: train[name][train_counts[name] :] for name in train
    }


def generate_splits(directory: Path, names: list[str]) -> Iterator[Split]:
    for index in range(SPLIT_COUNT):
        known = list(
            sample_known_classes(names, resolve_num_known(0, len(names), directory.name), index)
        )
        unknown = np.random.default_rng(index).permutation(sorted({*names} - {*known})).tolist()
        yield Split(known, unknown[: len(unknown) // 2], unknown[len(unknown) // 2 :])


def evaluate_calibration(
    directory: Path, backbone: Backbone, method: str, rejects_per_class: int, validate: bool
) -> dict[str, float]:
    """Return means over the splits, in percent. The calibration error pools all splits."""
    train, test = read_subsets(directory, validate)
    extractor = FeatureExtractor(backbone)
    metrics = defaultdict(list)
    test_features = {
        name: extractor.get_cached_features(images).numpy() for name, images in test.items()
    }
    probabilities, correct = [], []

    def get_features(names: Sequence[str]) -> np.ndarray:
        return np.concatenate([test_features[name] for name in names])

    def get_targets(names: Sequence[str], subset: ImagesByClass) -> list[str]:
        return [name for name in names for _ in subset[name]]

    for split in generate_splits(directory, list(train)):
        shots = [image for name in split.known for image in train[name]]
        rejects = [
            image for name in split.reject_classes for image in train[name][:rejects_per_class]
        ]
        labels = get_targets(split.known, train)
        unknown = split.reject_classes + split.unseen_classes
        baseline = OpenSetClassifier(method, backbone=backbone, keep=TARGET_TPR).fit(shots, labels)
        with_rejects = OpenSetClassifier(method, backbone=backbone, false_accept=TARGET_FPR)
        with_rejects.fit(shots, labels, reject=rejects)

        def compute_accept_rate(
            classifier: OpenSetClassifier, names: list[str], threshold: float
        ) -> float:
            return 100 * float(np.mean(classifier.score_samples(get_features(names)) >= threshold))

        metrics["Kept"].append(compute_accept_rate(baseline, split.known, baseline.threshold_))
        metrics["Rejected"].append(
            100 - compute_accept_rate(baseline, unknown, baseline.threshold_)
        )
        for classifier, stage in ((baseline, "before"), (with_rejects, "after")):
            threshold = float(
                np.quantile(classifier.score_samples(get_features(split.known)), 1 - TARGET_TPR)
            )
            metrics[f"Shown,\n{stage}"].append(
                compute_accept_rate(classifier, split.reject_classes, threshold)
            )
            metrics[f"Others,\n{stage}"].append(
                compute_accept_rate(classifier, split.unseen_classes, threshold)
            )
        metrics["False accepts,\nestimated"].append(100 * (with_rejects.false_accept_ or 0))
        metrics["False accepts"].append(
            compute_accept_rate(with_rejects, split.reject_classes, with_rejects.threshold_)
        )
        metrics["Kept then"].append(
            compute_accept_rate(with_rejects, split.known, with_rejects.threshold_)
        )

        top_predictions = [top for (top,) in baseline.predict_top(get_features(split.known), k=1)]
        probabilities += [probability for _, probability in top_predictions]
        pairs = zip(top_predictions, get_targets(split.known, test), strict=True)
        correct += [label == target for (label, _), target in pairs]
        metrics["Groups"].append(
            evaluate_clustering(get_features(unknown), get_targets(unknown, test), baseline)
        )
    means = {name: float(np.mean(values)) for name, values in metrics.items()}
    return means | {
        "Calibration\nerror": Reliability.from_predictions(probabilities, correct).error
    }


def evaluate_clustering(
    features: np.ndarray, targets: list[str], classifier: OpenSetClassifier
) -> float:
    """Return 100 times the adjusted Rand index of the clusters that --sort-into creates."""
    cluster_ids = -1 - np.arange(len(features))
    for index, rows in enumerate(
        cluster_features(from_numpy(features), classifier.model_.metadata.class_distance)
    ):
        cluster_ids[rows] = index
    return 100 * float(adjusted_rand_score(targets, cluster_ids))


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--backbone", default=DEFAULT_BACKBONE)
@click.option("--precision", default="float32")
@click.option("--method", default="utl+")
@click.option("--rejects", default=4, help="Reject images per reject class.")
@click.option("--validate", is_flag=True)
def main(
    directories: list[Path],
    backbone: str,
    precision: str,
    method: str,
    rejects: int,
    validate: bool,
) -> None:
    loaded_backbone = Backbone.load(backbone, precision=precision)
    rows = {
        directory.name: evaluate_calibration(directory, loaded_backbone, method, rejects, validate)
        for directory in directories
    }
    titles = list(next(iter(rows.values())))
    rows["Mean"] = {name: float(np.mean([row[name] for row in rows.values()])) for name in titles}
    cells = [[name, *row.values()] for name, row in rows.items()]
    click.echo(tabulate(cells, ["", *titles], floatfmt=".1f"))


if __name__ == "__main__":
    main()
