"""Locate, read and hash weights files."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from utl.common.errors import UTLError
from utl.encoders.hub import fetch_file
from utl.encoders.registry import NAMED_ENCODERS, OPENAI_ENCODERS, normalize_backbone_name
from utl.encoders.state_dict import TOKEN_EMBEDDING_KEY, StateDict, StateDictView
from utl.encoders.torchscript import is_torchscript, read_torchscript

# The parameters of an unmodified CLIP. Those that a fork adds, such as visual prompts, are
# excluded. Fingerprints hash exactly these tensors, so the pattern must not change.
_CLIP_PARAMETER_PATTERN = re.compile(
    r"logit_scale|text_projection|token_embedding\.weight|(visual\.)?positional_embedding"
    r"|visual\.(class_embedding|proj|attnpool\.positional_embedding)"
    r"|(ln_final|visual\.(ln_pre|ln_post|attnpool\.[qkvc]_proj))\.(weight|bias)"
    r"|logit_bias|text_projection\.(weight|bias)|(text|visual\.trunk)\..*|.*\.ls_[12]\.gamma"
    r"|(visual\.)?transformer\.resblocks\.\d+\."
    r"(attn\.in_proj_|(ln_[12]|attn\.out_proj|mlp\.c_fc|mlp\.c_proj)\.)(weight|bias)"
    r"|visual\.(layer\d\.\d+\.)?(conv\d|bn\d|downsample\.\d)\.(weight|bias|running_(mean|var))"
)


def find_openai_download(name: str) -> Path | None:
    """Return the file that OpenAI's `clip` package downloaded for the encoder `name`, or None."""
    path = Path.home() / ".cache" / "clip" / f"{name.replace('/', '-')}.pt"
    return path if name in OPENAI_ENCODERS and path.is_file() else None


def get_weights_path(name: str) -> Path:
    """Return the weights file of a named encoder, downloaded if necessary, or `name` as a path."""
    name = normalize_backbone_name(name)
    if name not in NAMED_ENCODERS:
        return Path(name).expanduser()
    return find_openai_download(name) or LazyStateDict(name).path


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format's reader raises different exception types
        cause = str(error).partition("\n")[0]
        raise UTLError(
            f"Cannot read the weights in {path}: the file is truncated or is not a weights file "
            f"({cause}). Delete it and download it again."
        ) from error


class LazyStateDict(StateDictView):
    """The weights of a named encoder. Tensors are read on access, so unused towers use no RAM."""

    def __init__(self, name: str) -> None:
        config = NAMED_ENCODERS[name]
        self.name = name
        self.path = fetch_file(config.repository, config.weights_file_name, config.revision)
        with _wrap_read_errors(self.path), safe_open(self.path, "pt") as file:
            super().__init__({}, {key: key for key in file.keys()})  # noqa: SIM118

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self.path, "pt") as file:
            mapped_tensor = file.get_tensor(self.source_keys[key])
        # Cloning releases the memory-mapped pages. The token embedding stays mapped, because only
        # a few of its rows are read.
        return mapped_tensor if key.endswith(TOKEN_EMBEDDING_KEY) else mapped_tensor.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyStateDict, (self.name,)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, a saved state dict or a TorchScript archive. No code is executed."""
    with _wrap_read_errors(path):
        if _is_safetensors(path):  # cloned, because the mapped file may change while in use
            return {key: tensor.clone() for key, tensor in load_file(path).items()}
        if is_torchscript(path):
            return read_torchscript(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def has_openai_architecture(path: Path) -> bool:
    """Return whether the file `path` itself declares OpenAI's architecture.

    A TorchScript archive does, and so does a safetensors file whose metadata has the entry
    `"architecture": "openai"`.
    """
    if not _is_safetensors(path):
        return is_torchscript(path)
    with _wrap_read_errors(path), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("architecture") == "openai"


def select_clip_parameters(state_dict: StateDict) -> StateDict:
    """Return a float32 view of the parameters in `state_dict` that an unmodified CLIP has."""
    keys = filter(_CLIP_PARAMETER_PATTERN.fullmatch, state_dict)
    return StateDictView(state_dict, {key: key for key in keys})


def hash_weights(weights: StateDict) -> str:
    """Hash the keys and float32 values. The result is independent of the file format."""
    hasher = hashlib.sha256()
    for key in sorted(weights):
        hasher.update(key.encode())
        hasher.update(weights[key].float().cpu().contiguous().numpy().data)
    return hasher.hexdigest()[:16]
