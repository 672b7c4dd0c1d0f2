"""Infer a model config from a PyTorch module, and whether UTL's towers implement the model."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from utl.common.errors import UTLError
from utl.common.files import hash_json
from utl.encoders.config import (
    ModelConfig,
    PretrainedModel,
    TextConfig,
    TokenizerConfig,
    TransformerConfig,
)
from utl.encoders.devices import CPU
from utl.encoders.fast.checkpoint_conversion import has_supported_keys, select_image_weights
from utl.encoders.library_wrappers import (
    LibraryImageTower,
    get_token_embedding,
    has_model_level_pooling,
)
from utl.encoders.registry import NAMED_ENCODERS
from utl.encoders.runtime import Runtime
from utl.encoders.state_dict import StateDict
from utl.encoders.weights import hash_weights, select_clip_parameters
from utl.images.transforms import PIXEL_MEAN, PIXEL_STD, Preprocessing

# The named encoder whose tokenizer is used for a model with this many token embeddings.
ENCODERS_BY_VOCABULARY_SIZE = {
    49408: NAMED_ENCODERS["ViT-B/16"],
    256000: NAMED_ENCODERS["SigLIP2-B/16"],
}
ACTIVATION_NAMES = {"QuickGELU": "quick_gelu", "GELU": "gelu", "GELUTanh": "gelu_tanh"}
# The last dimension of the first of these that an image tower has is its feature dimension.
OUTPUT_TENSOR_NAMES = ("proj", "attnpool.c_proj.bias", "ln_post.bias")
# The module attributes that are hashed into a library model's fingerprint.
HASHED_ATTRIBUTES = ("num_heads", "eps", "approximate", "pool_type", "global_pool")
RESNET_STRIDE = 32


def copy_module(name: str, module: Any) -> PretrainedModel:
    """Convert a copy of the caller's `module`, so that later changes to it have no effect."""
    is_clip = hasattr(module, "encode_text") and getattr(module, "visual", None) is not None
    if not (is_clip or hasattr(module, "pretrained_cfg")):
        raise UTLError(
            f"Expected a model from clip.load, open_clip or timm for {name}, got "
            f"{type(module).__name__}."
        )
    return convert_module(name, copy.deepcopy(module))


def convert_module(
    name: str, module: Any, tokenizer: TokenizerConfig | bool = True
) -> PretrainedModel:
    """Freeze a CLIP or timm `module` in place, and infer its config and fingerprint.

    `tokenizer` is the text tower's tokenizer, True to infer it from the vocabulary size, or False
    if it is unsupported. In that case the model has no text encoder.
    """
    module = module.to("cpu", torch.float32).eval().requires_grad_(False)
    weights: StateDict = module.state_dict()
    is_clip = hasattr(module, "encode_text")
    if is_clip:
        preprocessing = _infer_clip_preprocessing(name, module.visual, weights)
        image_config = _infer_clip_image_config(module)
        text_config = _infer_text_config(module, tokenizer)
    else:
        preprocessing = _infer_timm_preprocessing(name, module)
        image_config = _infer_timm_config(module)
        text_config = None
    if image_config is None:
        pixels = torch.zeros(1, 3, preprocessing.size, preprocessing.size, dtype=torch.float32)
        dim = LibraryImageTower(module, Runtime(CPU))(pixels).shape[-1]
    else:
        tower_weights = select_image_weights(weights)
        output_name = next(key for key in OUTPUT_TENSOR_NAMES if key in tower_weights)
        dim = tower_weights[output_name].shape[-1]
    config = ModelConfig(dim, preprocessing, image_config, text_config)
    if image_config is None or (text_config and text_config.layers is None):
        module_hash = hash_json([hash_weights(weights), _list_hashed_settings(module)])
        return PretrainedModel(
            name, weights, config, config.compute_fingerprint(module_hash), module
        )
    if is_clip:
        weights = select_clip_parameters(weights)
    return PretrainedModel(name, weights, config, config.compute_fingerprint(hash_weights(weights)))


