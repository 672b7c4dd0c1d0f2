"""Conversion of an image tower's state dict from timm's names to open_clip's."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.state_dict import StateDict, StateDictView, select_by_prefix

# The substitutions are applied in order.
_KEY_SUBSTITUTIONS = {
    r"^blocks\.": "transformer.resblocks.",
    r"^patch_embed\.proj\.": "conv1.",
    r"^pos_embed$": "positional_embedding",
    r"^cls_token$": "class_embedding",
    r"^reg_token$": "registers",
    r"^norm_pre\.": "ln_pre.",
    r"^norm\.": "ln_post.",
    r"^attn_pool\.norm\.": "attn_pool.ln_2.",
    r"\.norm([12])\.": r".ln_\1.",
    r"\.ls([12])\.": r".ls_\1.",
    r"\.attn\.qkv\.": ".attn.in_proj_",
    r"\.attn\.proj\.": ".attn.out_proj.",
    r"\.mlp\.fc1\.": ".mlp.c_fc.",
    r"\.mlp\.fc2\.": ".mlp.c_proj.",
}
# The components of the keys that `VisionTransformer` reads.
_SUPPORTED_KEY_PARTS = (
    "class_embedding registers positional_embedding conv1 ln_pre ln_post transformer resblocks "
    "attn in_proj_weight in_proj_bias out_proj ln_1 ln_2 ls_1 ls_2 gamma mlp c_fc c_proj "
    "attn_pool latent q kv proj weight bias"
)
_REQUIRED_KEYS = {"pos_embed", "norm.bias", "blocks.0.attn.qkv.bias", "blocks.0.attn.proj.bias"}


def has_supported_keys(weights: StateDict) -> bool:
    """Return whether a timm state dict has the keys that `VisionTransformer` reads, and no more."""
    parts = {part for key in weights for part in _convert_key(key).split(".") if not part.isdigit()}
    return parts <= set(_SUPPORTED_KEY_PARTS.split()) and set(weights) >= _REQUIRED_KEYS


def _convert_key(key: str) -> str:
    for pattern, replacement in _KEY_SUBSTITUTIONS.items():
        key = re.sub(pattern, replacement, key)
    return key


def select_image_weights(weights: StateDict, device: torch.device | None = None) -> StateDict:
    """Select the image tower of an open_clip or timm state dict, under open_clip's names."""
    for prefix in ("visual.", "trunk."):
        if any(key.startswith(prefix) for key in weights):
            weights = select_by_prefix(weights, prefix)
    return StateDictView(weights, {_convert_key(key): key for key in weights}, device)


def resample_position_embeddings(embeddings: Tensor, prefix_length: int, grid_size: int) -> Tensor:
    """Return [prefix_length + grid_size², width], resampled as timm does for another resolution.

    The prefix tokens are the class token and the registers. Some models give them no position.
    """
    embeddings = embeddings.flatten(0, -2)
    is_square = math.isqrt(len(embeddings)) ** 2 == len(embeddings)
    if len(embeddings) != prefix_length + grid_size**2 and is_square:
        embeddings = functional.pad(embeddings, (0, 0, prefix_length, 0))
    source_size = math.isqrt(len(embeddings) - prefix_length)
    if source_size == grid_size:
        return embeddings
    grid = embeddings[prefix_length:].view(1, source_size, source_size, -1).permute(0, 3, 1, 2)
    # On the CPU, as MPS may lack the antialiased filter.
    grid = functional.interpolate(grid.cpu(), grid_size, mode="bicubic", antialias=True)
    return torch.cat([embeddings[:prefix_length], grid[0].flatten(1).T.to(embeddings.device)])
