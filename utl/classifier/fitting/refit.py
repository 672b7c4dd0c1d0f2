"""A new fit on a model's training images and the annotations of a review."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.fitting.config import FitConfig
from utl.classifier.fitting.original_set import OriginalSet
from utl.classifier.fitting.pipeline import fit_model
from utl.classifier.fitting.recalibration import repeat_calibration
from utl.classifier.inputs.training_inputs import ClassNames, TrainingInputs, merge_records
from utl.classifier.inputs.update_inputs import assign_integer_labels
from utl.classifier.model import Label, Model
from utl.common.errors import UTLError, raise_if_errors
from utl.common.escaping import to_printable
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL, ImageRecord
from utl.images.image_ref import ImageRef


def refit_model(
    model: Model,
    annotations: Sequence[ImageRecord],
    pool: Sequence[ImageRef],
    originals: OriginalSet | None = None,
) -> Model:
    """Fit on `originals` and `annotations`, with the options of `model`.

    `originals` is a subset of the model's samples, by default all. They are read from their files,
    as the stored features are rounded. An annotation's label is a class directory or a new class,
    and replaces that of the sample with the same content. Labelled images are dropped from `pool`.
    """
    originals = originals or OriginalSet.from_model(model)
    training_records = _get_training_records(model, originals)
    # `merge_records` compares paths, so a copy of a training image gets that image's path.
    images_by_key = {record.image.key: record.image for record in training_records}
    images = model.prepare_images(record.image for record in annotations)
    annotations = [
        record._replace(image=images_by_key.get(image.key, image))
        for record, image in zip(annotations, images, strict=True)
    ]
    labelled_keys = {*images_by_key, *(r.image.key for r in annotations if not r.is_skipped)}
    pool = [image for image in model.prepare_images(pool) if image.key not in labelled_keys]
    config = FitConfig.from_model(model)
    if (
        annotations
        and model.training_index
        and model.training_index.calibration_features is not None
    ):
        features = FeatureExtractor(model.backbone).get_cached_features(images)
        annotations = list(compress(annotations, ~is_calibration_sample(model, features)))
    records = merge_records([training_records, list(annotations)])
    records = [record for record in records if record.label != UNLABELLED_LABEL]
    directories = sorted({record.label for record in records} - {REJECT_LABEL})
    if not directories:
        raise UTLError("The annotations leave no image in any class. Undo some of them.")
    class_names = {directory: name for directory, (_, name) in originals.classes.items()}
    labels = {directory: label for directory, (label, _) in originals.classes.items()}
    classes = ClassNames(
        labels=_assign_labels(labels, directories),
        names=[class_names.get(directory, directory) for directory in directories],
        directories=directories,
    )
    if not config.run_config.method.uses_unlabelled:
        pool = ()
    refitted = fit_model(TrainingInputs.from_records(records, classes, pool), config).model
    refitted = replace(
        refitted, metadata=replace(refitted.metadata, options=model.metadata.options)
    )
    return repeat_calibration(refitted, model)


def is_calibration_sample(model: Model, features: Tensor) -> Tensor:
    """Return the mask of `features` [images, dim] that calibrated `model`. A refit omits those."""
    if model.training_index is None or model.training_index.calibration is None:
        return torch.zeros(len(features), dtype=torch.bool)
    return model.training_index.calibration.match_features(features)


def _get_training_records(model: Model, originals: OriginalSet) -> list[ImageRecord]:
    """Return a record per original sample, or raise an error that lists the missing files."""
    training_index = model.training_index
    if not training_index or training_index.keys is None or training_index.user_groups is None:
        raise UTLError(
            "The model does not record its training images: it was fitted on features or by an "
            "earlier release. Pass those images and the annotation file to utl fit."
        )
    records = []
    missing = []
    for key, sample in originals.samples.items():
        index = training_index.index_by_key[key]
        if image := training_index.find_image(index):
            records.append(ImageRecord(image, *sample))
        else:
            path = training_index.paths[index]
            missing.append(to_printable(path or f"an in-memory image of {sample.label}"))
    raise_if_errors(
        missing,
        f"A refit needs all training images, but {len(missing)} of {len(originals.samples)} are "
        "missing or have changed. Restore them, or also pass their new directory to utl review:",
    )
    return records


def _assign_labels(known_labels: Mapping[str, Label], directories: Sequence[str]) -> list[Label]:
    """Return the label of each class directory. It is an integer if `known_labels` are."""
    integer_labels = {name: label for name, label in known_labels.items() if type(label) is int}
    if integer_labels:
        return list(assign_integer_labels(directories, integer_labels))
    return [known_labels.get(directory, directory) for directory in directories]
