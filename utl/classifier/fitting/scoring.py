"""Encoding, deduplicating and scoring the samples that evaluate or calibrate a fitted model."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from utl.classifier.fitting.deduplication import find_groups
from utl.classifier.fitting.encoding import encode_samples
from utl.classifier.model import Model
from utl.classifier.samples import SampleTable
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import format_list, raise_if_errors
from utl.common.escaping import to_printable
from utl.images.image_ref import ImageRef

logger = logging.getLogger(__name__)


def prepare_test_samples(
    model: Model,
    samples: SampleTable,
    source_name: str,
    exact: bool,
    skip_broken: bool,
    exclude_calibration: bool = True,
) -> tuple[SampleTable, list[ImageRef]]:
    """Return the encoded and grouped samples that `model` has not seen, and the other images."""
    samples = encode_samples(
        samples, model.backbone, model.metadata.levels, skip_broken, model.metadata.crop
    )
    masks = {"training": _match_training_samples(model, samples, exact)}
    if exclude_calibration and model.training_index and model.training_index.calibration:
        is_match = model.training_index.calibration.match_samples(samples, exact)
        masks["calibration"] = is_match & ~masks["training"]
    is_excluded = torch.stack(list(masks.values())).any(dim=0)
    test_samples = samples.select_rows(~is_excluded)
    if not len(test_samples) or (samples.is_known.any() and not test_samples.is_known.any()):
        roles = " or ".join(role for role, mask in masks.items() if mask.any())
        raise_if_errors(
            _list_names(samples, is_excluded),
            f"All known images in {source_name} are {roles} images, duplicates of them, or in "
            "their groups. Pass other images than these:",
        )
    for role, mask in masks.items():
        if names := _list_names(samples, mask):
            summary = f"Excluding {len(names)} {role} images, their duplicates or their groups:"
            logger.warning("%s", format_list(names, summary))
    test_samples = replace(test_samples, groups=find_test_groups(test_samples, exact))
    return test_samples, list(samples.select_rows(is_excluded).images)


def score_test_samples(model: Model, samples: SampleTable) -> SampleTable:
    """Fill `predicted_labels`, `scores` and, if the model has probabilities, `confidences`."""
    predictions = model.predict_features(
        samples.features, 0 if model.metadata.logit_factor is None else 1
    )
    class_indices = {label: index for index, label in enumerate(model.metadata.labels)}
    confidences = [probability for prediction in predictions for _, probability in prediction.top]
    return replace(
        samples,
        predicted_labels=torch.tensor([class_indices[p.nearest] for p in predictions]),
        scores=torch.tensor([prediction.score for prediction in predictions], dtype=torch.float64),
        confidences=torch.tensor(confidences, dtype=torch.float64),
    )


def _list_names(samples: SampleTable, mask: Tensor) -> list[str]:
    return [to_printable(image.display_name) for image in samples.select_rows(mask).images]


def _match_training_samples(model: Model, samples: SampleTable, exact: bool) -> Tensor:
    training_index = model.training_index or TrainingSetIndex.create_empty()
    if training_index.signatures is None and samples.signatures is not None:
        is_indexed = len(training_index.labels) > 0
        logger.warning(
            "The model was fitted on features or by an earlier release, so it cannot recognize "
            "%s. If the input contains any, the metrics are optimistic.",
            "re-encoded training images" if is_indexed else "its training images",
        )
    return training_index.match_samples(samples, exact)


def find_test_groups(samples: SampleTable, exact: bool) -> Tensor:
    """Return group ids [samples], so that duplicates do not narrow the confidence intervals."""
    if samples.signatures is None:
        return samples.features.unique(dim=0, return_inverse=True)[1]
    images = samples.images
    labels = samples.labels.tolist()
    row_by_key: dict[str, int] = {}
    first_rows = [row_by_key.setdefault(image.key, row) for row, image in enumerate(images)]
    conflicts = [
        f"{images[first_row].display_name} and {images[row].display_name}"
        for row, first_row in enumerate(first_rows)
        if labels[first_row] != labels[row]
    ]
    raise_if_errors(conflicts, "These identical images have different labels. Remove one of each:")
    if samples.directories:
        # All unknown classes share one label, so near-duplicates are searched per directory.
        directory_ids = np.unique(samples.directories, return_inverse=True)[1]
        samples = replace(samples, labels=torch.from_numpy(directory_ids))
    return find_groups(samples, exact)[first_rows]
