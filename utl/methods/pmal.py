"""PMAL (Lu et al., AAAI 2022), adapted: prototypes mined from robust, diverse training images.

Paper: arXiv 2203.08569. No code was found: docs/other-methods.md says what is unverified.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Problem, Stage, above_zero, at_least_zero
from utl.methods.feature_baselines import StandardizedHead, StandardizedMethod, gather_targets
from utl.scores import Decision

MAX_REFERENCE_COUNT = 4096  # bounds the distances per image, so mining takes linear time
RIDGE = 0.01  # times the mean variance; a small support set has a singular covariance


@dataclass(frozen=True)
class PMALSettings:
    dim: int = above_zero(128)  # of the embedding
    prototypes: int = above_zero(10)  # the maximum per class
    robust_share: float = above_zero(0.7, maximum=1)  # relative to the class's top robustness
    margin: float = at_least_zero(0.5)


def whiten_embeddings(embeddings: Tensor) -> Tensor:
    """Return coordinates in which Euclidean distances equal Mahalanobis distances."""
    centered = (embeddings - embeddings.mean(dim=0)).double()
    variances, axes = torch.linalg.eigh(centered.T @ centered / len(centered))
    return centered @ axes / (variances + RIDGE * variances.mean()).clamp_min(1e-12).sqrt()


def compute_log_robustness(first: Tensor, second: Tensor) -> Tensor:
    """Return -‖v¹ - v²‖ [images], for the embeddings [images, dim] of two networks.

    v is the vector of an image's distances to the reference images in one embedding.
    """
    stride = math.ceil(len(first) / MAX_REFERENCE_COUNT)
    norms = []
    for first_chunk, second_chunk in zip(first.split(1024), second.split(1024), strict=True):
        first_distances = torch.cdist(first_chunk, first[::stride])
        second_distances = torch.cdist(second_chunk, second[::stride])
        norms.append((first_distances - second_distances).norm(dim=1))
    return -torch.cat(norms)


def select_prototypes(
    points: Tensor, robustness: Tensor, min_ratio: float, max_count: int
) -> Tensor:
    """Return the indices of one class's robust `points` that are farthest from more robust ones."""
    order = robustness.argsort(descending=True, stable=True)
    candidates = order[robustness[order] >= robustness.max() + math.log(min_ratio)]
    pairwise_distances = torch.cdist(points[candidates], points[candidates])
    not_more_robust = torch.ones_like(pairwise_distances, dtype=torch.bool).triu()
    nearest = pairwise_distances.masked_fill(not_more_robust, math.inf).amin(dim=1)
    return candidates[nearest.argsort(descending=True, stable=True)[:max_count]]


def compute_set_distances(embeddings: Tensor, prototypes: Tensor, present: Tensor) -> Tensor:
    """Return D [images, classes]: 1 - the cosine to an attention-weighted sum of prototypes.

    `prototypes` is [classes, slots, dim], and `present` [classes, slots] marks the filled slots.
    """
    products = torch.einsum("id,kpd->kip", embeddings, prototypes)
    scaled = products / math.sqrt(embeddings.shape[1])
    weights = scaled.masked_fill(~present[:, None], -math.inf).softmax(dim=2)
    # The norms of the sums come from Gram matrices, which avoids a tensor [classes, images, dim].
    squared_norms = (weights @ (prototypes @ prototypes.transpose(1, 2)) * weights).sum(dim=2)
    norms = (squared_norms * embeddings.square().sum(dim=1)).clamp_min(1e-12).sqrt()
    return 1 - ((weights * products).sum(dim=2) / norms).T