def infer_openai_config(name: str, weights: StateDict) -> ModelConfig:
    """Return the config of `weights` in OpenAI's architecture. Raise for any other layout."""
    is_vit = "visual.proj" in weights
    bias_names = {
        "ln_final.bias",
        "visual.ln_pre.bias" if is_vit else "visual.attnpool.q_proj.bias",
    }
    required_names = {*bias_names, "text_projection", "positional_embedding", "logit_scale"}
    is_complete = required_names <= set(weights)
    if not is_complete or any(
        len(weights[key]) % TransformerConfig.head_width for key in bias_names
    ):
        raise UTLError(
            f"{name} is not a CLIP model in OpenAI's layout. For another open_clip model, pass "
            "ARCHITECTURE@FILE."
        )
    dim = weights["text_projection"].shape[1]
    text_config = TextConfig(context_length=len(weights["positional_embedding"]))
    return ModelConfig(dim, _infer_clip_preprocessing(name, None, weights), text=text_config)


def _build_preprocessing(
    name: str, size: int | Sequence[int], resize_mode: str, **options: Any
) -> Preprocessing:
    """Return the preprocessing for a library's settings. Raise if it is not square, or pads."""
    height, width = (size, size) if isinstance(size, int) else size
    if height != width or resize_mode not in ("squash", "shortest", "center"):
        raise UTLError(
            f"{name} resizes images to {width} x {height} pixels in the mode '{resize_mode}', but "
            "UTL supports only a square crop or squash. Choose another backbone."
        )
    preprocessing = Preprocessing(height, squash=resize_mode == "squash", **options)
    if preprocessing.crop_fraction > 1:
        raise UTLError(
            f"{name} has crop_pct {preprocessing.crop_fraction}, which pads images, but UTL "
            "supports a crop_pct of at most 1. Choose another backbone."
        )
    return preprocessing


def _infer_clip_preprocessing(name: str, visual: Any, weights: StateDict) -> Preprocessing:
    size = getattr(visual, "image_size", 0)
    if not size and "visual.class_embedding" in weights:
        grid_size = math.isqrt(len(weights["visual.positional_embedding"]) - 1)
        size = grid_size * weights["visual.conv1.weight"].shape[-1]
    elif not size:
        grid_size = math.isqrt(len(weights["visual.attnpool.positional_embedding"]) - 1)
        size = grid_size * RESNET_STRIDE
    config = getattr(visual, "preprocess_cfg", {})
    return _build_preprocessing(
        name,
        size,
        config.get("resize_mode") or "shortest",
        mean=tuple(config.get("mean") or PIXEL_MEAN),
        std=tuple(config.get("std") or PIXEL_STD),
        interpolation="bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
    )


