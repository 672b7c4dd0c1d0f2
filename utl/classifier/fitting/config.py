"""The options and the run configuration of a fit."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from utl.classifier.model import Model
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.registry import make_backbone_name_absolute
from utl.images.bit_depth import IntensityRange
from utl.images.boxes import Box
from utl.methods import load_method
from utl.methods.base import Method, require_setting
from utl.metrics import UNKNOWN
from utl.training.overrides import build_run_configs
from utl.training.run_config import RunConfig

DEFAULT_BACKBONE = "SigLIP2-B/16+DINOv2-B/14"
DEFAULT_CLIP_BACKBONE = "ViT-B/16"  # for the methods that are designed for CLIP
BACKBONE_KEY = "MODEL.BACKBONE.NAME"

# The key of each field of `FitOptions` in the model file.
STORED_OPTION_KEYS = {
    "keep": "keep",
    "false_accept": "false_accept",
    "seed": "seed",
    "copies": "copies",
    "levels": "levels",
    "skip_broken": "skip_broken",
    "crop": "crop",
    "overrides": "keys",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitOptions:
    """The options of `utl fit` that the model stores, so that a refit can repeat them."""

    keep: float | None = None  # None means DEFAULT_KEEP, unless `false_accept` is set
    false_accept: float | None = None
    seed: int = 1
    copies: str = "near"
    levels: IntensityRange | None = None
    skip_broken: bool = False
    crop: Box | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # config keys that the user set

    def __post_init__(self) -> None:
        if self.keep is not None and self.false_accept is not None:
            raise UTLError(
                f"--keep ({self.keep}) and --false-accept ({self.false_accept}) are mutually "
                "exclusive. Pass one."
            )
        for option, rate in (("--keep", self.keep), ("--false-accept", self.false_accept)):
            require_setting(rate is None or 0 < rate < 1, option, rate, "between 0 and 1")
        require_setting(
            self.copies in ("near", "exact"), "--copies", self.copies, "'near' or 'exact'"
        )
        low, high, *extra = self.levels or (0, 1)
        is_valid_range = -1e30 < low < high < 1e30 and not extra
        require_setting(is_valid_range, "--levels", self.levels, "LOW,HIGH with LOW below HIGH")
        if self.crop is not None:
            object.__setattr__(self, "crop", Box.parse_values(self.crop))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read stored options. A missing key gets its default."""
        return cls(**{name: stored[k] for name, k in STORED_OPTION_KEYS.items() if k in stored})

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in STORED_OPTION_KEYS.items()}

    @property
    def exact(self) -> bool:
        """Whether only identical files count as duplicates."""
        return self.copies == "exact"


@dataclass(frozen=True)
class FitConfig:
    run_config: RunConfig
    options: FitOptions
    backbone: Backbone | None  # set if the caller has already loaded one

    @classmethod
    def from_options(
        cls, source: str | type[Method], options: FitOptions, backbone: Backbone | None = None
    ) -> Self:
        """Load the method `source`, and run all checks that need neither images nor weights."""
        method = load_method(source)
        if method.patches or method.encodes_text_per_image:
            raise UTLError(
                f"--method {method.name} reads patch features or runs the text encoder per image, "
                "which utl fit does not support. Run it with utl bench."
            )
        if backbone:
            # `Backbone.from_model` wraps a CLIP under an arbitrary name, which cannot be loaded.
            backbone_name = get_loadable_name(backbone) or DEFAULT_CLIP_BACKBONE
        elif method.needs_text and not method.joins_encoders:
            backbone_name = DEFAULT_CLIP_BACKBONE
        else:
            backbone_name = DEFAULT_BACKBONE
        keys = {BACKBONE_KEY: backbone_name, "MODEL.PRECISION": "auto", **options.overrides}
        (run_config,) = build_run_configs([method], keys)
        require_setting(run_config.crops == 0, "INPUT.CROPS", run_config.crops, "0 for a fit")
        run_config.reject_task_keys("a fit")
        parsed_overrides = {key: run_config.keys[key] for key in options.overrides}
        return cls(run_config, replace(options, overrides=parsed_overrides), backbone)

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the config that `model` was fitted with, on its loaded backbone."""
        options = FitOptions.from_dict(model.metadata.options)
        overrides = remove_model_keys(options.overrides)
        overrides["MODEL.DEVICE"] = str(model.backbone.device)
        options = replace(options, overrides=overrides, levels=model.metadata.levels)
        if options.false_accept is not None and not _is_fit_with_false_accept(model):
            options = replace(options, false_accept=None)  # `repeat_calibration` applies it
        return cls.from_options(model.find_method(), options, model.backbone)

    def load_backbone(self) -> Backbone:
        if self.backbone is not None:
            return self.backbone
        logger.info("Loading %s", self.run_config.backbone)
        return self.run_config.load_backbone()


def _is_fit_with_false_accept(model: Model) -> bool:
    """Return whether the reject images of the fit, not of a calibration, set the threshold."""
    training_index = model.training_index
    if training_index is None or UNKNOWN not in training_index.labels:
        return False
    return training_index.calibration is None or UNKNOWN not in training_index.calibration.labels


def remove_model_keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` without the keys that select the backbone, device and precision."""
    return {key: value for key, value in overrides.items() if not key.startswith("MODEL.")}


def get_loadable_name(backbone: Backbone) -> str | None:
    """Return the name that loads `backbone` from any working directory, if there is one."""
    try:
        return make_backbone_name_absolute(backbone.pinned_name)
    except UTLError:
        return None
