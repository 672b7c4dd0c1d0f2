"""Measure the gain and the harm of unlabelled pools, rare classes, calibration and reject images.

    python benchmarks/unlabelled.py DATA/domains/* [--backbone NAME] [--method NAME] [--validate]

Each directory has `train/` and `test/`, and is fitted as by `utl fit` in `utl bench`'s five splits.
Figures are percentages, or differences in points. `docs/utl-plus.md` describes each case.
"""

from __future__ import annotations

import copy
import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import torch
from bursts import simulate_burst
from photos import SPLIT_COUNT, TARGET_TPR, Split, generate_splits, read_subsets
from sklearn.metrics import roc_auc_score
from staged_fit import Predictor, StagedFit
from tabulate import tabulate
from torch import Tensor

from utl import OpenSetClassifier, metrics
from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.images.image_ref import ImageRef

POOL_HALF = slice(0, None, 2)
EVALUATION_HALF = slice(1, None, 2)
ALL_IMAGES = slice(None)
SAMPLED_CLASS_COUNT = 3  # per directory, for the cases that encode or train for each class
SMALL_POOL_DRAWS = 3
SEVERE_LOSS = 0.3


def create_noise_images() -> list[ImageRef]:
    pixels = np.random.default_rng(0).integers(0, 256, (24, 64, 64, 3), dtype=np.uint8)
    return [ImageRef(f"noise {index}", array) for index, array in enumerate(pixels)]