def compute_margin_loss(distances: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the mean of max(0, D_y - min_{k ≠ y} D_k + margin)."""
    other_distances = distances.scatter(1, labels[:, None], math.inf).amin(dim=1)
    return (gather_targets(distances, labels) - other_distances + margin).relu().mean()


class PMALHead(StandardizedHead):
    """Takes the logits from the classifier, and the score from the smallest set distance."""

    kind = "pmal"
    class_weight: Tensor  # [classes, outputs]
    class_bias: Tensor
    prototypes: Tensor  # [classes, slots, outputs]
    present: Tensor  # [classes, slots]

    def forward(self, features: Tensor) -> Decision:
        embeddings = self.embed(features)
        logits = functional.linear(embeddings.relu(), self.class_weight, self.class_bias)
        distances = compute_set_distances(embeddings, self.prototypes, self.present)
        return Decision(logits, {"distance": -distances.amin(dim=1).double()})


class PMAL(StandardizedMethod):
    """Stage 1 trains two classifiers. Stage 2 trains the first with the mined prototypes."""

    name = "pmal"
    trainer = "OpenPMAL"
    Settings = PMALSettings
    score_rules = ("distance",)
    prototypes: Tensor  # [classes, slots, dim]: standardized features
    present: Tensor  # [classes, slots]: all False until stage 2

    def __init__(self, backbone: Backbone, problem: Problem, settings: PMALSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.support_set = problem.shots
        class_count = len(problem.class_names)
        self.embedding = self.create_linear(backbone.dim, settings.dim)
        self.output = self.create_linear(settings.dim, class_count)
        self.second = nn.Sequential(
            self.create_linear(backbone.dim, settings.dim),
            nn.ReLU(),
            self.create_linear(settings.dim, class_count),
        )
        shape = (class_count, settings.prototypes)
        device = backbone.device
        self.register_buffer("prototypes", torch.zeros(*shape, backbone.dim, device=device))
        self.register_buffer("present", torch.zeros(shape, dtype=torch.bool, device=device))

    @torch.no_grad()
    def mine_prototypes(self) -> tuple[Tensor, Tensor]:
        """Return values for the buffers `prototypes` and `present`, from the current networks."""
        support_set = self.support_set

        def embed_support_set(layer: nn.Module) -> Tensor:
            batches = support_set.centres()
            embeddings = [layer(self.standardize_features(batch.features)) for batch in batches]
            return whiten_embeddings(torch.cat(embeddings))

        embeddings = embed_support_set(self.embedding)
        robustness = compute_log_robustness(embeddings, embed_support_set(self.second[0]))
        prototypes = torch.zeros_like(self.prototypes)
        present = torch.zeros_like(self.present)
        for label, slots in enumerate(prototypes):
            indices = (support_set.labels == label).nonzero()[:, 0]
            if len(indices):  # a fold may lack a class
                selected = select_prototypes(
                    embeddings[indices], robustness[indices], self.settings.robust_share, len(slots)
                )
                indices = indices[selected]
                slots[: len(indices)] = self.standardize_features(
                    support_set.features(indices.cpu())
                )
            present[label, : max(1, len(indices))] = True
        return prototypes, present

    def compute_pretraining_loss(self, batch: Batch) -> Tensor:
        inputs = self.standardize_features(batch.features)
        first_loss = functional.cross_entropy(
            self.output(self.embedding(inputs).relu()), batch.labels
        )
        return first_loss + functional.cross_entropy(self.second(inputs), batch.labels)

    def loss(self, batch: Batch) -> Tensor:
        if not self.present.any():  # the first step of stage 2
            self.prototypes, self.present = self.mine_prototypes()
        embeddings = self.embedding(self.standardize_features(batch.features))
        distances = compute_set_distances(embeddings, self.embedding(self.prototypes), self.present)
        closed_loss = functional.cross_entropy(self.output(embeddings.relu()), batch.labels)
        return closed_loss + compute_margin_loss(distances, batch.labels, self.settings.margin)

    def stages(self) -> list[Stage]:
        first_parameters = [*self.embedding.parameters(), *self.output.parameters()]
        return [
            Stage(list(self.parameters()), self.compute_pretraining_loss),
            Stage(first_parameters, self.loss),
        ]

    def head(self) -> Head:
        if self.present.any():
            prototypes, present = self.prototypes, self.present
        else:  # an evaluation during stage 1 must not set the buffers
            prototypes, present = self.mine_prototypes()
        return PMALHead(
            **self.get_head_tensors(self.embedding),
            class_weight=self.output.weight,
            class_bias=self.output.bias,
            prototypes=self.embedding(prototypes),
            present=present,
        )
