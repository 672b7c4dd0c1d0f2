"""Measure the variance of zero-shot CLIP's OSCR on DATASET over random class splits.

Uses further seeds of the rule that generates the splits of CIFAR-100 and Tiny-ImageNet-Hard. All
classes outside a split's known classes are unknown.
"""

from __future__ import annotations

import click
import numpy as np
import torch

from utl.cache.feature_extractor import FeatureExtractor
from utl.cli.options import report_errors, root_option
from utl.data.benchmarks import get_benchmark
from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.metrics import UNKNOWN, compute_metrics
from utl.scores import compute_msp

SPLITS_PER_GROUP = 5  # the paper averages five splits


def compute_split_oscr(logits: torch.Tensor, classes: np.ndarray, known: np.ndarray) -> float:
    """Return the OSCR of `logits` [images, all classes] for targets `classes` [images]."""
    labels = np.full(logits.shape[1], UNKNOWN)
    labels[known] = range(len(known))
    logits = logits[:, known]
    scores = compute_msp(logits, len(known))
    return compute_metrics(labels[classes], logits.argmax(dim=1), scores)["oscr"]


@click.command(help=__doc__)
@click.argument("dataset")
@click.option(
    "--groups",
    type=click.IntRange(1),
    default=200,
    show_default=True,
    help="Groups of five splits.",
)
@click.option("--backbone", default="ViT-B/16", show_default=True)
@root_option
@report_errors()
@torch.no_grad()
def main(dataset: str, groups: int, backbone: str, root: str) -> None:
    benchmark = get_benchmark(dataset)
    data = benchmark.read_dataset(root)
    clip = Backbone.load(backbone)
    categories = sorted(data.categories, key=lambda category: category.id)
    images = [data.test[category.id] for category in categories]
    features = FeatureExtractor(clip).get_cached_features(
        [image for class_images in images for image in class_images]
    )
    text = clip.encode_names([category.name for category in categories], DEFAULT_TEMPLATE)
    logits = clip.logits(features.to(clip.device), text).cpu()
    classes = np.repeat(range(len(images)), list(map(len, images)))

    known_count = len(benchmark.splits[0]["known"])
    permutations = (
        np.random.RandomState(seed).permutation(len(images))
        for seed in range(SPLITS_PER_GROUP * groups)
    )
    split_oscrs = np.array(
        [
            compute_split_oscr(logits, classes, permutation[:known_count])
            for permutation in permutations
        ]
    )
    means = split_oscrs.reshape(groups, SPLITS_PER_GROUP).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    click.echo(
        f"{len(split_oscrs)} splits: {split_oscrs.mean():.2f} ± {split_oscrs.std(ddof=1):.2f}"
    )
    click.echo(f"The first five: {means[0]:.2f}")
    click.echo(f"95% of the means of five: {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
