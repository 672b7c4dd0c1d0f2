"""Architecture settings that a state dict does not contain. Defaults are those of OpenAI's CLIP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from utl.common.files import hash_json
from utl.encoders.state_dict import StateDict
from utl.images.transforms import Preprocessing

CLEANING_MODES = ("whitespace", "whitespace_underscore", "lower", "canonicalize")


@dataclass(frozen=True)
class TransformerConfig:
    """Hyperparameters of a transformer's blocks."""

    head_width: int = 64
    activation: str = "quick_gelu"  # or gelu, gelu_tanh
    epsilon: float = 1e-5  # of the layer norms


@dataclass(frozen=True)
class TokenizerConfig:
    """The location and options of a Hugging Face tokenizer."""

    repository: str  # a hub repository, or the absolute path of a directory
    revision: str | None = None
    cleaning_mode: str = "whitespace"  # one of CLEANING_MODES, as open_clip names them
    has_eos: bool = True  # CLIPA replaces the end-of-sequence token with padding


@dataclass(frozen=True)
class TextConfig:
    """The architecture of a text encoder."""

    layers: TransformerConfig | None = (
        TransformerConfig()
    )  # None if only the library's module implements the tower
    is_causal: bool = True  # a causal tower pools at the EOS token, others at the last position
    context_length: int = 77
    tokenizer: TokenizerConfig | None = None  # None for CLIP's BPE tokenizer


@dataclass(frozen=True)
class ModelConfig:
    """The architecture of an image encoder and its optional text encoder."""

    dim: int
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    layers: TransformerConfig | None = (
        TransformerConfig()
    )  # of the image tower; None as in TextConfig
    text: TextConfig | None = TextConfig()

    def compute_fingerprint(self, weights_hash: str) -> str:
        """Hash this config with `weights_hash`. For OpenAI's architecture, return it unchanged."""
        context_length = self.text.context_length if self.text else 0
        openai_config = ModelConfig(
            self.dim,
            Preprocessing(self.preprocessing.size),
            text=TextConfig(context_length=context_length),
        )
        if self == openai_config:
            return weights_hash
        return hash_json([weights_hash, _serialize_model_config(self)])


@dataclass(frozen=True, eq=False)
class PretrainedModel:
    """A loaded model, from which an image encoder and optionally a text encoder are built."""

    name: str
    weights: StateDict
    config: ModelConfig
    fingerprint: str  # a hash of the weights, the architecture and the preprocessing
    module: Any = None  # the library's module, if UTL does not implement one of its towers
    revision: str | None = None  # the hub commit of an `hf-hub:` or `timm:` model

    @property
    def pinned_name(self) -> str:
        """The name that loads the same hub commit again: `NAME@COMMIT`, or else `name`."""
        if self.revision is None:
            return self.name
        return f"{self.name.partition('@')[0]}@{self.revision}"


def combine_fingerprints(models: Sequence[PretrainedModel]) -> str:
    """Return the fingerprint of a backbone that consists of `models`, in this order."""
    fingerprints = [model.fingerprint for model in models]
    return fingerprints[0] if len(fingerprints) == 1 else hash_json(fingerprints)


# The keys below are hashed into the fingerprints of stored models and feature stores. They must
# not change when a field is renamed.


def _serialize_model_config(config: ModelConfig) -> dict[str, Any]:
    preprocessing = config.preprocessing
    return {
        "dim": config.dim,
        "preprocessing": {
            "size": preprocessing.size,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "squash": preprocessing.squash,
            "interpolation": preprocessing.interpolation,
            "crop_fraction": preprocessing.crop_fraction,
        },
        "layers": _serialize_transformer_config(config.layers),
        "text": _serialize_text_config(config.text),
    }


def _serialize_text_config(config: TextConfig | None) -> dict[str, Any] | None:
    if config is None:
        return None
    return {
        "layers": _serialize_transformer_config(config.layers),
        "causal": config.is_causal,
        "length": config.context_length,
        "vocabulary": None,  # the tokenizer is excluded, because its directory may move
    }


def _serialize_transformer_config(config: TransformerConfig | None) -> dict[str, Any] | None:
    if config is None:
        return None
    return {
        "head_width": config.head_width,
        "activation": config.activation,
        "epsilon": config.epsilon,
    }
