"""The training set of a model without the decisions of one review list.

A refit trains on this set and the list, so the list alone determines which decisions apply. A
refitted model stores its difference from the set in `ModelMetadata.review`:

    list       the real path of the list
    originals  by key, each changed sample's original [label, group, is_picked], or null if the
               list added the sample
    classes    [directory, label, name] of each original class that the model lacks
"""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from utl.classifier.model import Label, Model
from utl.data.records import REJECT_LABEL
from utl.metrics import UNKNOWN


class TrainingSample(NamedTuple):
    label: str  # a class directory, or REJECT_LABEL
    group: int
    is_picked: bool


def get_training_samples(model: Model) -> dict[str, TrainingSample]:
    """Return the samples of `model` by key, or none if it does not record their keys."""
    index = model.training_index
    if not index or index.keys is None or index.user_groups is None:
        return {}
    directories = dict(enumerate(model.metadata.class_directories)) | {UNKNOWN: REJECT_LABEL}
    labels = [directories[label] for label in index.labels.tolist()]
    samples = list(
        map(TrainingSample, labels, index.user_groups.tolist(), index.is_picked.tolist())
    )
    return {key: samples[sample_index] for key, sample_index in index.index_by_key.items()}


@dataclass(frozen=True)
class OriginalSet:
    samples: dict[str, TrainingSample]  # by key
    classes: dict[str, tuple[Label, str]]  # by directory: the label and the name

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return all samples and classes of `model`."""
        metadata = model.metadata
        names = zip(metadata.labels, metadata.class_names, strict=True)
        classes = dict(zip(metadata.class_directories, names, strict=True))
        return cls(get_training_samples(model), classes)

    @classmethod
    def from_reviewed_model(
        cls, model: Model, model_path: Path, list_path: Path, listed_keys: Collection[str]
    ) -> Self:
        """Return the set of `model` without what it learned from the list at `list_path`.

        Decisions from other lists remain, except on `listed_keys`, the samples that the list has.
        """
        training_set = cls.from_model(model)
        samples = training_set.samples
        review = model.metadata.review or {"originals": {}, "classes": []}
        originals = review["originals"]
        if not _is_same_list(review.get("list"), model_path, list_path):
            picked = {key: None for key, sample in samples.items() if sample.is_picked}
            originals = {k: value for k, value in (picked | originals).items() if k in listed_keys}
        for key in originals.keys() & samples.keys():
            if originals[key] is None:
                del samples[key]
            else:
                samples[key] = TrainingSample(*originals[key])
        classes = {directory: (label, name) for directory, label, name in review["classes"]}
        return cls(samples, classes | training_set.classes)

    def record_review(self, model: Model, list_path: Path) -> Model:
        """Return `model`, which was fitted on this set and the list, with its difference."""
        review = {
            "list": os.path.realpath(list_path),
            "originals": {
                key: self.samples.get(key)
                for key, sample in get_training_samples(model).items()
                if sample != self.samples.get(key)
            },
            "classes": [
                (directory, *names)
                for directory, names in self.classes.items()
                if directory not in model.metadata.class_directories
            ],
        }
        return replace(model, metadata=replace(model.metadata, review=review))


def _is_same_list(recorded_path: str | None, model_path: Path, list_path: Path) -> bool:
    """Return whether `list_path` is the recorded list, or that list moved along with the model."""
    if recorded_path is None:
        return False
    if os.path.exists(recorded_path):
        return recorded_path == os.path.realpath(list_path)
    moved_path = model_path.with_name(os.path.basename(recorded_path))
    return os.path.realpath(list_path) in (recorded_path, os.path.realpath(moved_path))
