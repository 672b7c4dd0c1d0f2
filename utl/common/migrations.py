"""Migrations of the models, runs, checkpoints and bases that earlier releases stored.

Each function maps stored data (dicts and tensors) to the current format, and returns current data
unchanged. The reader of a file calls it, so no other code depends on an earlier format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# --- State dicts of methods

# Tensor names of `prototypes`, `prototypes+` and `utl+` in 0.2.1, and their current names.
ENSEMBLE_TENSOR_NAMES = {
    "centre": "signals.prototypes.centre",
    "transform": "signals.prototypes.transform",
    "directions": "signals.prototypes.directions",
    "held_cosines": "signals.prototypes.held_cosines",
    "name_features": "signals.names.classes",
    "negatives": "signals.names.negatives",
    "allowed": "signals.names.allowed",
    "basis": "signals.open.basis",
    "learned.ctx": "signals.open.ctx",
    "learned.mixture": "signals.open.mixture",
}


def migrate_ensemble_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of an ensemble method of 0.2.1, which had no submodule per scorer."""
    return {ENSEMBLE_TENSOR_NAMES.get(key, key): tensor for key, tensor in state_dict.items()}


def migrate_arpl_cs_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the GAN generator's tensors, which were stored as `forger.*` up to 0.3.0."""
    return {key.replace("forger.", "gan_generator."): tensor for key, tensor in state_dict.items()}


# --- Classifier model files

# Format version 2 stored these outlines of the training images. Version 3 has perceptual hashes.
REMOVED_CLASSIFIER_TENSORS = ("seen.colours", "seen.fingerprints")


def migrate_classifier_model(
    tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata of a model file in format version 4.

    Version 1 stored only the tensors of the head or of the method, without a section prefix.
    """
    metadata = dict(header["model"])
    if header["format_version"] == 1:
        metadata["head"] = "mix" if metadata.pop("distilled") else None
        metadata["options"] = {"keep": metadata["keep"]}
        tensors = {f"head.{key}": tensor for key, tensor in tensors.items()}
    tensors = {key: tensors[key] for key in tensors if key not in REMOVED_CLASSIFIER_TENSORS}
    if (features := tensors.pop("seen.calibration", None)) is not None:
        tensors |= _create_calibration_section(features)
    return _create_penalty_bounds(tensors) | tensors, metadata


def _create_penalty_bounds(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the bounds of the reject and pool penalties, which were constants in version 3."""
    import torch

    bounds = {}
    if "penalty.rejects" in tensors:
        bounds["penalty.min_cosine"] = torch.tensor(-2.0)  # below every onset
    if "head.pile.unknowns" in tensors:
        bounds["head.pile.min_cosine"] = torch.tensor(0.2)
        bounds["head.pile.max_cosines"] = torch.full((len(tensors["head.pile.unknowns"]),), 0.98)
        bounds["head.pile.exemptions"] = torch.zeros(len(tensors["head.pile.shifts"]))
    return bounds


def _create_calibration_section(features: Tensor) -> dict[str, Tensor]:
    """Return the index of the calibration images, of which version 3 stored only `features`."""
    import torch

    sample_count = len(features)
    return {
        "calibration.labels": torch.full((sample_count,), -2),  # NO_LABEL
        "calibration.groups": torch.zeros(sample_count, dtype=torch.long),
        "calibration.kept": torch.arange(sample_count),
        "calibration.features": features,
    }


# --- Runs


# --- Dassl checkpoints
