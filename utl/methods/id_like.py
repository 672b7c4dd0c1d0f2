"""ID-like prompts (Bai et al., CVPR 2024): outlier prompts, learned from off-target crops.

Paper: ID-like Prompt Learning for Few-Shot Out-of-Distribution Detection.
Code: github.com/ycfate/ID-like. This follows its fork github.com/Beauty-Wu/ID-like
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.learning.batch_source import describe_crops
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Problem, Stage, above_zero, at_least_zero, require_setting
from utl.methods.coop import ContextLearner, ContextSettings
from utl.methods.settings import OptimiserSettings
from utl.scores import Decision


@dataclass(frozen=True)
class IDLikeSettings(ContextSettings):
    outlier_prompts: int = above_zero(100)  # C
    crops: int = above_zero(256)  # random crops per support image, drawn once and cached
    kept_crops: int = above_zero(32)  # the number of inlier crops, and of outlier crops
    outlier_weight: float = at_least_zero(0.3)
    diversity_weight: float = at_least_zero(0.2)

    def __post_init__(self) -> None:
        expected = f"at most half of CROPS ({self.crops})"
        require_setting(2 * self.kept_crops <= self.crops, "KEPT_CROPS", self.kept_crops, expected)


def compute_outlier_loss(logits: Tensor, class_count: int) -> Tensor:
    """Return the mean log of the total probability of the first `class_count` columns."""
    return (logits.softmax(dim=1)[:, :class_count].sum(dim=1) + 1e-16).log().mean()


def compute_diversity_loss(text_features: Tensor) -> Tensor:
    """Return the mean of max(0, cosine) over all pairs of `text_features` [prompts, dim]."""
    prompt_count = len(text_features)
    cosines = (text_features @ text_features.T).triu(diagonal=1)
    return cosines.relu().sum() / max(1, prompt_count * (prompt_count - 1) // 2)


def compute_known_log_odds(logits: Tensor, class_count: int) -> Tensor:
    """Return the log-odds of the first `class_count` columns, which do not saturate into ties."""
    logits = logits.double()
    return logits[:, :class_count].logsumexp(dim=1) - logits[:, class_count:].logsumexp(dim=1)


class IDLikeHead(Head):
    kind = "id-like"
    classes: Tensor  # [classes, dim], multiplied by the logit scale
    outliers: Tensor  # [outlier prompts, dim], scaled likewise

    def forward(self, features: Tensor) -> Decision:
        logits = features @ torch.cat([self.classes, self.outliers]).T
        class_count = len(self.classes)
        return Decision(
            logits[:, :class_count], {"odds": compute_known_log_odds(logits, class_count)}
        )


class IDLike(ContextLearner):
    name = "id-like"
    trainer = "OpenIDLike"
    Settings = IDLikeSettings
    score_rules = ("odds",)
    encodes_text_per_image = True
    default_optimiser = OptimiserSettings(
        "adamw",
        lr=0.005,
        max_epoch=3,
        warmup_epoch=0,
        lr_scheduler="single_step",
        weight_decay=0.01,
    )
    default_batch_size = 1

    def __init__(self, backbone: Backbone, problem: Problem, settings: IDLikeSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.support_set = problem.shots
        self.views = problem.batch_config.make_random_crops(settings.crops)
        self.zero_shot_features = backbone.encode_names(problem.class_names, DEFAULT_TEMPLATE)
        (self.full_stop,) = backbone.embed_names([""], settings.n_ctx + 1)  # after a 1-token name
        self.ctx = self.random_parameter(settings.n_ctx, backbone.width)
        self.outlier_ctx = self.random_parameter(settings.n_ctx, backbone.width)
        self.outlier_names = self.random_parameter(settings.outlier_prompts, 1, backbone.width)

    def text_features(self) -> Tensor:
        """Return the text features of all prompts, [classes + outlier prompts, dim]."""
        outliers = [torch.cat([name, self.full_stop]) for name in self.outlier_names]
        return torch.cat(
            self.backbone.text_tower(
                self.backbone.prompts(self.ctx, self.names),
                self.backbone.prompts(self.outlier_ctx, outliers),
            )
        )

    def load_ranked_crops(self, batch: Batch) -> Tensor:
        """Return crop features [images, crops, dim], by descending similarity to the class name."""
        crop_count = len(self.views)
        crops = self.support_set.load_features(
            batch.rows.repeat_interleave(crop_count), self.views * len(batch.rows)
        )
        crops = crops.unflatten(0, (-1, crop_count))
        similarities = crops @ self.zero_shot_features[batch.labels, :, None]
        return crops.take_along_dim(similarities.argsort(dim=1, descending=True), dim=1)

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        class_count = len(self.names)
        text_features = self.text_features()
        logits = self.backbone.logits(self.load_ranked_crops(batch), text_features)
        inlier_logits = logits[:, : settings.kept_crops].flatten(0, 1)
        outlier_logits = logits[:, -settings.kept_crops :].flatten(0, 1)
        inlier_labels = batch.labels.repeat_interleave(settings.kept_crops)
        return (
            functional.cross_entropy(inlier_logits, inlier_labels)
            + settings.outlier_weight * compute_outlier_loss(outlier_logits, class_count)
            + settings.diversity_weight * compute_diversity_loss(text_features[class_count:])
        )

    def stages(self) -> list[Stage]:
        return [Stage(list(self.parameters()), self.loss)]

    def describe_augmentation(self, configured: str) -> str:
        return describe_crops(self.settings.crops)

    def head(self) -> Head:
        scaled = self.backbone.logit_scale * self.text_features()
        class_count = len(self.names)
        return IDLikeHead(classes=scaled[:class_count], outliers=scaled[class_count:])
