"""The fit pipeline: encode, deduplicate, train, score out of fold, calibrate, package."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from utl.classifier.fitting.calibration import calibrate_scores
from utl.classifier.fitting.config import FitConfig
from utl.classifier.fitting.deduplication import (
    drop_identical,
    drop_pool_duplicates,
    group_duplicates,
)
from utl.classifier.fitting.encoding import encode_samples, find_levels, subsample_pool
from utl.classifier.fitting.label_issues import find_label_issues, record_label_issues
from utl.classifier.fitting.out_of_fold import score_out_of_fold
from utl.classifier.fitting.packaging import package_model
from utl.classifier.fitting.training import train_method
from utl.classifier.inputs.training_inputs import ClassNames, TrainingInputs
from utl.classifier.model import LabelIssue, Model, isolate_torch_modes
from utl.classifier.samples import SampleTable
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import UTLError, raise_if_errors
from utl.encoders.backbone import Backbone
from utl.images.bit_depth import IntensityRange
from utl.methods.ensemble import EnsembleMethod
from utl.vocabulary.word_filter import WordFilter


class FitResult(NamedTuple):
    model: Model
    label_issues: list[LabelIssue]
    pool: SampleTable  # the unlabelled samples that were used


def fit_model(inputs: TrainingInputs, config: FitConfig) -> FitResult:
    """Fit a method, and set its threshold from out-of-fold scores."""
    validate_inputs(inputs, config)
    options = config.options
    levels = options.levels or find_levels(inputs.samples)
    backbone = config.load_backbone()
    with isolate_torch_modes(backbone):
        samples = encode_samples(
            inputs.samples, backbone, levels, options.skip_broken, options.crop
        )
        # The errors of the labelled samples come before the pool is encoded.
        samples = _drop_identical_samples(samples, inputs.classes)
        pool = encode_samples(
            subsample_pool(inputs.pool), backbone, levels, options.skip_broken, options.crop
        )
    return fit_encoded(TrainingInputs(inputs.classes, samples, pool), backbone, levels, config)


def fit_encoded(
    inputs: TrainingInputs, backbone: Backbone, levels: IntensityRange | None, config: FitConfig
) -> FitResult:
    """Enter the pipeline after encoding. No image file is read."""
    classes = inputs.classes
    options = config.options
    with isolate_torch_modes(backbone):
        samples = group_duplicates(_drop_identical_samples(inputs.samples, classes), options.exact)
        training_index = TrainingSetIndex.from_samples(samples).with_pool(inputs.pool)
        pool = drop_pool_duplicates(inputs.pool, samples, training_index, options.exact)
        trained = train_method(samples, pool, classes, backbone, config)
        scored, penalty = score_out_of_fold(samples, trained, config.run_config.score_rule)
        calibration = calibrate_scores(scored, options)
        model = package_model(trained, penalty, calibration, classes, levels, config)

    label_issues = find_label_issues(samples, scored, calibration.scores, classes, options.keep)
    training_index = record_label_issues(training_index, scored, label_issues)
    return FitResult(replace(model, training_index=training_index), label_issues, pool)


def retrain_model(
    model: Model, samples: SampleTable, pool: SampleTable, classes: ClassNames, config: FitConfig
) -> Model:
    """Enter the pipeline at training, with encoded and deduplicated tables.

    The result has the backbone, the intensity range and the training index of `model`.
    """
    with isolate_torch_modes(model.backbone):
        trained = train_method(samples, pool, classes, model.backbone, config)
        scored, penalty = score_out_of_fold(samples, trained, config.run_config.score_rule)
        calibration = calibrate_scores(scored, config.options)
        result = package_model(
            trained, penalty, calibration, classes, model.metadata.levels, config
        )
    return replace(result, training_index=model.training_index)


def validate_inputs(inputs: TrainingInputs, config: FitConfig) -> None:
    """Run the checks of `inputs` against `config` that need no features."""
    method = config.run_config.method
    if config.options.false_accept is not None and inputs.samples.is_known.all():
        raise UTLError("--false-accept needs reject images. Pass them with --reject.")
    if len(inputs.pool) and not method.uses_unlabelled:
        raise UTLError(f"--method {method.name} does not support --unlabelled. Use utl+.")
    if len(inputs.classes.labels) == 1 and not issubclass(method, EnsembleMethod):
        raise UTLError(f"--method {method.name} needs at least 2 classes, got 1. Use utl+.")
    config.run_config.check_class_names(inputs.classes.names, WordFilter())
    inputs.classes.warn_about_catch_all_classes()


def _drop_identical_samples(samples: SampleTable, classes: ClassNames) -> SampleTable:
    """Return `drop_identical(samples)`, or raise if one of `classes` has no sample."""
    labels = set(samples.labels.tolist())
    empty_classes = [name for label, name in enumerate(classes.directories) if label not in labels]
    raise_if_errors(empty_classes, "These classes have no readable image. Fix or remove them:")
    return drop_identical(samples)
