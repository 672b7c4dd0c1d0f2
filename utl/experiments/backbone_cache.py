"""The backbones and feature extractors that the runs of one command share."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterable
from typing import NamedTuple

from utl.cache.feature_extractor import FeatureExtractor
from utl.encoders.backbone import Backbone
from utl.training.run_config import RunConfig

logger = logging.getLogger(__name__)


class _BackboneKey(NamedTuple):
    name: str
    device: str
    precision: str


class BackboneCache:
    """Loads each backbone and opens each feature store once, for all configs that use it."""

    def __init__(self) -> None:
        self._backbones: dict[_BackboneKey, Backbone] = {}
        self._feature_extractors: dict[tuple[_BackboneKey, bool], FeatureExtractor] = {}

    def get_backbone(self, config: RunConfig) -> Backbone:
        key = _get_backbone_key(config)
        if key not in self._backbones:
            logger.info("Loading %s", config.backbone)
            self._backbones[key] = config.load_backbone()
        return self._backbones[key]

    def get_feature_extractor(self, config: RunConfig) -> FeatureExtractor:
        patches = config.method.patches
        key = _get_backbone_key(config), patches
        if key not in self._feature_extractors:
            self._feature_extractors[key] = FeatureExtractor(self.get_backbone(config), patches)
        return self._feature_extractors[key]

    def reset_for(self, configs: Iterable[RunConfig]) -> None:
        """Free everything but the loaded weights of `configs`, before their memory is measured.

        Other backbones are dropped. The remaining ones are rebuilt around their loaded weights,
        which drops the towers that encoding images or running another method has built.
        """
        retained_keys = set(map(_get_backbone_key, configs))
        self._feature_extractors = {}
        self._backbones = {
            key: Backbone(
                [encoder.model for encoder in backbone.image_encoders], key.device, key.precision
            )
            for key, backbone in self._backbones.items()
            if key in retained_keys
        }
        gc.collect()


def _get_backbone_key(config: RunConfig) -> _BackboneKey:
    return _BackboneKey(config.backbone, config.device, config.precision)
