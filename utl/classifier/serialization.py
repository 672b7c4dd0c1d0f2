"""The model file: tensors and a JSON header, so that loading runs no code.

A tensor's name is `SECTION.NAME`, where SECTION is `head`, `penalty`, `held_out`, `seen` or
`calibration`. The string literals in this module are the format. They do not follow a renamed
Python field.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from utl.classifier.model import Model, ModelMetadata
from utl.classifier.threshold import OutOfFoldScores
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import UTLError
from utl.common.migrations import migrate_classifier_model
from utl.common.serialization import FileFormat
from utl.encoders.backbone import Backbone
from utl.encoders.devices import select_device
from utl.encoders.registry import parse_backbone_name
from utl.encoders.runtime import supports_precision

if TYPE_CHECKING:
    from utl.methods.base import Method

MODEL_FORMAT = FileFormat("models", version=4)
MODEL_KIND = "classifier"


def check_replaceable(path: Path) -> None:
    """Raise if `path` is not writable, or is an existing file other than a classifier model."""
    MODEL_FORMAT.check_replaceable(path, "kind", "model")


def save_model(model: Model, path: Path) -> None:
    check_replaceable(path)
    sections: dict[str, Mapping[str, Tensor | None]] = {
        "head": model.tensors,
        "penalty": model.penalty or {},
        "held_out": _serialize_scores(model.out_of_fold_scores) if model.out_of_fold_scores else {},
        "seen": _serialize_training_index(model.training_index) if model.training_index else {},
    }
    if model.training_index and model.training_index.calibration:
        sections["calibration"] = _serialize_training_index(model.training_index.calibration)
    tensors = {
        f"{section_name}.{tensor_name}": tensor
        for section_name, section in sections.items()
        for tensor_name, tensor in section.items()
        if tensor is not None
    }
    header = {"kind": MODEL_KIND, "model": _serialize_metadata(model.metadata)}
    MODEL_FORMAT.write_tensors(path, tensors, header)


def load_model(
    path: Path,
    backbone: str | Backbone | None = None,
    device: str = "auto",
    method: str | type[Method] | None = None,
) -> Model:
    """Read a model. Pass `backbone` if its weights moved, and `method` if that is not installed."""
    tensors, header = MODEL_FORMAT.read_tensors(path)
    sections = defaultdict[str, dict[str, Tensor]](dict)
    try:
        tensors, stored_metadata = migrate_classifier_model(tensors, header)
        for key, tensor in tensors.items():
            section_name, _, tensor_name = key.partition(".")
            # The tensor maps the file, which may be replaced while the model is in use.
            sections[section_name][tensor_name] = tensor.clone()
        metadata = _deserialize_metadata(stored_metadata)
        scores = _deserialize_scores(sections["held_out"]) if sections["held_out"] else None
        training_index = _deserialize_training_index(sections["seen"]) if sections["seen"] else None
        if training_index and sections["calibration"]:
            calibration = _deserialize_training_index(sections["calibration"])
            training_index = replace(training_index, calibration=calibration)
    except (KeyError, TypeError) as error:
        raise UTLError(f"{path} is not a classifier model. Create one with utl fit.") from error
    method_class = None if method is None else _load_matching_method(path, metadata, method)
    return Model(
        metadata=metadata,
        tensors=sections["head"],
        backbone=_load_matching_backbone(path, metadata, backbone, device),
        penalty=sections["penalty"],
        out_of_fold_scores=scores,
        training_index=training_index,
        method=method_class,
    )


def _serialize_metadata(metadata: ModelMetadata) -> dict[str, Any]:
    return {
        "method": metadata.method,
        "settings": metadata.settings,
        "score_rule": metadata.score_rule,
        "head": metadata.head_kind,
        "labels": metadata.labels,
        "words": metadata.class_names,
        "folders": metadata.class_directories,
        "threshold": metadata.threshold,
        "keep": metadata.keep,
        "expected": metadata.class_metrics,
        "backbone": metadata.backbone,
        "weights": metadata.fingerprint,
        "precision": metadata.precision,
        "false_accept": metadata.false_accept,
        "logit_factor": metadata.logit_factor,
        "class_spread": metadata.class_distance,
        "levels": metadata.levels,
        "options": metadata.options,
        **({"review": metadata.review} if metadata.review else {}),
    }


def _deserialize_metadata(stored: Mapping[str, Any]) -> ModelMetadata:
    levels = stored.get("levels")
    return ModelMetadata(
        method=stored["method"],
        settings=stored["settings"],
        score_rule=stored["score_rule"],
        head_kind=stored["head"],
        labels=stored["labels"],
        class_names=stored["words"],
        class_directories=stored["folders"],
        threshold=stored["threshold"],
        keep=stored["keep"],
        class_metrics=stored["expected"],
        backbone=stored["backbone"],
        fingerprint=stored["weights"],
        precision=stored["precision"],
        false_accept=stored.get("false_accept"),
        logit_factor=stored.get("logit_factor"),
        class_distance=stored.get("class_spread"),
        levels=levels and (levels[0], levels[1]),
        options=stored.get("options", {}),
        review=stored.get("review"),
    )


def _serialize_scores(scores: OutOfFoldScores) -> dict[str, Tensor]:
    return {
        "scores": scores.scores,
        "labels": scores.labels,
        "groups": scores.groups,
        "correct": scores.is_correct,
    }


def _deserialize_scores(stored: Mapping[str, Tensor]) -> OutOfFoldScores:
    return OutOfFoldScores(
        scores=stored["scores"],
        labels=stored["labels"],
        groups=stored["groups"],
        is_correct=stored["correct"],
    )


def _serialize_training_index(training_index: TrainingSetIndex) -> dict[str, Tensor | None]:
    return {
        "labels": training_index.labels,
        "groups": training_index.user_groups,
        "kept": training_index.feature_indices,
        "features": training_index.features,
        "keys": training_index.keys,
        "signatures": training_index.signatures,
        "paths": training_index.packed_paths,
        "boxes": training_index.boxes,
        "frame_keys": training_index.frame_keys,
        "unlabelled": training_index.pool_keys,
        "unlabelled_features": training_index.pool_features,
        "unlabelled_signatures": training_index.pool_signatures,
        "picked": training_index.picked_indices,
        "suspects": training_index.suspect_indices,
        "suspect_classes": training_index.suspect_classes,
        "suspect_scores": training_index.suspect_scores,
        "digests": training_index.thumbnail_digests,
    }


def _deserialize_training_index(stored: Mapping[str, Tensor]) -> TrainingSetIndex:
    return TrainingSetIndex(
        labels=stored["labels"],
        user_groups=stored.get("groups"),
        feature_indices=stored.get("kept"),
        features=stored.get("features"),
        keys=stored.get("keys"),
        signatures=stored.get("signatures"),
        packed_paths=stored.get("paths"),
        boxes=stored.get("boxes"),
        frame_keys=stored.get("frame_keys"),
        pool_keys=stored.get("unlabelled"),
        pool_features=stored.get("unlabelled_features"),
        pool_signatures=stored.get("unlabelled_signatures"),
        picked_indices=stored.get("picked"),
        suspect_indices=stored.get("suspects"),
        suspect_classes=stored.get("suspect_classes"),
        suspect_scores=stored.get("suspect_scores"),
        thumbnail_digests=stored.get("digests"),
    )


def _load_matching_method(
    path: Path, metadata: ModelMetadata, source: str | type[Method]
) -> type[Method]:
    from utl.methods import load_method

    method = load_method(source)
    if method.name != metadata.method:
        raise UTLError(
            f"--method is {method.name}, but {path} was fitted with {metadata.method}. "
            "Pass that method."
        )
    return method


def _load_matching_backbone(
    path: Path, metadata: ModelMetadata, backbone: str | Backbone | None, device: str
) -> Backbone:
    """Load `backbone`, or the recorded one, and verify the fingerprint of its weights."""
    if not backbone:
        try:
            parse_backbone_name(metadata.backbone)
        except UTLError as error:
            raise UTLError(
                f"{path} was fitted with the weights {metadata.backbone}, which were not found. "
                "Pass their location with --backbone."
            ) from error
    if not isinstance(backbone, Backbone):
        is_supported = supports_precision(select_device(device), metadata.precision)
        precision = metadata.precision if is_supported else "float32"
        backbone_name = backbone or metadata.backbone
        backbone = Backbone.load(backbone_name, device, precision, metadata.fingerprint)
    if backbone.fingerprint != metadata.fingerprint:
        raise UTLError(
            f"The weights of {backbone.name} differ from those that {path} was fitted with "
            f"({metadata.backbone}). Pass those with --backbone, or run utl fit again."
        )
    return backbone
