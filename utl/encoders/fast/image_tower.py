"""A vision transformer from pixels [images, 3, size, size] to features [images, dim].

The state dict determines its optional parts: a class token or attention pooling, registers,
LayerScale, an input norm and an output projection.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from utl.encoders.config import TransformerConfig
from utl.encoders.fast.checkpoint_conversion import resample_position_embeddings
from utl.encoders.fast.transformer import MLP, LayerNorm, build_layers
from utl.encoders.runtime import Runtime
from utl.encoders.state_dict import StateDict, select_by_prefix


class VisionTransformer:
    def __init__(
        self, weights: StateDict, config: TransformerConfig, size: int, runtime: Runtime
    ) -> None:
        kernel = weights["conv1.weight"]  # [width, 3, patch_size, patch_size]
        width = len(kernel)
        self.patch_size = kernel.shape[-1]
        float32_runtime = replace(runtime, precision="float32")
        self.patch_embed = float32_runtime.build_linear(
            kernel.flatten(1), weights.get("conv1.bias", kernel.new_zeros(width))
        )
        prefix_tokens = [
            weights[key].view(-1, width)
            for key in ("class_embedding", "registers")
            if key in weights
        ]
        self.prefix_tokens = torch.cat([kernel.new_zeros(0, width), *prefix_tokens])
        self.positions = resample_position_embeddings(
            weights["positional_embedding"], len(self.prefix_tokens), size // self.patch_size
        )
        has_input_norm = "ln_pre.weight" in weights
        self.input_norm = LayerNorm(weights, "ln_pre", config) if has_input_norm else None
        self.layers = build_layers(weights, config, runtime)
        self.final_norm = LayerNorm(weights, "ln_post", config)
        pool_weights = select_by_prefix(weights, "attn_pool.")
        self.pool = AttentionPool(pool_weights, config, float32_runtime) if pool_weights else None
        self.projection = weights.get("proj")

    def __call__(self, pixels: Tensor, patches: bool = False) -> Tensor:
        """Return [images, dim], or with `patches` [images, 1 + patches, dim], global first."""
        patch_size = self.patch_size
        grid_size = pixels.shape[-1] // patch_size
        x = pixels[..., : grid_size * patch_size, : grid_size * patch_size]
        x = x.reshape(-1, 3, grid_size, patch_size, grid_size, patch_size)
        x = self.patch_embed(x.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2))
        if len(self.prefix_tokens):
            x = torch.cat([self.prefix_tokens.expand(x.shape[0], -1, -1), x], dim=1)
        x = x + self.positions  # [images, tokens, width]
        if self.input_norm:
            x = self.input_norm(x)
        for layer in self.layers[:-1]:
            x = layer(x)
        if self.pool:
            x = self.pool(self.final_norm(self.layers[-1](x)), patches)
        else:
            x = self.final_norm(self._pool_class_token(x, patches))
        x = x if patches else x[:, 0]
        return x if self.projection is None else x @ self.projection

    def _pool_class_token(self, x: Tensor, patches: bool) -> Tensor:
        """Run the last layer for the class token. A patch attends only to itself, as in LoCoOp."""
        last_layer = self.layers[-1]
        prefix_length = len(self.prefix_tokens)
        qkv = last_layer.project_qkv(x)
        attended = last_layer.attend(qkv[:, :1], qkv)
        if not patches:
            return last_layer.add_residuals(x[:, :1], attended)
        values = qkv[:, prefix_length:].chunk(3, dim=-1)[2]
        x = torch.cat([x[:, :1], x[:, prefix_length:]], dim=1)
        return last_layer.add_residuals(x, torch.cat([attended, values], dim=1))


class AttentionPool:
    """SigLIP's pooling head, in which one learned query attends to all tokens.

    With a single query it is cheaper to fold the key projection into the query, and to apply the
    value projection after the weighted average.
    """

    def __init__(self, weights: StateDict, config: TransformerConfig, runtime: Runtime) -> None:
        query = weights["q.weight"] @ weights["latent"].flatten() + weights["q.bias"]
        query = query.view(-1, 1, config.head_width) * config.head_width**-0.5
        key_weight, self.value_weight = weights["kv.weight"].view(
            2, len(query), config.head_width, -1
        )
        self.query = (query @ key_weight)[:, 0]  # [heads, width]; the key bias cancels in softmax
        self.value_bias = weights["kv.bias"].chunk(2)[1]
        self.out_proj = runtime.build_linear(weights["proj.weight"], weights["proj.bias"])
        self.mlp = MLP(weights, config, runtime)

    def __call__(self, x: Tensor, patches: bool) -> Tensor:
        """Return [images, 1, width]. With `patches`, append the output for each patch alone."""
        averages = (self.query @ x.mT).softmax(dim=-1) @ x  # [images, heads, width]
        values = (averages.transpose(0, 1) @ self.value_weight.mT).transpose(0, 1)
        values = values.flatten(1)[:, None]
        if patches:
            values = torch.cat([values, x @ self.value_weight.flatten(0, 1).T], dim=1)
        return self.mlp(self.out_proj(values + self.value_bias))
