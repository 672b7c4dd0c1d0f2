"""The interface through which methods use the frozen encoders."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor, nn

from utl.common.errors import UTLError
from utl.encoders.build_context import guard_model_build
from utl.encoders.config import PretrainedModel, combine_fingerprints
from utl.encoders.devices import CPU, has_bfloat16, select_device, warn_if_gpu_unavailable
from utl.encoders.fast.text_tower import Prompts, TextTower
from utl.encoders.image_encoder import ImageEncoder
from utl.encoders.introspection import copy_module
from utl.encoders.loading import load_encoders
from utl.encoders.registry import AUTO_BFLOAT16_FINGERPRINTS, parse_backbone_name
from utl.encoders.runtime import AUTO, Runtime, check_precision
from utl.encoders.text_encoder import TextEncoder

logger = logging.getLogger(__name__)


class Backbone:
    """One or more image encoders, of which the first may have a text encoder.

    Features are L2-normalized float32 tensors at every `precision`. The features of several
    encoders are concatenated with equal weight, and `spans` holds each encoder's column slice.

    Features and methods are on `device`, and the image towers on `image_device`. The two differ
    only for `mps`, which lacks the float64 that methods need, so `device` is then the CPU.

    `pinned_name` is `name` with the commit of each hub model. Store it to reload the same weights.
    """

    def __init__(
        self, models: Sequence[PretrainedModel], device: str = "auto", precision: str = "float32"
    ) -> None:
        self.image_device = select_device(device)
        self.device = CPU if self.image_device.type == "mps" else self.image_device
        check_precision(precision, self.image_device)
        if precision == AUTO:
            is_allowed = all(model.fingerprint in AUTO_BFLOAT16_FINGERPRINTS for model in models)
            precision = "bfloat16" if is_allowed and has_bfloat16(self.image_device) else "float32"
        self.precision = precision
        self.name = "+".join(model.name for model in models)
        self.pinned_name = "+".join(model.pinned_name for model in models)
        self.fingerprint = combine_fingerprints(models)

        runtime = Runtime(self.image_device, precision)
        self.image_encoders = [ImageEncoder(model, runtime) for model in models]
        offsets = [0, *accumulate(encoder.dim for encoder in self.image_encoders)]
        self.spans = [slice(start, stop) for start, stop in pairwise(offsets)]
        self.dim = offsets[-1]
        self.resolution = self.image_encoders[0].resolution

        self.text_precision = "bfloat16" if precision == "bfloat16" else "float32"
        text_config = models[0].config.text
        self.has_text = text_config is not None
        self._text_encoder = None
        if text_config is not None:
            text_runtime = Runtime(self.device, self.text_precision)
            self._text_encoder = TextEncoder(models[0], text_config, text_runtime)

    @classmethod
    def load(
        cls,
        name: str = "ViT-B/16",
        device: str = "auto",
        precision: str = "float32",
        fingerprint: str | None = None,
    ) -> Self:
        """Load a backbone, and download its weights if necessary.

        Args:
            name: `NAME[+NAME]`. Each is a named encoder, `hf-hub:REPO[@REVISION]`,
                `timm:MODEL[@REVISION]` or `[ARCHITECTURE@]FILE`.
            device: auto, cpu, cuda, cuda:N or mps.
            precision: float32, tf32, bfloat16, int8 or auto.
            fingerprint: That of a stored model or run. The encoders are configured as they were
                when it was stored, and a file that declares no architecture is loaded as
                OpenAI's. The caller must compare it with the `fingerprint` of the result.
        """
        check_precision(precision, select_device(device))  # fail before any download
        if device == "auto":
            warn_if_gpu_unavailable()
        backbone = cls(load_encoders(parse_backbone_name(name), fingerprint), device, precision)
        logger.info("%s runs on %s in %s", backbone.name, backbone.image_device, backbone.precision)
        return backbone

    @classmethod
    def from_model(
        cls, model: nn.Module, name: str = "CLIP", device: str = "auto", precision: str = "float32"
    ) -> Self:
        """Create a backbone `name` from a copy of a `clip.load`, open_clip or timm `model`.

        For a model in CLIP's layout only the weights are used, so prompts that a fork has
        inserted into its towers affect neither the features nor the feature store.
        """
        with guard_model_build(name):
            return cls([copy_module(name, model)], device, precision)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Return `self`: a backbone is immutable, so estimator clones and methods share it."""
        return self

    def encode_pixels(self, pixels: Tensor | Sequence[Tensor], patches: bool = False) -> Tensor:
        """Encode normalized pixels [images, 3, size, size] into features [images, dim].

        A backbone with several encoders takes one tensor per encoder. If `patches`, the result is
        [images, 1 + patches, dim]: the global feature, followed by the patch features.
        """
        encoder_inputs = [pixels] if isinstance(pixels, Tensor) else pixels
        if len(encoder_inputs) != len(self.image_encoders):
            raise UTLError(
                f"Expected pixels to be a list of {len(self.image_encoders)} tensors, one per "
                f"encoder of {self.name}, got {len(encoder_inputs)}."
            )
        if patches:
            self.check_patch_support()
        features = [
            encoder.encode(encoder_input, patches)
            for encoder, encoder_input in zip(self.image_encoders, encoder_inputs, strict=True)
        ]
        return self.join(features).to(self.device)

    def check_patch_support(self) -> None:
        """Raise `UTLError` if the backbone cannot return patch features."""
        first_encoder = self.image_encoders[0]
        if len(self.image_encoders) > 1:
            raise UTLError(
                f"This method needs the features of patches, and the encoders of {self.name} have "
                f"different patch grids. Choose a single encoder, such as {first_encoder.name}."
            )
        if first_encoder.model.config.layers is None:
            raise UTLError(
                f"This method needs the features of patches, and {self.name} returns only a global "
                "feature. Choose a named encoder, such as ViT-B/16."
            )

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate each encoder's unit features into unit features [..., dim]."""
        if len(parts) == 1:
            return parts[0]
        return torch.cat(list(parts), dim=-1) / math.sqrt(len(parts))

    def split(self, features: Tensor) -> list[Tensor]:
        """Invert `join`. Text features are comparable with the first of the returned tensors."""
        if len(self.spans) == 1:
            return [features]
        return [features[..., span] * math.sqrt(len(self.spans)) for span in self.spans]

    @property
    def text(self) -> TextEncoder:
        """The text encoder. Raises `UTLError` unless `has_text`."""
        if self._text_encoder is None:
            raise UTLError(
                f"This method encodes class names, and {self.image_encoders[0].name} has no text "
                "encoder that UTL supports. List a model with a text encoder first, as in "
                "SigLIP2-B/16+DINOv2-B/14, or choose an image-only method."
            )
        return self._text_encoder

    @property
    def text_tower(self) -> TextTower:
        return self.text.tower

    @property
    def width(self) -> int:
        """The dimension of a token embedding."""
        return self.text.start_embeddings.shape[1]

    @property
    def logit_scale(self) -> float:
        return self.text.logit_scale

    @property
    def joined_logit_scale(self) -> float:
        """The logit scale for `spans[0]` of joined features, whose norm is 1 / sqrt(encoders)."""
        return self.logit_scale * math.sqrt(len(self.spans))

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text` at the start of a prompt, without special tokens."""
        return self.text.tokenizer(text)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Return the embeddings [tokens, width] of the token ids `tokens`."""
        return self.text.embed(tokens)

    def embed_names(self, names: Sequence[str], context_length: int) -> list[Tensor]:
        """Embed `name, ".", EOS` for each of `names`, to follow `context_length` learned tokens."""
        tokenizer = self.text.tokenizer
        return self.text.embed_sequences(
            [tokenizer.encode_class_name(name, context_length) for name in names]
        )

    def prompts(self, context: Tensor, suffixes: Sequence[Tensor]) -> Prompts:
        """Return the prompts `BOS, context, suffix`. All parts are embeddings [tokens, width]."""
        return Prompts(torch.cat([self.text.start_embeddings, context]), suffixes)

    def encode_names(self, names: Sequence[str], template: str) -> Tensor:
        """Return text features [names, text.dim] for a `template` such as "a photo of a {}."."""
        return self.text.encode_names(names, template)

    def find_nearest_tokens(self, vectors: Tensor, token_count: int) -> list[list[str]]:
        """Return the `token_count` most similar tokens for each of `vectors` [tokens, width]."""
        return self.text.find_nearest_tokens(vectors, token_count)

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        """Return cosine similarities times `logit_scale`, [images, prompts].

        SigLIP's `text.logit_bias` is omitted. It is constant across prompts, so it affects neither
        a softmax nor a ranking.
        """
        if len(self.spans) > 1 and image_features.shape[-1] == self.dim:
            scaled_text_features = self.joined_logit_scale * text_features
            return image_features[..., self.spans[0]] @ scaled_text_features.T
        return self.logit_scale * image_features @ text_features.T
