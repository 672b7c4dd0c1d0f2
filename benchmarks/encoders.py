"""Time CLIP's training step and text encoder against the reference implementation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from statistics import fmean

import reference_utl
import torch
from timed_encoder import TimedEncoder
from timing import Measurements, time_median, time_once
from torch import Tensor
from torch.nn import functional

from utl.cache.feature_extractor import FeatureExtractor
from utl.data.task import read_categories, read_splits
from utl.encoders.backbone import Backbone
from utl.encoders.linear import FrozenLinear
from utl.learning.support_set import Batch, SupportSet
from utl.methods.base import Problem, Stage
from utl.methods.settings import OptimiserSettings
from utl.methods.utl import UTL, UTLSettings
from utl.training.batched_step import BatchedStepRunner
from utl.training.loop import plan_stages
from utl.training.step import TrainingStep
from utl.vocabulary.word_filter import WordFilter

REFERENCE_CHUNK_SIZE = 25  # prompts; the reference time is extrapolated from one chunk
BATCH_SIZE = 32
SPLIT_COUNT = 5


def get_imagenet_names(name_count: int) -> list[str]:
    return list(
        islice(cycle(category.name for category in read_categories("imagenet1k")), name_count)
    )


def get_tinyimagenet_names(split: int) -> list[str]:
    by_id = {category.id: category.name for category in read_categories("tinyimagenet")}
    return [by_id[wnid] for wnid in read_splits("tinyimagenet")[split]["known"]]


def create_context(backbone: Backbone) -> Tensor:
    return (0.02 * torch.randn(16, backbone.width)).to(backbone.device).requires_grad_()


def time_text_pass(backbone: Backbone, names: Sequence[str]) -> float:
    """Return the seconds of a forward and a backward pass over the prompts of `names`."""
    context = create_context(backbone)
    prompts = backbone.prompts(context, backbone.embed_names(names, len(context)))
    return time_once(lambda: backbone.text_tower(prompts)[0].sum().backward())


class PromptBenchmark:
    """Prompt learning timings of an OpenAI CLIP model, in UTL's encoders and in open_clip's."""

    def __init__(self, encoder: TimedEncoder) -> None:
        self.encoder = encoder
        self.clip = encoder.module
        self.backbone = encoder.build_backbone()
        self.names = get_tinyimagenet_names(0)
        resolution = self.backbone.resolution
        self.pixels = torch.randn(BATCH_SIZE, 3, resolution, resolution).to(encoder.device)
        features = functional.normalize(torch.randn(BATCH_SIZE, self.backbone.dim))
        labels = torch.arange(BATCH_SIZE) % len(self.names)
        self.batch = Batch(features.to(encoder.device), labels.to(encoder.device))

    def _build_model(self, names: Sequence[str]) -> UTL:
        support_set = SupportSet([], FeatureExtractor(self.backbone), seed=1)
        return UTL.build(Problem(names, support_set, WordFilter()), UTLSettings())

    def time_step(self) -> Measurements:
        clip = self.clip
        names = self.names
        batch = self.batch
        model = self._build_model(names)

        def compute_reference_loss(batch: Batch) -> Tensor:
            encoded = clip.encode_image(self.pixels, normalize=True)
            return reference_utl.compute_utl_loss(clip, model, names, encoded, batch.labels)

        def compute_truncated_loss(batch: Batch) -> Tensor:
            return reference_utl.compute_utl_loss(
                clip, model, names, batch.features, batch.labels, truncate=True
            )

        stages = [
            Stage(list(model.parameters()), loss)
            for loss in (compute_reference_loss, compute_truncated_loss, model.loss)
        ]
        settings = OptimiserSettings()
        reference_trainer, truncated_trainer, utl_trainer = plan_stages(stages, settings)
        models = [self._build_model(get_tinyimagenet_names(split)) for split in range(SPLIT_COUNT)]
        steps = [
            TrainingStep(plan_stages(split_model.stages(), settings)[0], batch)
            for split_model in models
        ]
        runner = BatchedStepRunner()
        return {
            "cut_step_seconds": time_median(lambda: truncated_trainer.run_step(batch), 3),
            "plain_step_seconds": time_median(lambda: reference_trainer.run_step(batch), 1),
            "fast_step_seconds": time_median(lambda: utl_trainer.run_step(batch), 20),
            "batched_step_seconds": time_median(lambda: runner.run_step(steps), 10) / SPLIT_COUNT,
            "step_flop": self._count_step_flops(model),
            "batched_step_flop": fmean(map(self._count_step_flops, models)),
        }

    def _count_step_flops(self, model: UTL) -> float:
        """Return the forward and backward FLOPs of both contexts and the unknown word."""
        token_count = 2 * (1 + 16 + sum(map(len, model.names))) + 20 + len(model.full_stop)
        return 2 * self.encoder.count_flops(token_count, 2 * len(model.names) + 1)

    def time_text_encoder(self) -> Measurements:
        names = get_imagenet_names(1000)
        context = create_context(self.backbone)

        def run_chunk() -> None:
            reference_utl.encode_prompts(
                self.clip, context, names[:REFERENCE_CHUNK_SIZE]
            ).sum().backward()

        token_count = 17 + sum(map(len, self.backbone.embed_names(names, 16)))
        return {
            "plain_text_seconds": time_median(run_chunk, 2) * len(names) / REFERENCE_CHUNK_SIZE,
            "fast_text_seconds": min(time_text_pass(self.backbone, names) for _ in range(2)),
            "text_flop": 2 * self.encoder.count_flops(token_count, len(names)),
        }

    def time_coop_step(self) -> Measurements:
        """Time one training step of CoOp's implementation."""
        context = create_context(self.backbone)

        def compute_logits() -> Tensor:
            text = reference_utl.encode_prompts(self.clip, context, self.names)
            return self.clip.encode_image(self.pixels, normalize=True) @ text.T

        return {"coop_step_seconds": time_once(lambda: compute_logits().sum().backward())}


def measure_peak_flops(device: torch.device) -> float:
    """Return the peak float32 matmul FLOP/s over PyTorch's default backend and UTL's."""
    rates = []
    for row_count, in_features, out_features in ((2048, 2048, 2048), (1576, 768, 3072)):
        x, weight = (
            torch.randn(name_count, in_features, device=device)
            for name_count in (row_count, out_features)
        )
        layer = FrozenLinear(weight, torch.zeros(out_features, device=device))
        for matmul in (partial(layer, x), partial(torch.mm, x, weight.T)):
            rates.append(
                2
                * row_count
                * in_features
                * out_features
                / min(time_once(matmul) for _ in range(6))
            )
    return max(rates)
