"""Compare the training crops of `utl`, paired on the same shots and initial parameters.

Each run is evaluated on the test set, and on a validation set of training images that are not
shots, so that a default can be chosen without test images. The authors' release reports the epoch
of the best test accuracy. That selection uses test labels, and is shown only as an explanation.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
import pandas as pd
import torch
from scipy import stats

from utl.cache.feature_extractor import FeatureExtractor
from utl.data.benchmarks import get_benchmark
from utl.data.task import UNKNOWN, Task
from utl.images.image_ref import Sample
from utl.methods.utl import UTL
from utl.metrics import compute_metrics
from utl.scores import decide
from utl.training.batched_runs import train_batched_runs
from utl.training.loop import TrainingHook, TrainingState
from utl.training.overrides import build_run_configs

VALIDATION_IMAGES_PER_CLASS = 25

type Row = dict[str, object]


def select_validation_samples(task: Task) -> list[Sample]:
    """Return the last training images of every class, by name, that are not shots."""
    labels = {category.id: label for label, category in enumerate(task.known)}
    shot_names = {sample.image.name for sample in task.train}
    return [
        Sample(image, labels.get(class_id, UNKNOWN))
        for class_id, images in task.train_pool.items()
        for image in sorted(images, key=lambda image: image.name)[-VALIDATION_IMAGES_PER_CLASS:]
        if image.name not in shot_names
    ]


class TextFeatureRecorder(TrainingHook):
    """Keeps the closed and open text features of every epoch."""

    def __init__(self) -> None:
        self.text_features: list[tuple[torch.Tensor, ...]] = []

    @torch.no_grad()
    def on_epoch_end(self, state: TrainingState) -> None:
        assert isinstance(state.model, UTL)
        self.text_features.append(state.model.text_features())


def evaluate_run(
    task: Task, extractor: FeatureExtractor, recorder: TextFeatureRecorder
) -> list[Row]:
    backbone = extractor.backbone
    rows: list[Row] = []
    for subset, samples in {
        "test": task.test,
        "validation": select_validation_samples(task),
    }.items():
        features = extractor.get_cached_features([sample.image for sample in samples]).to(
            backbone.device
        )
        labels = [sample.label for sample in samples]
        epochs = {"last": len(recorder.text_features) - 1}
        if subset == "test":
            targets = torch.tensor(labels, device=backbone.device)
            correct_counts = [
                ((features @ closed.T).argmax(dim=1) == targets).sum()
                for closed, _ in recorder.text_features
            ]
            epochs["best test accuracy"] = int(torch.stack(correct_counts).argmax())
        for selection, epoch in epochs.items():
            logits = [
                backbone.logits(features, text).cpu() for text in recorder.text_features[epoch]
            ]
            scores = decide(*logits).scores["msp"]
            metrics = compute_metrics(labels, logits[0].argmax(dim=1), scores)
            rows.append({"subset": subset, "selection": selection, "epoch": epoch + 1, **metrics})
    return rows


def run_variant(tasks: Sequence[Task], keys: dict[str, object]) -> list[Row]:
    (config,) = build_run_configs([UTL], keys)
    extractor = FeatureExtractor(config.load_backbone())
    recorders: dict[int, TextFeatureRecorder] = {}

    def create_state(task_index: int) -> TrainingState:
        state = config.create_training_state(config.build_problem(tasks[task_index], extractor))
        recorders[task_index] = TextFeatureRecorder()
        state.hooks.append(recorders[task_index])
        return state

    rows = []
    for task_index, outcome in train_batched_runs(range(len(tasks)), create_state):
        if isinstance(outcome, Exception):
            raise outcome
        task = tasks[task_index]
        run = {"crops": config.crops, "split": task.split, "seed": task.seed}
        rows += [run | row for row in evaluate_run(task, extractor, recorders.pop(task_index))]
    return rows


def summarize_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return means, and the OSCR gain over the first variant with its 95% interval over splits."""
    is_baseline = (runs["crops"] == runs["crops"].iloc[0]) & (runs["selection"] == "last")
    baseline = runs[is_baseline][["subset", "split", "seed", "oscr"]]
    runs = runs.merge(baseline, on=["subset", "split", "seed"], suffixes=("", "_baseline"))
    runs["gain"] = runs["oscr"] - runs["oscr_baseline"]
    variant = ["subset", "selection", "crops"]
    by_split = runs.groupby([*variant, "split"])[
        ["epoch", "accuracy", "auroc", "oscr", "gain"]
    ].mean()
    summary = by_split.groupby(variant).mean()
    gains = by_split.groupby(variant)["gain"]
    summary["interval"] = gains.sem() * stats.t.ppf(0.975, gains.count() - 1)
    return summary


@click.command(help=__doc__)
@click.argument("dataset")
@click.option("--crops", "crop_counts", multiple=True, default=[0, 1, 8, -1], help="INPUT.CROPS.")
@click.option("--seed", "seeds", multiple=True, default=[1, 2, 3], help="Split i adds 100 i.")
@click.option("--backbone", default="ViT-B/16", show_default=True)
@click.option("--precision", default="float32", show_default=True)
@click.option("--epochs", default=50, show_default=True)
@click.option("--root", envvar="DATA", default="", help="The data root.")
@click.option("--csv", "csv_path", type=Path, help="Also write every run's metrics to this file.")
def main(
    dataset: str,
    crop_counts: Sequence[int],
    seeds: Sequence[int],
    backbone: str,
    precision: str,
    epochs: int,
    root: str,
    csv_path: Path | None,
) -> None:
    benchmark = get_benchmark(dataset)
    splits = benchmark.choose_splits()
    tasks = benchmark.make_tasks(root, splits, [16], seeds, seed_per_split=True)
    keys = {
        "MODEL.BACKBONE.NAME": backbone,
        "MODEL.PRECISION": precision,
        "OPTIM.MAX_EPOCH": epochs,
    }
    runs = pd.DataFrame(
        [row for crops in crop_counts for row in run_variant(tasks, keys | {"INPUT.CROPS": crops})]
    )
    if csv_path:
        runs.to_csv(csv_path, index=False)
    click.echo(summarize_runs(runs).to_string(float_format="%.2f"))


if __name__ == "__main__":
    main()
