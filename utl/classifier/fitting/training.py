"""The train stage: fit the method on all known samples, and once without each fold."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.fitting.config import FitConfig
from utl.classifier.inputs.training_inputs import ClassNames
from utl.classifier.samples import SampleTable
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.images.image_ref import Sample
from utl.learning.batch_source import BatchConfig
from utl.learning.ensemble_head import UNLABELLED_ADAPTER_NAME, EnsembleHead, whiten_jointly
from utl.learning.folds import make_folds
from utl.learning.heads import HEAD_CLASSES, Head
from utl.learning.pseudo_labelling import UnlabelledAdapter
from utl.learning.support_set import SupportSet
from utl.methods.base import DEFAULT_FOLD_COUNT, Classifier, Method, OutOfFoldOutput, Problem
from utl.vocabulary.word_filter import WordFilter

MAX_STEPS_PER_STAGE = 500  # the batch size grows with the sample count to stay within this
BATCH_SIZE_KEY = "DATALOADER.TRAIN_X.BATCH_SIZE"


class TrainedMethod(NamedTuple):
    method: Method
    head: Head | None  # None if the model file must store the method's state dict instead
    classifier: Classifier
    support_set: SupportSet  # the known samples, in the table's order
    out_of_fold: OutOfFoldOutput


def train_method(
    samples: SampleTable,
    pool: SampleTable,
    classes: ClassNames,
    backbone: Backbone,
    config: FitConfig,
) -> TrainedMethod:
    """Train on the known rows of `samples` and on `pool`. Both are encoded and deduplicated."""
    support_set = _build_support_set(samples, backbone, config.options.seed)
    _check_sample_counts(samples, support_set, config.options.false_accept)
    pool_features = None
    if len(pool):
        # A review moves reject images out of the pool, which would understate its unknown fraction.
        picked_rejects = samples.features[samples.is_picked & ~samples.is_known]
        pool_features = torch.cat([pool.features, picked_rejects])
    problem = Problem(classes.names, support_set, WordFilter(), unlabelled=pool_features)
    method = _fit_problem(problem, config)
    out_of_fold = method.held_out(problem, partial(_fit_problem, config=config))
    with torch.no_grad():
        head = _get_storable_head(method)
        if isinstance(head, EnsembleHead):
            _exempt_picked_classes(head, samples, backbone.device)
        classifier = method.classifier() if head is None else head
    return TrainedMethod(method, head, classifier, support_set, out_of_fold)


def _exempt_picked_classes(head: EnsembleHead, samples: SampleTable, device: torch.device) -> None:
    """Cancel the mean pool penalty of each class that has only images picked for review.

    The threshold is set without those images, so it does not allow for their penalty.
    """
    adapter = getattr(head, UNLABELLED_ADAPTER_NAME, None)
    is_covered = torch.isin(samples.labels, samples.labels[~samples.is_picked])
    picked = samples.select_rows(samples.is_known & ~is_covered)
    if isinstance(adapter, UnlabelledAdapter) and len(picked):
        whitened = whiten_jointly(head.prototype_terms, picked.features.to(device))
        adapter.exempt_images(whitened, picked.labels.to(device))


def _build_support_set(samples: SampleTable, backbone: Backbone, seed: int) -> SupportSet:
    known = samples.select_rows(samples.is_known)
    return SupportSet(
        list(map(Sample, known.images, known.labels.tolist())),
        FeatureExtractor(backbone),
        seed,
        precomputed_features=known.features,
        groups=known.fold_groups,
    )


def _check_sample_counts(
    samples: SampleTable, support_set: SupportSet, target_fpr: float | None
) -> None:
    """Raise if too few distinct samples can be held out to set the threshold."""
    if not len(make_folds(support_set, DEFAULT_FOLD_COUNT).scored_indices):
        raise UTLError(
            "No class has 2 distinct images, so none can be held out to set the threshold. "
            "Duplicates, and images of one group, count as one. Add images: 10 or more per class "
            "are recommended."
        )
    reject_count = len(samples.fold_groups[~samples.is_picked & ~samples.is_known].unique())
    if target_fpr is not None and reject_count < 2:
        raise UTLError(
            f"--false-accept {target_fpr:g} needs {round(1 / target_fpr) - 1} distinct reject "
            f"images that were not picked for review, got {reject_count}. Add some to --reject."
        )


def _fit_problem(problem: Problem, config: FitConfig) -> Method:
    run_config = config.run_config
    batch_size = run_config.batch_size
    if BATCH_SIZE_KEY not in config.options.overrides:
        steps_per_epoch = max(1, MAX_STEPS_PER_STAGE // run_config.optimizer.max_epoch)
        batch_size = max(batch_size, math.ceil(len(problem.shots.samples) / steps_per_epoch))
    batch_config = BatchConfig(batch_size, run_config.shuffle)
    return run_config.fit(replace(problem, batch_config=batch_config))


def _get_storable_head(method: Method) -> Head | None:
    """Return the method's head if its `kind` is registered to exactly its class."""
    head = method.get_standalone_head()
    if head is None or HEAD_CLASSES.get(getattr(head, "kind", "")) is not type(head):
        return None
    return head
