"""A model's predictions for the test images, and the order in which it receives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from utl.common.errors import make_choice_error
from utl.common.files import hash_json
from utl.metrics import UNKNOWN

if TYPE_CHECKING:
    from utl.data.task import Task
    from utl.images.image_ref import Sample

# For each stream, the indices of its test images in the order in which a model receives them.
# The first stream is `MAIN_STREAM`. Any further stream has the name of its outlier set.
Streams = Mapping[str, np.ndarray]
MAIN_STREAM = ""


@dataclass
class Predictions:
    """The true label, the predicted class and the score under each rule, per test image."""

    labels: list[int] = field(default_factory=list)
    predicted_labels: list[int] = field(default_factory=list)
    scores: dict[str, list[float]] = field(default_factory=dict)
    # Only for a method that adapts to a stream: the predictions in each outlier set's stream.
    by_outlier_set: dict[str, Predictions] = field(default_factory=dict)
    # The rules that the method did not return.
    post_hoc_rules: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Read the content of scores.json."""
        labels = content["labels"]
        return cls(
            labels,
            content["predictions"],
            content["scores"],
            {
                set_name: Predictions(labels, stream["predictions"], stream["scores"])
                for set_name, stream in content.get("by_set", {}).items()
            },
            content.get("added", []),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the names that scores.json stores."""
        return {
            "labels": self.labels,
            "predictions": self.predicted_labels,
            "scores": self.scores,
            "by_set": {
                set_name: {"predictions": stream.predicted_labels, "scores": stream.scores}
                for set_name, stream in self.by_outlier_set.items()
            },
            "added": self.post_hoc_rules,
        }

    def get_for_outlier_set(self, set_name: str) -> Predictions:
        """Return the predictions from which the metrics of an outlier set are computed."""
        return self.by_outlier_set.get(set_name, self)

    def add_batch(self, labels: Sequence[int], logits: Any, scores: Mapping[str, Any]) -> None:
        """Append a batch: `logits` [images, classes], and `scores` [images] for each rule."""
        self.labels += labels
        self.predicted_labels += logits.argmax(dim=1).tolist()
        for rule, values in scores.items():
            self.scores.setdefault(rule, []).extend(values.tolist())
        self.add_scores({"energy": logits.double().logsumexp(dim=1).tolist()})

    def add_scores(self, scores: Mapping[str, list[float]]) -> None:
        """Append post-hoc `scores`, except for the rules that the method returns itself."""
        for rule, values in scores.items():
            if rule not in self.scores:
                self.post_hoc_rules.append(rule)
                self.scores[rule] = []
            if rule in self.post_hoc_rules:
                self.scores[rule].extend(values)

    def resolve_score_rule(self, rule: str) -> str:
        """Return `rule`, or the first rule if `rule` is empty or an unavailable MSP or MLS.

        A dataset config that selects MSP or MLS does not apply to a trainer with a custom score.
        """
        if rule not in ("", "msp", "mls", *self.scores):
            raise make_choice_error("TEST.SCORE", rule, self.scores)
        return rule if rule in self.scores else next(iter(self.scores))

    def to_task_order(self, streams: Streams) -> Predictions:
        """Reorder predictions for the concatenated `streams` into the task's order.

        An image that is in several streams gets its first prediction, and its others go to
        `by_outlier_set`.
        """
        _, first_positions = np.unique(np.concatenate([*streams.values()]), return_index=True)
        ordered = self._select_positions(first_positions)
        offset = 0
        for stream_name, image_indices in streams.items():
            if stream_name != MAIN_STREAM:
                positions = first_positions.copy()
                positions[image_indices] = offset + np.arange(len(image_indices))
                ordered.by_outlier_set[stream_name] = self._select_positions(positions)
            offset += len(image_indices)
        return ordered

    def _select_positions(self, positions: np.ndarray) -> Predictions:
        return Predictions(
            np.asarray(self.labels)[positions].tolist(),
            np.asarray(self.predicted_labels)[positions].tolist(),
            {rule: np.asarray(values)[positions].tolist() for rule, values in self.scores.items()},
            post_hoc_rules=self.post_hoc_rules,
        )


def build_test_streams(task: Task, separate_outlier_sets: bool = False) -> Streams:
    """Return the test streams of `task`, each in a seeded random order.

    By default there is one stream of all test images. With `separate_outlier_sets`, each outlier
    set forms a stream with the known images. A class-sorted order would help a stateful model.
    """
    streams = {MAIN_STREAM: np.arange(len(task.test))}
    if separate_outlier_sets:
        known_indices = np.flatnonzero([sample.label != UNKNOWN for sample in task.test])
        for set_name, outlier_indices in task.outliers.items():
            streams[MAIN_STREAM] = np.setdiff1d(streams[MAIN_STREAM], outlier_indices)
            streams[set_name] = np.concatenate([known_indices, outlier_indices])
    seed = int(hash_json(["test order", task.seed, task.split], 8), 16)
    return {
        stream_name: np.random.RandomState(seed).permutation(indices)
        for stream_name, indices in streams.items()
    }


def shuffle_test_samples(task: Task) -> list[Sample]:
    """Return all test samples in the order of the single stream."""
    return [task.test[index] for index in build_test_streams(task)[MAIN_STREAM]]
