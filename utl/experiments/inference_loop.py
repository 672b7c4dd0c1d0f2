"""Inference on a task's test images, for `utl bench`, episodes and Dassl."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.data.task import Task
from utl.experiments.predictions import Predictions, build_test_streams
from utl.learning.support_set import Batch
from utl.methods.base import Classifier, Method
from utl.scores import MAX_SUPPORT_SIZE, Decision, compute_distance_scores
from utl.training.rng_state import RngState

SUPPORT_BATCH_SIZE = 1024


class InferenceLoop:
    """Iterates over the test batches. Pass the features of each to `classify_batch`.

    Each stream gets a new classifier, so no state carries over from one stream to the next.
    """

    def __init__(
        self, model: Method, task: Task, feature_extractor: FeatureExtractor, batch_size: int
    ) -> None:
        self.model = model
        self.task = task
        self.feature_extractor = feature_extractor
        self.streams = build_test_streams(task, separate_outlier_sets=model.adapts_to_stream)
        self.batch_size = len(task.test) if model.transductive else batch_size
        self._classifier: Classifier | None = None

    def __len__(self) -> int:
        return sum(math.ceil(len(indices) / self.batch_size) for indices in self.streams.values())

    def __iter__(self) -> Iterator[Batch]:
        for indices in self.streams.values():
            self._classifier = None
            images, labels = zip(*(self.task.test[index] for index in indices), strict=True)
            features = self.feature_extractor.iter_cached_batches(images, self.batch_size)
            yield from map(Batch, features, torch.tensor(labels).split(self.batch_size))

    @torch.no_grad()
    def classify_batch(self, features: Tensor) -> Decision:
        """Classify the next batch of the current stream."""
        if self._classifier is None:
            self._rng_state = RngState(self.task.seed, "test")
        with self._rng_state:
            if self._classifier is None:
                self._classifier = self._get_model_for_stream().eval().classifier()
            decision = self._classifier(features)
        if not isinstance(decision, tuple):
            raise UTLError(
                f"The classifier of {self.model.name} must return a Decision, such as "
                f"utl.scores.decide(logits), got a {type(decision).__name__}."
            )
        return Decision(*decision)

    def collect_predictions(self, classify: Classifier) -> Predictions:
        """Apply `classify` to every batch, and return the predictions in stream order."""
        predictions = Predictions()
        for batch in self:
            predictions.add_batch(batch.labels.tolist(), *classify(batch.features))
        return predictions

    def compute_distance_scores(self) -> dict[str, list[float]]:
        """Return the post-hoc scores that need only image features, in stream order."""
        stride = 1 + len(self.task.train) // MAX_SUPPORT_SIZE
        images, labels = zip(*self.task.train[::stride], strict=True)
        support_batches = self.feature_extractor.iter_cached_batches(images, SUPPORT_BATCH_SIZE)
        # The clone frees the patch features of each batch.
        support_features = torch.cat(
            [self._get_global_features(features).clone() for features in support_batches]
        )
        support_labels = torch.tensor(labels).to(support_features.device)
        test_batches = (self._get_global_features(batch.features) for batch in self)
        return compute_distance_scores(support_features, support_labels, test_batches)

    def _get_global_features(self, features: Tensor) -> Tensor:
        """Return [images, dim] from global features, or from patches [images, 1 + patches, dim]."""
        return features[:, 0] if self.feature_extractor.patches else features

    def _get_model_for_stream(self) -> Method:
        """Copy a model that adapts, so that a stream affects no other stream and no saved file."""
        if not self.model.adapts_to_stream:
            return self.model
        backbone = self.model.backbone
        shared_objects = self.feature_extractor, backbone, *vars(backbone).values()
        return copy.deepcopy(self.model, {id(shared): shared for shared in shared_objects})


def predict_task(
    model: Method,
    task: Task,
    feature_extractor: FeatureExtractor,
    batch_size: int = 100,
    score_rule: str = "",
) -> Predictions:
    """Return predictions in the task's order, with the distance scores if `score_rule` is one."""
    loop = InferenceLoop(model, task, feature_extractor, batch_size)
    predictions = loop.collect_predictions(loop.classify_batch)
    if score_rule and score_rule not in predictions.scores:
        predictions.add_scores(loop.compute_distance_scores())
    return predictions.to_task_order(loop.streams)
