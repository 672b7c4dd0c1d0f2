"""The base class of the meta-learning methods, which train once on episodes of base classes.

The trained model classifies an episode of other classes from its support set, without training.
"""

from __future__ import annotations

from abc import abstractmethod
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utl.encoders.backbone import Backbone
from utl.learning.support_set import Batch, create_generator
from utl.methods.base import Problem, require_setting
from utl.methods.feature_baselines import StandardizedMethod

WAY_COUNT = 5  # the number of known classes in a training episode, and of unknown ones
QUERY_COUNT = 15  # the maximum query count per class


@dataclass(frozen=True)
class BaseProblem(Problem):
    """The base classes and their images. No test episode draws any of these classes."""

    support_size: int = 1  # the number of support images per class in an episode


class Episode(NamedTuple):
    """A training episode. The first WAYS classes are known, and the others unknown."""

    classes: Tensor  # [2 * WAYS], labels in the base problem
    support: Tensor  # [2 * WAYS, support images, ...], prepared features
    queries: Tensor  # [2 * WAYS, queries, ...]


def make_query_labels(query_count: int, device: torch.device) -> Tensor:
    """Return the labels of an episode's flattened queries. Unknown classes get the label WAYS."""
    return (
        torch.arange(2 * WAY_COUNT, device=device)
        .clamp_max(WAY_COUNT)
        .repeat_interleave(query_count)
    )


class MetaLearner(StandardizedMethod):
    """Train it on a `BaseProblem`, and then call `bind_episode` for each test episode."""

    episodes_only = "is meta-trained on base classes"
    default_batch_size = 32

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        assert isinstance(problem, BaseProblem)
        crops = problem.batch_config.crops
        require_setting(
            crops == 0, "INPUT.CROPS", crops, f"0, because {self.name} trains on center crops"
        )
        self.base_problem = problem
        self.episode_problem: Problem = problem

    def prepare_features(self, features: Tensor) -> Tensor:
        """Convert the encoder's features to the input of the method's networks."""
        return self.standardize_features(features)

    @abstractmethod
    def compute_episode_loss(self, episode: Episode) -> Tensor: ...

    @cached_property
    def base_features(self) -> list[Tensor]:
        """The prepared features [images, ...] of each base class."""
        support_set = self.base_problem.shots
        labels = support_set.labels.cpu()
        return [
            self.prepare_features(support_set.features((labels == label).nonzero()[:, 0]))
            for label in range(len(self.base_problem.class_names))
        ]

    def sample_episode(self, generator: torch.Generator) -> Episode:
        labels = torch.randperm(len(self.base_features), generator=generator)[: 2 * WAY_COUNT]
        class_features = [self.base_features[label] for label in labels.tolist()]
        support_size = self.base_problem.support_size
        image_count = min(support_size + QUERY_COUNT, *map(len, class_features))
        samples = torch.stack(
            [
                features[torch.randperm(len(features), generator=generator)[:image_count]]
                for features in class_features
            ]
        )
        return Episode(labels, samples[:, :support_size], samples[:, support_size:])

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of one sampled episode. `batch.rows` only seeds the sampling."""
        generator = create_generator("episode", self.base_problem.shots.seed, batch.rows.tolist())
        return self.compute_episode_loss(self.sample_episode(generator))

    def bind_episode(self, problem: Problem) -> MetaLearner:
        """Return a model that shares these weights, and classifies the classes of `problem`."""
        model = copy(self)
        model.episode_problem = problem
        return model

    def load_support(self) -> tuple[Tensor, Tensor]:
        """Return the prepared features and the labels of the episode's support set."""
        support_set = self.episode_problem.shots
        features = support_set.features(torch.arange(len(support_set.samples)))
        return self.prepare_features(features), support_set.labels
