"""Compare values of N and ε, and the differences of the authors' release, on the same shots.

UTL's two contexts are independent, so all variants share one closed context and train together.
Each is evaluated after the last epoch and, as in the release, after the epoch of the best test
accuracy. That selection uses test labels, and is shown only to explain the paper's figures.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import click
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.cache.feature_extractor import FeatureExtractor
from utl.cli.options import report_errors, root_option
from utl.data.benchmarks import get_benchmark
from utl.learning.basis import Basis
from utl.learning.support_set import Batch
from utl.methods.base import Problem, Stage
from utl.methods.utl import UTL, UTLSettings, compute_uls_losses
from utl.metrics import compute_metrics
from utl.scores import decide
from utl.training.loop import plan_stages
from utl.training.overrides import build_run_configs
from utl.training.run_config import RunConfig
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, read_words


def build_release_variants(problem: Problem, settings: UTLSettings) -> dict[str, UTL]:
    """Return models that each differ from `utl` in one respect, as the release does."""
    backbone = problem.backbone
    orthogonal_model = UTL.build(problem, settings)
    orthogonal_model.mixture.data = nn.init.orthogonal_(
        torch.empty(orthogonal_model.mixture.shape), generator=orthogonal_model.generator
    ).to(backbone.device)
    underscore_model = UTL.build(problem, settings)
    words = [
        ", ".join(lemma.replace(" ", "_") for lemma in entry.split(", "))
        for entry in filter(problem.word_filter.allows, read_words(BASIS_WORDS_FILE))
    ]
    basis = Basis.from_words(backbone, words, settings.basis_size, settings.word_length)
    underscore_model.basis = basis.vectors.to(backbone.device)
    return {"orthogonal W": orthogonal_model, "underscores": underscore_model}


def compute_logits(models: list[UTL], features: Tensor) -> list[Tensor]:
    """Return the closed logits of the first model, followed by the open logits of every model."""
    backbone = models[0].backbone
    class_tokens = models[0].names
    prompts = [backbone.prompts(models[0].closed_ctx, class_tokens)]
    for model in models:
        unknown_tokens = [torch.cat([word, model.full_stop]) for word in model.unknown_tokens()]
        prompts.append(backbone.prompts(model.open_ctx, [*class_tokens, *unknown_tokens]))
    return [backbone.logits(features, text) for text in backbone.text_tower(*prompts)]


def iter_epoch_metrics(
    config: RunConfig,
    problem: Problem,
    variants: dict[str, UTL],
    features: Tensor,
    labels: list[int],
) -> Iterator[dict[str, object]]:
    """Train all variants, and yield the test metrics of each epoch, variant and score rule."""
    models = list(variants.values())
    closed_weight = config.settings.closed_weight

    def compute_loss(batch: Batch) -> Tensor:
        closed_logits, *open_logits = compute_logits(models, batch.features)
        loss = closed_weight * functional.cross_entropy(closed_logits, batch.labels)
        for model, logits in zip(models, open_logits, strict=True):
            smoothing = model.settings.smoothing
            losses = compute_uls_losses(logits, batch.labels, closed_logits.shape[1], smoothing)
            loss = loss + (1 - closed_weight) * losses.mean()
        return loss

    parameters = [models[0].closed_ctx]
    for model in models:
        parameters += [model.open_ctx, model.mixture]
    (trainer,) = plan_stages([Stage(parameters, compute_loss)], config.optimizer)
    for epoch in trainer.epochs:
        for batch in problem.batch_source.iter_batches(epoch):
            trainer.run_step(batch)
        trainer.scheduler.step()
        with torch.no_grad():
            closed_logits, *open_logits = map(Tensor.cpu, compute_logits(models, features))
        for variant, logits in zip(variants, open_logits, strict=True):
            for rule, scores in decide(closed_logits, logits).scores.items():
                metrics = compute_metrics(labels, closed_logits.argmax(dim=1), scores)
                yield {"epoch": epoch + 1, "variant": variant, "score": rule, **metrics}


@click.command(help=__doc__)
@click.argument("dataset")
@click.option("--run", "runs", type=(int, int), multiple=True, required=True, metavar="SPLIT SEED")
@click.option("--words", type=(int, float), multiple=True, default=[(1, 0.1)], metavar="N EPSILON")
@click.option("--release", is_flag=True, help="Also try the release's W and basis names.")
@click.option("--crops", default=0, help="INPUT.CROPS.")
@click.option("--backbone", default="ViT-B/16", show_default=True)
@click.option("--epochs", default=50, show_default=True)
@click.option("--precision", default="float32", help="Of training. Tests use float32 features.")
@root_option
@report_errors()
def main(
    dataset: str,
    runs: list[tuple[int, int]],
    words: list[tuple[int, float]],
    release: bool,
    crops: int,
    backbone: str,
    epochs: int,
    precision: str,
    root: str,
) -> None:
    keys = {"MODEL.BACKBONE.NAME": backbone, "OPTIM.MAX_EPOCH": epochs, "INPUT.CROPS": crops}
    (config,) = build_run_configs([UTL], keys)
    test_extractor = FeatureExtractor(config.load_backbone())
    train_extractor = FeatureExtractor(replace(config, precision=precision).load_backbone())
    selected_epochs = []
    for split, seed in runs:
        (task,) = get_benchmark(dataset).make_tasks(root, [split], [16], [seed])
        problem = config.build_problem(task, train_extractor)
        variants = {
            f"N = {word_count}, ε = {smoothing}": UTL.build(
                problem, replace(config.settings, n_unknown=word_count, smoothing=smoothing)
            )
            for word_count, smoothing in words
        }
        if release:
            variants |= build_release_variants(problem, config.settings)
        features = test_extractor.get_cached_features([sample.image for sample in task.test])
        features = features.to(problem.backbone.device)
        labels = [sample.label for sample in task.test]
        metrics = pd.DataFrame(iter_epoch_metrics(config, problem, variants, features, labels))
        best_epoch = metrics["epoch"][metrics["accuracy"].idxmax()]
        for selection, epoch in {"last": epochs, "best test accuracy": best_epoch}.items():
            selected_epochs.append(metrics[metrics["epoch"] == epoch].assign(selection=selection))
    groups = pd.concat(selected_epochs).groupby(["selection", "score", "variant"], sort=False)
    means = groups[["epoch", "accuracy", "auroc", "oscr"]].mean()
    click.echo(means.to_string(float_format="%.2f"))


if __name__ == "__main__":
    main()