def _infer_timm_preprocessing(name: str, module: Any) -> Preprocessing:
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(module)
    channel_count, *size = config["input_size"]
    if channel_count != 3:
        raise UTLError(
            f"{name} takes {channel_count} input channels, expected 3 (RGB). Choose another "
            "backbone."
        )
    patch_embedding = getattr(module, "patch_embed", None)
    return _build_preprocessing(
        name,
        getattr(patch_embedding, "img_size", None) or size,
        config["crop_mode"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation=config["interpolation"],
        crop_fraction=config["crop_pct"],
    )


def _build_transformer_config(
    width: int, head_count: int, activation: Any, norm: Any
) -> TransformerConfig | None:
    """Return the config of a block, or None if its activation or norm is unsupported."""
    if getattr(activation, "approximate", None) == "tanh":
        activation_name = "gelu_tanh"
    else:
        activation_name = ACTIVATION_NAMES.get(type(activation).__name__, "")
    if not (activation_name and isinstance(norm, nn.LayerNorm)):
        return None
    return TransformerConfig(width // head_count, activation_name, norm.eps)


def _infer_clip_transformer_config(tower: Any) -> TransformerConfig | None:
    """Return the config of a transformer from OpenAI's code, a fork of it, or open_clip."""
    blocks = getattr(getattr(tower, "transformer", None), "resblocks", None)
    if not blocks or type(blocks[0]).__name__ == "CustomResidualAttentionBlock":
        return None
    block = blocks[0]
    return _build_transformer_config(
        block.mlp.c_fc.in_features, block.attn.num_heads, block.mlp.gelu, block.ln_1
    )


def _infer_clip_image_config(module: Any) -> TransformerConfig | None:
    """Return the config of a CLIP model's image tower, or None if UTL does not implement it."""
    if has_model_level_pooling(module):
        return None
    visual = module.visual
    if hasattr(visual, "trunk"):  # open_clip's wrapper of a timm model, which may add a projection
        return None if list(visual.head.parameters()) else _infer_timm_config(visual.trunk)
    if hasattr(visual, "pretrained_cfg"):
        return _infer_timm_config(visual)
    if attention_pool := getattr(visual, "attnpool", None):  # a ResNet
        return TransformerConfig(attention_pool.q_proj.in_features // attention_pool.num_heads)
    if getattr(visual, "attn_pool", None) or getattr(visual, "pool_type", "tok") != "tok":
        return None
    return _infer_clip_transformer_config(visual)


def _infer_timm_config(model: Any) -> TransformerConfig | None:
    """Return the config of a plain ViT with class-token or attention pooling, else None."""
    if type(model).__name__ != "VisionTransformer" or not has_supported_keys(model.state_dict()):
        return None
    block = model.blocks[0]
    if (type(block).__name__, type(block.mlp).__name__) != ("Block", "Mlp"):
        return None
    pools_all_tokens = model.pool_include_prefix or not model.num_prefix_tokens
    if not (model.global_pool == "token" or (model.global_pool == "map" and pools_all_tokens)):
        return None
    embedding = model.patch_embed
    if embedding.dynamic_img_pad and embedding.img_size[0] % embedding.patch_size[0]:
        return None
    return _build_transformer_config(
        model.embed_dim, block.attn.num_heads, block.mlp.act, block.norm1
    )


def _infer_text_config(module: Any, tokenizer: TokenizerConfig | bool) -> TextConfig | None:
    """Return the config of a CLIP model's text encoder, or None without a supported tokenizer."""
    named_encoder = ENCODERS_BY_VOCABULARY_SIZE.get(get_token_embedding(module).num_embeddings)
    if isinstance(tokenizer, TokenizerConfig):
        tokenizer_config: TokenizerConfig | None = tokenizer
    elif tokenizer and named_encoder and named_encoder.model_config.text:
        tokenizer_config = named_encoder.model_config.text.tokenizer
    else:
        return None
    tower = getattr(module, "text", module)
    is_causal = getattr(tower, "attn_mask", True) is not None
    pool_type = getattr(tower, "pool_type", getattr(module, "text_pool_type", "argmax"))
    # In CLIP's vocabulary the EOS token has the highest id, so argmax pooling selects it.
    has_eos_pooling = pool_type == "eos" or (pool_type == "argmax" and tokenizer_config is None)
    is_implemented = (
        (has_eos_pooling if is_causal else pool_type == "last")
        and getattr(tower, "text_projection", None) is not None
        and getattr(tower, "cls_emb", None) is None
        and not getattr(tower, "use_pad_mask", False)
    )
    transformer_config = _infer_clip_transformer_config(tower) if is_implemented else None
    return TextConfig(transformer_config, is_causal, module.context_length, tokenizer_config)


def _list_hashed_settings(module: nn.Module) -> list[str]:
    """List the settings, other than weights, that determine a library module's features."""
    settings = set()
    for submodule in module.modules():
        attributes = vars(submodule)
        settings |= {f"{key} {attributes[key]}" for key in HASHED_ATTRIBUTES if key in attributes}
        class_name = type(submodule).__name__
        if any(activation in class_name for activation in ("GELU", "ReLU", "SiLU")):
            settings.add(class_name)
    if has_model_level_pooling(module):
        settings.add(f"attn_pool_type {module.attn_pool_type}")
    return sorted(settings)