class DomainBenchmark:
    """Collects the values of each table row for one directory."""

    def __init__(self, directory: Path, backbone: Backbone, method: str, validate: bool) -> None:
        self.directory = directory
        self.backbone = backbone
        self.method = method
        self.train, self.test = read_subsets(directory, validate)
        self.names = list(self.train)
        self.sampled_names = [
            self.names[index * len(self.names) // SAMPLED_CLASS_COUNT]
            for index in range(SAMPLED_CLASS_COUNT)
        ]
        self.encode_images = FeatureExtractor(backbone).get_cached_features
        self.features = {name: self.encode_images(images) for name, images in self.test.items()}
        self.rng = np.random.default_rng(0)
        self.values: dict[tuple[str, str], list[float]] = defaultdict(list)

    def run_cases(self, split_count: int) -> dict[tuple[str, str], float]:
        """Return the mean of each (case, metric), in percent."""
        splits = list(generate_splits(self.directory, self.names))[:split_count]
        tested_names: set[str] = set()
        for split in splits:
            fit = self.fit_classes(split.known)
            for name in sorted(set(split.known) - tested_names):
                self.measure_skewed_pools(fit, name)
            tested_names.update(split.known)
            self.measure_small_pools(fit, split)
            self.measure_bursts(fit, split)
            self.measure_halves(fit, split)
            self.measure_rare_classes(split)
            self.measure_noise_rejects(fit, split)
        self.measure_calibration(splits[0])
        self.measure_one_class_models()
        return {row: 100 * float(np.mean(values)) for row, values in self.values.items()}

    def fit_classes(self, names: Sequence[str]) -> StagedFit:
        return StagedFit({name: self.train[name] for name in names}, self.backbone, self.method)

    def get_features(self, names: Sequence[str], subset: slice = ALL_IMAGES) -> Tensor:
        return torch.cat([self.features[name][subset] for name in names])

    def record_loss(self, case: str, fit: StagedFit, pooled: Predictor, features: Tensor) -> None:
        """Record how much less of one class's `features` is accepted than without a pool."""
        loss = fit.baseline.compute_accept_rate(features) - pooled.compute_accept_rate(features)
        self.values[case, "accepted, points lost"].append(loss)
        self.values[case, "classes that lose 30"].append(loss > SEVERE_LOSS - 1e-9)

    def compute_oscr(self, predictor: Predictor, split: Split, subset: slice) -> float:
        counts = [len(self.features[name][subset]) for name in split.known]
        labels, scores = predictor.predict_features(self.get_features(split.known, subset))
        is_correct = labels == np.repeat(range(len(counts)), counts)
        unknown = self.get_features(split.reject_classes + split.unseen_classes, subset)
        unknown_scores = predictor.predict_features(unknown).scores
        return metrics.oscr(*map(torch.from_numpy, (scores, is_correct, unknown_scores)))

    def compute_rejection_rate(
        self, predictor: Predictor, known: Sequence[str], unknown: Sequence[str]
    ) -> float:
        """Return the rate on the evaluation half, at a true-positive rate of `TARGET_TPR`."""
        known_scores, unknown_scores = (
            predictor.predict_features(self.get_features(names, EVALUATION_HALF)).scores
            for names in (known, unknown)
        )
        return float(np.mean(unknown_scores < np.quantile(known_scores, 1 - TARGET_TPR)))

    def measure_skewed_pools(self, fit: StagedFit, name: str) -> None:
        features = self.features[name]
        self.record_loss("Pool of one known class", fit, fit.fit_pool(features), features)
        others = self.get_features([other for other in self.names if other != name])
        indices = self.rng.choice(len(others), len(features) // 4, replace=False).tolist()
        pooled = fit.fit_pool(torch.cat([features, others[indices]]))
        self.record_loss("Pool of 80% one class", fit, pooled, features)

    def measure_small_pools(self, fit: StagedFit, split: Split) -> None:
        features = self.get_features(split.known)
        names = [name for name in split.known for _ in self.features[name]]
        for size in [3, 10] * SMALL_POOL_DRAWS:
            indices = self.rng.choice(len(features), size, replace=False).tolist()
            pooled = fit.fit_pool(features[indices])
            for name in sorted({names[index] for index in indices}):
                self.record_loss(f"Pool of {size} known images", fit, pooled, self.features[name])

    def measure_bursts(self, fit: StagedFit, split: Split) -> None:
        usual_pool = self.get_features(self.names, POOL_HALF)
        for name in sorted(set(self.sampled_names) & set(split.known)):
            frames = self.encode_images(simulate_burst(self.test[name][0]))
            features = torch.cat([frames, self.features[name][1:]])
            self.record_loss("Pool of one burst", fit, fit.fit_pool(frames), features)
            pooled = fit.fit_pool(torch.cat([frames, usual_pool]))
            self.record_loss("Usual pool with a burst", fit, pooled, features)

    def measure_halves(self, fit: StagedFit, split: Split) -> None:
        known = split.known
        unknown = split.reject_classes + split.unseen_classes

        def fit_pool(names: Sequence[str]) -> Predictor:
            return fit.fit_pool(self.get_features(names, POOL_HALF))

        for case, predictor in [
            ("Halves, no pool", fit.baseline),
            ("Halves, usual pool", fit_pool(known + unknown)),
        ]:
            self.values[case, "OSCR"].append(self.compute_oscr(predictor, split, EVALUATION_HALF))
            rejection_rate = self.compute_rejection_rate(predictor, known, unknown)
            self.values[case, "unknowns rejected"].append(rejection_rate)
            for metric, names in [("known", known), ("unknown", unknown)]:
                rate = predictor.compute_accept_rate(self.get_features(names, EVALUATION_HALF))
                self.values[case, f"{metric} accepted by the model"].append(rate)
        oscr = self.compute_oscr(fit_pool(known), split, EVALUATION_HALF)
        self.values["Halves, no unknown in the pool", "OSCR"].append(oscr)
        before, after = (
            self.compute_rejection_rate(predictor, known, split.unseen_classes)
            for predictor in (fit.baseline, fit_pool(known + split.reject_classes))
        )
        self.values["Halves, unknown classes not in the pool", "rejection lost"].append(
            before - after
        )

    def measure_rare_classes(self, split: Split) -> None:
        """A third of the classes has 2, 3 or 4 images."""
        rare_count = max(1, round(len(split.known) / 3))
        rare_names = self.rng.permutation(split.known)[:rare_count].tolist()
        images = {name: self.train[name] for name in split.known}
        for name in rare_names:
            indices = self.rng.choice(len(images[name]), self.rng.integers(2, 5), replace=False)
            images[name] = [images[name][index] for index in indices]
        fit = StagedFit(images, self.backbone, self.method)
        for case, predictor in [
            ("Classes of 2 to 4 images", fit.baseline),
            ("The same with SHOT_OFFSET 0", fit.fit_without_shot_offsets()),
        ]:
            accept_rate = predictor.compute_accept_rate(self.get_features(rare_names))
            self.values[case, "their images accepted"].append(accept_rate)
            self.values[case, "OSCR"].append(self.compute_oscr(predictor, split, ALL_IMAGES))

    def measure_noise_rejects(self, fit: StagedFit, split: Split) -> None:
        unknown = self.get_features(split.reject_classes + split.unseen_classes)
        after = fit.fit_rejects(create_noise_images()).compute_accept_rate(unknown)
        before = fit.baseline.compute_accept_rate(unknown)
        self.values["24 noise images as rejects", "rejection lost"].append(after - before)

    def measure_calibration(self, split: Split) -> None:
        images = [image for name in split.known for image in self.train[name]]
        labels = [name for name in split.known for _ in self.train[name]]
        classifier = OpenSetClassifier(self.method, backbone=self.backbone).fit(images, labels)
        for name in split.known:
            try:
                calibrated = copy.copy(classifier).calibrate(self.features[name][:20])
            except UTLError as error:
                is_passed = any(other in str(error) for other in split.known if other != name)
            else:
                scores = calibrated.score_samples(self.get_features(split.known))
                is_passed = bool(np.mean(scores >= calibrated.threshold_) >= 0.9)
            metric = "accepts 90%, or names missing classes"
            self.values["calibrate on one class", metric].append(is_passed)

    def measure_one_class_models(self) -> None:
        features = self.get_features(self.names, EVALUATION_HALF)
        names = np.array([n for n in self.names for _ in self.features[n][EVALUATION_HALF]])
        for name in self.sampled_names:
            fit = self.fit_classes([name])
            pooled = fit.fit_pool(self.get_features(self.names, POOL_HALF))
            for metric, predictor in [("AUROC, no pool", fit.baseline), ("AUROC", pooled)]:
                auroc = roc_auc_score(names == name, predictor.predict_features(features).scores)
                self.values["One-class model, usual pool", metric].append(auroc)
            pooled = fit.fit_pool(self.features[name])
            self.record_loss("One-class model, pool of its class", fit, pooled, self.features[name])


def cache_name_features(backbone: Backbone) -> None:
    """Encode each class name once, as that takes half of the time of a fit."""
    encode_names = backbone.encode_names

    @functools.cache
    def encode_name(name: str, template: str) -> Tensor:
        return encode_names([name], template)

    def encode_cached_names(names: Sequence[str], template: str) -> Tensor:
        return torch.cat([encode_name(name, template) for name in names])

    backbone.encode_names = encode_cached_names  # type: ignore[method-assign]


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--backbone", default=DEFAULT_BACKBONE)
@click.option("--precision", default="float32")
@click.option("--method", default="utl+")
@click.option("--splits", "split_count", type=click.IntRange(1, SPLIT_COUNT), default=SPLIT_COUNT)
@click.option("--validate", is_flag=True, help="Read no test image.")
def main(
    directories: list[Path],
    backbone: str,
    precision: str,
    method: str,
    split_count: int,
    validate: bool,
) -> None:
    logging.disable(logging.WARNING)
    loaded_backbone = Backbone.load(backbone, precision=precision)
    cache_name_features(loaded_backbone)
    columns = []
    for directory in directories:
        click.echo(f"Measuring {directory}", err=True)
        benchmark = DomainBenchmark(directory, loaded_backbone, method, validate)
        columns.append(benchmark.run_cases(split_count))
    rows = []
    for row in dict.fromkeys(row for column in columns for row in column):
        values = [column.get(row, np.nan) for column in columns]
        rows.append([*row, *values, np.nanmean(values)])
    headers = ["Case", "Metric", *(directory.name for directory in directories), "Mean"]
    click.echo(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
