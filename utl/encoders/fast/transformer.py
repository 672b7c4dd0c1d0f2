"""Transformer layers of the image and text towers. Weights have open_clip's names."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.config import TransformerConfig
from utl.encoders.linear import ACTIVATIONS
from utl.encoders.runtime import Runtime
from utl.encoders.state_dict import StateDict, count_layers, select_by_prefix


class LayerNorm:
    def __init__(self, weights: StateDict, module_name: str, config: TransformerConfig) -> None:
        self.weight = weights[f"{module_name}.weight"]
        self.bias = weights[f"{module_name}.bias"]
        self.epsilon = config.epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Map three tensors [batch, heads, tokens, head_width] to [batch, queries, width]."""
    # The fused kernel is half as fast in bfloat16 on a CPU, and its GPU gradient is not
    # deterministic.
    avoid_fused_kernel = query.dtype == torch.bfloat16 if query.is_cpu else query.requires_grad
    if avoid_fused_kernel:
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        output = (scores if mask is None else scores + mask).softmax(dim=-1) @ value
    else:
        output = functional.scaled_dot_product_attention(query, key, value, mask)
    return output.transpose(1, 2).flatten(2)


def _get_linear_weights(
    weights: StateDict, prefix: str, layer_scale_key: str = ""
) -> tuple[Tensor, Tensor]:
    """Return a weight and bias, with the following LayerScale folded in if the model has one."""
    weight = weights[f"{prefix}weight"]
    bias = weights[f"{prefix}bias"]
    if layer_scale_key not in weights:
        return weight, bias
    scale = weights[layer_scale_key]
    return weight * scale[:, None], bias * scale


class MLP:
    """`x + fc2(activation(fc1(norm(x))))`."""

    def __init__(self, weights: StateDict, config: TransformerConfig, runtime: Runtime) -> None:
        self.norm = LayerNorm(weights, "ln_2", config)
        self.activation = ACTIVATIONS[config.activation]
        fc1_weight, fc1_bias = _get_linear_weights(weights, "mlp.c_fc.")
        fc2_weight, fc2_bias = _get_linear_weights(weights, "mlp.c_proj.", "ls_2.gamma")
        if (slope := self.activation.slope) != 1:
            fc1_weight = fc1_weight * slope
            fc1_bias = fc1_bias * slope
            fc2_weight = fc2_weight * (1 / slope)
        self.fc1 = runtime.build_linear(fc1_weight, fc1_bias)
        self.fc2 = runtime.build_linear(fc2_weight, fc2_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.fc2(self.fc1.forward_with_activation(self.norm(x), self.activation))


class Layer:
    """A pre-norm residual block, in separate steps so that a tower can drop tokens between them.

    Matmuls run in the runtime's precision. The residual stream and the norms stay in float32.
    """

    def __init__(self, weights: StateDict, config: TransformerConfig, runtime: Runtime) -> None:
        self.head_width = config.head_width
        self.attention_dtype = runtime.attention_dtype
        self.norm = LayerNorm(weights, "ln_1", config)
        self.in_proj = runtime.build_linear(*_get_linear_weights(weights, "attn.in_proj_"))
        self.out_proj = runtime.build_linear(
            *_get_linear_weights(weights, "attn.out_proj.", "ls_1.gamma")
        )
        self.mlp = MLP(weights, config, runtime)

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self.project_qkv(x)
        return self.add_residuals(x, self.attend(qkv, qkv))

    def project_qkv(self, x: Tensor) -> Tensor:
        """Return each token's concatenated query, key and value, [..., 3 * width]."""
        return self.in_proj(self.norm(x))

    def attend(self, query_qkv: Tensor, key_qkv: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend from `query_qkv` to `key_qkv`, which are both [batch, tokens, 3 * width]."""
        query, key, value = self._split_heads(key_qkv)
        if query_qkv is not key_qkv:
            query = self._split_heads(query_qkv)[0]
        return compute_attention(query, key, value, mask)

    def add_residuals(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add the projected attention output to `x`, and then the MLP's output."""
        return self.mlp(x + self.out_proj(attended))

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Return query, key and value, each [batch, heads, tokens, head_width]."""
        heads = qkv.unflatten(-1, (3, -1, self.head_width)).permute(2, 0, 3, 1, 4)
        if qkv.is_cpu and self.attention_dtype == torch.bfloat16:  # one copy for both matmuls
            heads = heads.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
        return heads.unbind()


def build_layers(weights: StateDict, config: TransformerConfig, runtime: Runtime) -> list[Layer]:
    prefix = "transformer.resblocks."
    blocks = [
        select_by_prefix(weights, f"{prefix}{index}.")
        for index in range(count_layers(weights, prefix))
    ]
    return [Layer(block, config, runtime) for block in blocks]
