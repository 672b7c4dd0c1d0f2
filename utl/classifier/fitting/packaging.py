"""The package stage: assemble a `Model`, and verify that it scores as the trained method does."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from utl.classifier.fitting.calibration import Calibration
from utl.classifier.fitting.config import FitConfig, get_loadable_name
from utl.classifier.fitting.training import TrainedMethod
from utl.classifier.inputs.training_inputs import ClassNames
from utl.classifier.model import Model, ModelMetadata
from utl.classifier.reject_penalty import RejectPenalty
from utl.common.errors import UTLError
from utl.images.bit_depth import IntensityRange
from utl.images.duplicates import compute_class_distance
from utl.training.config_values import get_method_defaults

ROUND_TRIP_SAMPLE_COUNT = 16
ROUND_TRIP_TOLERANCE = 1e-3  # both relative and absolute


def package_model(
    trained: TrainedMethod,
    penalty: RejectPenalty | None,
    calibration: Calibration,
    classes: ClassNames,
    levels: IntensityRange | None,
    config: FitConfig,
) -> Model:
    """Return the model, without a training index."""
    run_config = config.run_config
    support_set = trained.support_set
    backbone = support_set.feature_extractor.backbone
    features = support_set.precomputed_features
    assert features is not None
    labels = support_set.labels.cpu()
    threshold, tpr, fpr = calibration.operating_point
    metadata = ModelMetadata(
        method=run_config.method.name,
        settings={key: run_config.keys[key] for key in get_method_defaults(run_config.method)},
        score_rule=run_config.score_rule,
        head_kind=None if trained.head is None else trained.head.kind,
        labels=classes.labels,
        class_names=classes.names,
        class_directories=classes.directories,
        threshold=threshold,
        keep=tpr,
        false_accept=fpr,
        class_metrics=calibration.scores.compute_class_metrics(
            labels.bincount().tolist(), threshold
        ),
        backbone=get_loadable_name(backbone) or backbone.name,
        fingerprint=backbone.fingerprint,
        precision=backbone.precision if config.backbone else run_config.precision,
        logit_factor=calibration.logit_factor,
        class_distance=compute_class_distance(
            features, labels, trained.out_of_fold.folds.group_ids
        ),
        levels=levels,
        options=config.options.to_dict(),
    )
    stored_module = trained.method if trained.head is None else trained.head
    model = Model(
        metadata=metadata,
        tensors=_copy_to_cpu(stored_module.state_dict()),
        backbone=backbone,
        penalty=None if penalty is None else _copy_to_cpu(penalty.get_stored_tensors()),
        out_of_fold_scores=calibration.scores,
        method=type(trained.method),
    )
    _check_round_trip(model, trained)
    return model


@torch.no_grad()
def _check_round_trip(model: Model, trained: TrainedMethod) -> None:
    """Raise if the stored classifier scores differently from the one that set the threshold."""
    indices = trained.out_of_fold.folds.scored_indices[:ROUND_TRIP_SAMPLE_COUNT]
    features = trained.support_set.features(indices)
    score_rule = model.metadata.score_rule
    trained_scores = trained.classifier(features).scores[score_rule].double()
    stored_scores = model.classifier(features).scores[score_rule].double()
    tolerance = ROUND_TRIP_TOLERANCE
    if not torch.allclose(trained_scores, stored_scores, rtol=tolerance, atol=tolerance):
        max_difference = float((trained_scores - stored_scores).abs().max())
        raise UTLError(
            f"Scores of {model.metadata.method} differ by {max_difference:.3g} after a state_dict "
            f"round trip (rtol = atol = {tolerance}). Register all fitted state as parameters or "
            "buffers."
        )


def _copy_to_cpu(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in state_dict.items()}
