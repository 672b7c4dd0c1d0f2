"""The table of samples that fitting, calibration and evaluation operate on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from utl.common.files import hash_json
from utl.images.image_ref import ImageRef
from utl.metrics import UNKNOWN

NO_LABEL = -2  # the label of a sample whose class the user did not specify


def _create_empty_column() -> Tensor:
    return torch.zeros(0)


@dataclass(frozen=True)
class SampleTable:
    """One row per sample. Each stage returns a table with more columns filled.

    A column that has not been computed is empty. All tensors are on the CPU.
    """

    # Filled by the readers.
    images: Sequence[ImageRef]  # a sample that was passed as features has only a display name
    labels: Tensor  # [samples]: class index, UNKNOWN for a reject or unknown image, or NO_LABEL
    user_groups: Tensor  # [samples]: hash of the user's group name, or 0 for none
    is_picked: Tensor  # [samples]: picked for review, so not a random sample
    directories: Sequence[str] = ()  # test images: the directory or label to report each under

    # Filled by encoding.
    features: Tensor = field(default_factory=_create_empty_column)  # [samples, dim]
    signatures: Tensor | None = None  # [samples, bytes]: perceptual hashes. None without pixels

    # Filled by deduplication. Each is [samples].
    indices: Tensor = field(default_factory=_create_empty_column)  # preserved by `select_rows`
    groups: Tensor = field(default_factory=_create_empty_column)  # a group is one sample
    fold_groups: Tensor = field(default_factory=_create_empty_column)  # a group shares a fold
    conflict_indices: Tensor = field(default_factory=_create_empty_column)  # see `has_conflict`

    # Filled by scoring.
    predicted_labels: Tensor = field(default_factory=_create_empty_column)  # [samples]
    scores: Tensor = field(default_factory=_create_empty_column)  # float64 [samples]
    logits: Tensor = field(default_factory=_create_empty_column)  # [samples, classes], fitting only
    confidences: Tensor = field(default_factory=_create_empty_column)  # [samples], evaluation only

    @classmethod
    def from_inputs(
        cls,
        inputs: Sequence[ImageRef] | Tensor,
        labels: Sequence[int] | None = None,
        groups: Sequence[str | int] | None = None,
        is_picked: Sequence[bool] | None = None,
    ) -> Self:
        """Return the table of images, or of features [samples, dim]."""
        sample_count = len(inputs)
        if isinstance(inputs, Tensor):
            images = [ImageRef(f"row {index}") for index in range(sample_count)]
            features = inputs
        else:
            images = list(inputs)
            features = _create_empty_column()
        return cls(
            images=images,
            labels=torch.tensor(labels or [NO_LABEL] * sample_count, dtype=torch.long),
            user_groups=hash_groups(groups or [""] * sample_count),
            is_picked=torch.tensor(is_picked or [False] * sample_count, dtype=torch.bool),
            features=features,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_encoded(self) -> bool:
        return self.features.ndim == 2

    @property
    def is_known(self) -> Tensor:
        return self.labels != UNKNOWN

    @property
    def assumed_labels(self) -> Tensor:
        """The `labels` of a scored table, with the predicted class in place of NO_LABEL."""
        return self.labels.where(self.labels != NO_LABEL, self.predicted_labels)

    @property
    def has_conflict(self) -> Tensor:
        """Mask of samples with a near-duplicate in another class, at `conflict_indices`."""
        return self.conflict_indices >= 0

    def select_rows(self, rows: Tensor | Sequence[int]) -> Self:
        """Return the table of `rows`, which is a boolean mask or a sequence of row numbers."""
        row_numbers = rows if isinstance(rows, Tensor) else torch.tensor(rows, dtype=torch.long)
        row_numbers = torch.arange(len(self))[row_numbers]
        columns: dict[str, Any] = {}
        for column_name, column in vars(self).items():
            if column is None or not len(column):
                continue
            if isinstance(column, Tensor):
                columns[column_name] = column[row_numbers]
            else:
                columns[column_name] = [column[row] for row in row_numbers.tolist()]
        return replace(self, **columns)


def hash_groups(groups: Sequence[str | int]) -> Tensor:
    """Return a negative hash for each group name, and 0 for "". An integer is already a hash."""
    hashes = [
        -1 - int(hash_json(group, 15), 16) if group and isinstance(group, str) else group or 0
        for group in groups
    ]
    return torch.tensor(hashes, dtype=torch.long)


def split_groups_by_class(groups: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return consecutive ids that are equal for the samples of one group and one class."""
    return (groups * class_count + labels).unique(return_inverse=True)[1]
