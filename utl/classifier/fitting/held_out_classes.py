"""An estimate of the false-accept rate without unknown images, by holding out whole classes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from utl.classifier.fitting.config import FitConfig, FitOptions
from utl.classifier.fitting.deduplication import group_duplicates
from utl.classifier.fitting.training import train_method
from utl.classifier.inputs.training_inputs import ClassNames
from utl.classifier.model import Model, isolate_torch_modes
from utl.classifier.samples import SampleTable
from utl.classifier.threshold import WeightedQuantiles
from utl.classifier.training_index import LABELLED_SUBSAMPLE_SIZE, subsample_classes
from utl.common.errors import UTLError

CLASS_FOLD_COUNT = 4
SURROGATE_METHOD = "prototypes"  # needs neither training steps nor the text encoder


def estimate_false_accept(model: Model, scored: SampleTable) -> float | None:
    """Return the fraction of the known `scored` samples that is accepted if their class is unknown.

    For each fold of classes, `SURROGATE_METHOD` is fitted on the stored features of the other
    classes, and its threshold accepts as many of their samples in `scored` as `model` does.
    The result is None for a model with one class, or without stored features.
    """
    training_index = model.training_index
    if training_index is None or training_index.features is None or model.metadata.keep is None:
        return None
    shots = training_index.to_samples()
    shots = shots.select_rows(shots.is_known)
    shots = shots.select_rows(subsample_classes(shots.labels, LABELLED_SUBSAMPLE_SIZE))
    labels = scored.assumed_labels
    outcomes = []
    for fold in (labels % CLASS_FOLD_COUNT).unique().tolist():
        is_known = (labels % CLASS_FOLD_COUNT != fold).numpy()
        if not is_known.any():
            continue
        fold_shots = shots.select_rows(shots.labels % CLASS_FOLD_COUNT != fold)
        try:
            scores = _score_with_surrogate(model, fold_shots, scored.features)
        except UTLError:  # none of the other classes has 2 distinct images
            continue
        quantiles = WeightedQuantiles(
            scores[is_known], labels.numpy()[is_known], scored.groups.numpy()[is_known]
        )
        threshold, _ = quantiles.find_threshold(model.metadata.keep)
        outcomes.append(scores[~is_known] >= threshold)
    return float(np.concatenate(outcomes).mean()) if outcomes else None


def _score_with_surrogate(model: Model, shots: SampleTable, features: Tensor) -> np.ndarray:
    """Return the scores [images] of `features` under `SURROGATE_METHOD` fitted on `shots`."""
    backbone = model.backbone
    options = FitOptions(overrides={"MODEL.DEVICE": str(backbone.device)})
    config = FitConfig.from_options(SURROGATE_METHOD, options, backbone)
    class_indices, labels = shots.labels.unique(return_inverse=True)
    names = [model.metadata.class_names[index] for index in class_indices.tolist()]
    with isolate_torch_modes(backbone):
        shots = group_duplicates(replace(shots, labels=labels), exact=True)
        pool = SampleTable.from_inputs(())
        trained = train_method(shots, pool, ClassNames(names, names, names), backbone, config)
        with torch.no_grad():
            decision = trained.classifier(features.to(backbone.device))
    return decision.scores[config.run_config.score_rule].cpu().numpy()
