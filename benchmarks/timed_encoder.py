"""Load a named encoder both as its library's module and as a UTL backbone."""

from __future__ import annotations

import logging
from typing import Any

import open_clip
import timm
import torch

from utl.encoders.backbone import Backbone
from utl.encoders.config import PretrainedModel
from utl.encoders.registry import NAMED_ENCODERS, OPENAI_ENCODERS
from utl.encoders.weights import LazyStateDict

ARCHITECTURES = {name: f"{name.replace('/', '-')}-quickgelu" for name in OPENAI_ENCODERS}
ARCHITECTURES["SigLIP2-B/16"] = "ViT-B-16-SigLIP2"


class TimedEncoder:
    """An encoder to time. `random_weights` skips the download and does not affect timings."""

    def __init__(self, name: str, device: torch.device, random_weights: bool) -> None:
        self.name = name
        self.device = device
        self.release = NAMED_ENCODERS[name]
        if not random_weights:
            Backbone.load(name, "cpu")  # logs the download, if any
        self.module = self._create_library_module(None if random_weights else LazyStateDict(name))
        self.module.eval().requires_grad_(False)
        self.weights = self.module.state_dict()
        self.module.to(device)
        self.image_module = getattr(self.module, "visual", self.module)

    def _create_library_module(self, file: LazyStateDict | None) -> Any:
        if self.name not in ARCHITECTURES:
            return timm.create_model(
                self.release.repository.removeprefix("timm/"),
                pretrained=file is not None,
                pretrained_cfg_overlay=file and {"file": str(file.path)},
                img_size=self.release.model_config.preprocessing.size,
            )
        logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns of random weights
        return open_clip.create_model(ARCHITECTURES[self.name], file and str(file.path))

    def build_backbone(self, precision: str = "float32") -> Backbone:
        model = PretrainedModel(self.name, self.weights, self.release.model_config, "benchmark")
        return Backbone([model], str(self.device), precision)

    def count_flops(self, token_count: int, output_token_count: int, tower: str = "") -> float:
        """Return the forward FLOPs of CLIP's linear layers.

        Only `output_token_count` tokens are processed after the last block's attention.
        """
        prefix = f"{tower}transformer.resblocks."
        sizes = [
            weight.numel()
            for key, weight in self.weights.items()
            if key.startswith(prefix) and weight.ndim == 2
        ]
        skipped_macs = (
            9
            * self.weights[f"{prefix}0.attn.out_proj.weight"].numel()
            * (token_count - output_token_count)
        )
        return 2.0 * (sum(sizes) * token_count - skipped_macs)
