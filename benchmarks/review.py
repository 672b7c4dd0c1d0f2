"""Simulate `utl review` on directories that have `train/` and `test/`, using the true labels.

    python benchmarks/review.py DATA/domains/* [--backbone NAME] [--precision bfloat16] [--validate]

In each of `utl bench`'s five splits, every second test image of a class can be annotated, and the
rest are evaluated after a refit. A known image is annotated with its class, and an unknown image as
a reject. As on the page, the images of a cluster that share a label cost one annotation. With
--validate it reads no test image: each class's training images are split 6 : 6 : 4.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import click
import numpy as np
from photos import ImagesByClass, generate_splits
from tabulate import tabulate
from torch import Tensor

from utl import OpenSetClassifier, metrics
from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.classifier.fitting.original_set import OriginalSet
from utl.classifier.fitting.refit import refit_model
from utl.classifier.model import Model
from utl.data.records import REJECT_LABEL, ImageRecord
from utl.encoders.backbone import Backbone
from utl.images.class_directories import read_classes
from utl.web.predictions import ReviewPredictions
from utl.web.review_images import ReviewImages

BUDGETS = (20, 50)
COLUMNS = ("Images annotated", "OSCR", "Rejected", "Kept")


def read_subsets(directory: Path, validate: bool) -> list[ImagesByClass]:
    """Return the training, review and evaluation images."""
    train = read_classes(directory / "train")
    if validate:
        return [{name: train[name][subset] for name in train} for subset in np.s_[:6, 6:12, 12:]]
    test = read_classes(directory / "test")
    return [train, *({name: test[name][half::2] for name in test} for half in (0, 1))]


def order_annotations(
    predictions: ReviewPredictions, targets: Mapping[str, str]
) -> list[list[str]]:
    """Return the image keys of each annotation, in the order in which the page shows them."""
    groups, *queues = predictions.queues
    steps = [
        [key for key in group if targets[key] == target]
        for group in groups
        for target in dict.fromkeys(targets[key] for key in group)
    ]
    grouped = {key for group in groups for key in group}
    remaining = dict.fromkeys(chain(*queues, predictions.to_page_data()["queues"]["all"]))
    return steps + [[key] for key in remaining if key not in grouped]


def evaluate_model(model: Model, features: Tensor, targets: Sequence[str]) -> list[float]:
    predictions = model.predict_features(features)
    known = np.array(targets) != REJECT_LABEL
    scores = np.array([prediction.score for prediction in predictions])
    is_correct = np.array([prediction.nearest for prediction in predictions]) == np.array(targets)
    accepted = scores >= model.metadata.threshold
    oscr = metrics.oscr(scores[known], is_correct[known], scores[~known])
    return [100 * float(x) for x in (oscr, 1 - accepted[~known].mean(), accepted[known].mean())]


def simulate_review(
    directory: Path, backbone: Backbone, method: str, validate: bool
) -> dict[str, np.ndarray]:
    """Return the metrics [splits, columns] of each annotation strategy."""
    train, review_set, test = read_subsets(directory, validate)
    extractor = FeatureExtractor(backbone)
    metrics_by_strategy = defaultdict(list)
    test_features = extractor.get_cached_features(
        [image for images in test.values() for image in images]
    )
    for split_index, (known, _, _) in enumerate(generate_splits(directory, list(train))):
        shots = {image: name for name in known for image in train[name]}
        classifier = OpenSetClassifier(method, backbone=backbone).fit(list(shots), shots.values())
        model = classifier.model_
        target_by_class = {name: name if name in known else REJECT_LABEL for name in train}
        review_images = ReviewImages(
            model, [image for selection in review_set.values() for image in selection], None
        )
        images = review_images.images
        predictions = ReviewPredictions(model, review_images, OriginalSet.from_model(model))
        targets = {
            image.key: target_by_class[name] for name in review_set for image in review_set[name]
        }
        expected = [target_by_class[name] for name in test for _ in test[name]]
        steps = order_annotations(predictions, targets)
        shuffled = (
            np.random.default_rng(split_index).permutation(predictions.non_training_keys).tolist()
        )
        strategies: dict[str, list[str]] = {"No annotation, refitted": []}
        for budget in BUDGETS:
            strategies[f"{budget}, at random"] = shuffled[:budget]
            strategies[f"{budget}, in the page's order"] = selection = [
                key for step in steps[:budget] for key in step
            ]
            strategies[f"{budget}, as many images at random"] = shuffled[: len(selection)]
        metrics_by_strategy["Before"].append([0, *evaluate_model(model, test_features, expected)])
        for strategy, keys in strategies.items():
            annotations = [ImageRecord(images[key], targets[key], is_picked=True) for key in keys]
            refitted = refit_model(
                model,
                annotations,
                [images[key] for key in predictions.non_training_keys if key not in keys],
            )
            metrics_by_strategy[strategy].append(
                [len(keys), *evaluate_model(refitted, test_features, expected)]
            )
    return {strategy: np.array(rows) for strategy, rows in metrics_by_strategy.items()}


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--backbone", default=DEFAULT_BACKBONE)
@click.option("--precision", default="float32")
@click.option("--method", default="utl+")
@click.option("--validate", is_flag=True)
def main(
    directories: list[Path], backbone: str, precision: str, method: str, validate: bool
) -> None:
    loaded_backbone = Backbone.load(backbone, precision=precision)
    results = []

    def print_table(title: str, metrics_by_strategy: Mapping[str, np.ndarray]) -> None:
        rows = [
            [strategy, *values.mean(axis=0)] for strategy, values in metrics_by_strategy.items()
        ]
        click.echo(f"{tabulate(rows, [title, *COLUMNS], floatfmt='.1f')}\n")

    for directory in filter(Path.is_dir, directories):
        results.append(simulate_review(directory, loaded_backbone, method, validate))
        print_table(directory.name, results[-1])
    pooled = {
        strategy: np.concatenate([result[strategy] for result in results])
        for strategy in results[0]
    }
    print_table("Mean", pooled)
    for budget in BUDGETS:
        gains = (pooled[f"{budget}, in the page's order"] - pooled[f"{budget}, at random"])[:, 1:]
        errors = gains.std(axis=0, ddof=1) / len(gains) ** 0.5
        parts = map("{} {:+.2f} ± {:.2f}".format, COLUMNS[1:], gains.mean(axis=0), errors)
        click.echo(f"Gain over random order after {budget}, ± standard error: {', '.join(parts)}")


if __name__ == "__main__":
    main()
