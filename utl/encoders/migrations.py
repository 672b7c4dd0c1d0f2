"""Reproduce the features of models and runs that earlier releases stored."""

from __future__ import annotations

import copy
from dataclasses import replace

from utl.encoders.config import PretrainedModel, combine_fingerprints
from utl.encoders.introspection import convert_module
from utl.encoders.library_loaders import is_headless_dinov3


def migrate_encoders(
    models: list[PretrainedModel], stored_fingerprint: str
) -> list[PretrainedModel]:
    """Return the variant of `models` that has `stored_fingerprint`, or `models` if none has."""
    if combine_fingerprints(models) == stored_fingerprint:
        return models
    migrated_models = [_restore_dinov3_average_pooling(model) for model in models]
    if combine_fingerprints(migrated_models) == stored_fingerprint:
        return migrated_models
    return models


def _restore_dinov3_average_pooling(model: PretrainedModel) -> PretrainedModel:
    """Return `model` as releases up to 0.4.0 ran it: DINOv3 averages its patch tokens."""
    if not is_headless_dinov3(model.module):
        return model
    module = copy.copy(model.module)  # shares the parameters
    module.global_pool = "avg"
    return replace(convert_module(model.name, module), revision=model.revision)
