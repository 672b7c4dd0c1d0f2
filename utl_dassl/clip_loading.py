"""Loading weights into a checkout's `clip` package on a PyTorch without `torch.jit.load`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Self

import torch
from torch import Tensor

from utl.common.errors import UTLError
from utl.encoders.registry import NAMED_ENCODERS, OPENAI_ENCODERS
from utl.encoders.weights import get_weights_path, read_weights


@dataclass
class WeightsArchive:
    """The subset of `ScriptModule` that `clip.load` and CoOp's `load_clip_to_cpu` call."""

    tensors: dict[str, Tensor]

    def eval(self) -> Self:
        return self

    def state_dict(self) -> dict[str, Tensor]:
        return self.tensors


@dataclass
class WeightsLocator:
    """Replaces `clip._download`, so that `clip` and UTL share one weights file per model."""

    model_urls: dict[str, str]  # `clip._MODELS`
    download: Callable[..., str]  # the original, for models that UTL does not know

    def __call__(self, url: str, *args: Any, **kwargs: Any) -> str:
        for model_name, model_url in self.model_urls.items():
            if model_url == url and _is_openai_model(model_name):
                return str(get_weights_path(model_name))
        return self.download(url, *args, **kwargs)


def patch_clip_loading() -> None:
    """Define `torch.jit.load`, and patch `_download` in every imported `clip`. Idempotent."""
    vars(torch.jit)["load"] = _load_archive
    for clip in _find_clip_modules():
        if not isinstance(clip._download, WeightsLocator):
            vars(clip)["_download"] = WeightsLocator(clip._MODELS, clip._download)


def register_backbone(backbone_name: str) -> None:
    """Add `backbone_name`, an OpenAI model or a weights file, to every imported `clip._MODELS`."""
    for clip in _find_clip_modules():
        if _is_openai_model(backbone_name):
            clip._MODELS.setdefault(backbone_name, backbone_name)
        elif backbone_name in NAMED_ENCODERS or set(backbone_name) & set("+:@"):
            raise UTLError(
                f"--backbone is {backbone_name}, but a checkout's trainers load only OpenAI's "
                "CLIP models. Pass one of those, or use a UTL trainer such as OpenCoOp."
            )


def _load_archive(file: str | os.PathLike[str] | IO[bytes], *_: Any, **__: Any) -> WeightsArchive:
    """Read a TorchScript archive, a state dict or a safetensors file onto the CPU."""
    path = file if isinstance(file, str | os.PathLike) else file.name
    return WeightsArchive(read_weights(Path(path)))


def _is_openai_model(name: str) -> bool:
    """A weights file is assumed to have OpenAI's layout. `clip.build_model` checks it."""
    return name in OPENAI_ENCODERS or Path(name).expanduser().is_file()


def _find_clip_modules() -> list[ModuleType]:
    """Return the imported copies of OpenAI's clip/clip.py. A fork may vendor several."""
    return [
        module
        for module_name, module in list(sys.modules.items())
        if module_name.endswith(".clip") and hasattr(module, "_MODELS")
    ]
