"""The registry of named encoders, and the parser of backbone names. No weights are read here."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from utl.common.errors import UTLError, make_choice_error
from utl.common.files import read_resource_table
from utl.encoders.config import ModelConfig, TextConfig, TokenizerConfig, TransformerConfig
from utl.images.transforms import Preprocessing

OPEN_CLIP_WEIGHTS_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
OPEN_CLIP_CONFIG_FILE = "open_clip_config.json"
TIMM_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
TIMM_CONFIG_FILE = "config.json"
HUB_PREFIXES = ("hf-hub", "timm")


@dataclass(frozen=True)
class PretrainedConfig:
    """A named encoder. Its revision is pinned, so its weights need not be hashed."""

    repository: str
    revision: str
    size_megabytes: int
    license: str
    fingerprint: str  # keys feature stores and models, so it changes only if the features do
    model_config: ModelConfig

    @property
    def weights_file_name(self) -> str:
        return OPEN_CLIP_WEIGHTS_FILES[0] if self.model_config.text else TIMM_WEIGHTS_FILES[0]


def _build_model_config(row: dict[str, str]) -> ModelConfig:
    """Return the config of the model family in a row of encoders.tsv."""
    dim = int(row["dim"])
    size = int(row["size"])
    gelu_config = TransformerConfig(activation="gelu", epsilon=1e-6)
    if row["family"] == "dinov2":
        preprocessing = Preprocessing(size, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
        return ModelConfig(dim, preprocessing, gelu_config, text=None)
    if row["family"] == "siglip2":
        preprocessing = Preprocessing(size, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), squash=True)
        text_config = TextConfig(
            TransformerConfig(activation="gelu_tanh", epsilon=1e-6),
            is_causal=False,
            context_length=64,
            tokenizer=TokenizerConfig(row["repository"], row["revision"], "canonicalize"),
        )
        return ModelConfig(dim, preprocessing, gelu_config, text_config)
    return ModelConfig(dim, Preprocessing(size))


def _parse_registry_row(row: dict[str, str]) -> PretrainedConfig:
    return PretrainedConfig(
        repository=row["repository"],
        revision=row["revision"],
        size_megabytes=int(row["megabytes"]),
        license=row["licence"],
        fingerprint=row["fingerprint"],
        model_config=_build_model_config(row),
    )


_ROWS = read_resource_table("encoders.tsv")
NAMED_ENCODERS = {row["name"]: _parse_registry_row(row) for row in _ROWS}
OPENAI_ENCODERS = {
    row["name"]: NAMED_ENCODERS[row["name"]] for row in _ROWS if row["family"] == "openai"
}
# The encoders that `precision="auto"` may run in bfloat16. OpenAI's stay in float32, because
# prompt learning backpropagates through their text towers.
AUTO_BFLOAT16_FINGERPRINTS = {
    config.fingerprint for name, config in NAMED_ENCODERS.items() if name not in OPENAI_ENCODERS
}


class EncoderName(NamedTuple):
    """One parsed component of a backbone name."""

    kind: str  # release (a named encoder), hf-hub, timm or file
    target: str  # the registry name, `REPO[@REVISION]`, `MODEL[@REVISION]`, or the path
    architecture: str = ""  # in ARCHITECTURE@FILE: `openai`, or an open_clip model name

    def __str__(self) -> str:
        if self.kind in HUB_PREFIXES:
            return f"{self.kind}:{self.target}"
        return f"{self.architecture}@{self.target}" if self.architecture else self.target

    @property
    def has_text(self) -> bool:
        if self.kind == "named":
            return NAMED_ENCODERS[self.target].model_config.text is not None
        return self.kind != "timm"


class BackboneCapabilities(NamedTuple):
    """The properties of a backbone that follow from its name alone."""

    has_text: bool
    encoder_count: int


def parse_backbone_name(name: str) -> list[EncoderName]:
    """Parse `NAME[+NAME]` into its encoders. A path may itself contain a plus sign."""
    parts = name.split("+")
    encoder_names: list[EncoderName] = []
    while parts:
        for part_count in range(len(parts), 0, -1):  # the longest match wins
            if encoder_name := _parse_encoder_name("+".join(parts[:part_count]).strip()):
                break
        else:
            patterns = ["hf-hub:REPO", "timm:MODEL", "the path of a weights file"]
            choices = [*NAMED_ENCODERS, *patterns, "or several joined by +"]
            raise make_choice_error("backbone", parts[0], choices)
        if encoder_name in encoder_names:
            raise UTLError(f"The backbone '{name}' lists {encoder_name} twice. Remove one.")
        encoder_names.append(encoder_name)
        del parts[:part_count]
    return encoder_names


def _parse_encoder_name(name: str) -> EncoderName | None:
    for registered_name in NAMED_ENCODERS:
        if name.casefold() == registered_name.casefold():
            return EncoderName("named", registered_name)
    prefix, _, target = name.partition(":")
    if prefix.lower() in HUB_PREFIXES and target and "+" not in target:
        return EncoderName(prefix.lower(), target)
    if os.path.isfile(os.path.expanduser(name)):
        return EncoderName("file", name)
    architecture, _, path = name.partition("@")
    if "+" not in architecture and os.path.isfile(os.path.expanduser(path)):
        return EncoderName("file", path, architecture)
    return None


def get_capabilities(name: str) -> BackboneCapabilities:
    """Return the capabilities of the backbone `name` without loading it."""
    encoder_names = parse_backbone_name(name)
    return BackboneCapabilities(encoder_names[0].has_text, len(encoder_names))


def normalize_backbone_name(name: str) -> str:
    """Return the backbone `name` in the registry's letter case. Paths are unchanged."""
    return "+".join(map(str, parse_backbone_name(name)))


def make_backbone_name_absolute(name: str) -> str:
    """Return the backbone `name` with absolute paths, independent of the working directory."""
    parts = []
    for encoder_name in parse_backbone_name(name):
        target = encoder_name.target
        if encoder_name.kind == "file":
            target = str(Path(target).expanduser().absolute())
        parts.append(str(encoder_name._replace(target=target)))
    return "+".join(parts)
