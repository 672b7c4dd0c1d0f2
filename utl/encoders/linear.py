"""A linear layer with frozen weights, on the fastest matmul backend of the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from utl.common.errors import make_choice_error

MATMUL_BACKENDS = ("plain", "onednn")


class Activation(NamedTuple):
    """`function(slope * x) / slope`. The MLP folds `slope` into its weights."""

    function: Callable[[Tensor], Tensor]
    inplace_function: Callable[[Tensor], Tensor]
    onednn_name: str
    onednn_algorithm: str = ""
    slope: float = 1


def _make_gelu(approximate: str) -> Activation:
    return Activation(
        partial(functional.gelu, approximate=approximate),
        partial(torch.ops.aten.gelu_, approximate=approximate),
        "gelu",
        approximate,
    )


IDENTITY = Activation(torch.nn.Identity(), torch.nn.Identity(), "none")
ACTIVATIONS = {
    "quick_gelu": Activation(
        functional.silu, partial(functional.silu, inplace=True), "swish", slope=1.702
    ),
    "gelu": _make_gelu("none"),
    "gelu_tanh": _make_gelu("tanh"),
}


@cache
def is_onednn_available(dtype: torch.dtype = torch.float32) -> bool:
    """Test PyTorch's private oneDNN operators, which depend on the build and the CPU."""
    ones = torch.ones(2, 2, dtype=dtype, device="cpu")
    try:
        return all(
            _run_onednn_linear(ones, _pack_weight(ones), None, activation).all()
            for activation in ACTIVATIONS.values()
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


def select_matmul_backend(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """Select by a rule, not by timing, so that a seed gives one result. `UTL_MATMUL` overrides.

    PyTorch's default matmul does not use AVX-512 on AMD CPUs, and oneDNN does. Without AVX-512
    the default is at least as fast.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    backend = os.environ.get("UTL_MATMUL") or ("onednn" if has_avx512 else "plain")
    if backend not in MATMUL_BACKENDS:
        raise make_choice_error("UTL_MATMUL", backend, MATMUL_BACKENDS)
    return backend if device.type == "cpu" and is_onednn_available(dtype) else "plain"


class FrozenLinear:
    """`x @ weight.T + bias` in `dtype`, with a gradient for `x` only."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype = torch.float32,
        backend: str | None = None,
    ) -> None:
        self.backend = backend or select_matmul_backend(weight.device, dtype)
        self.dtype = dtype
        self.bias = bias.to(dtype)
        weight = weight.to(dtype)  # [out_features, in_features]
        self.weight = _pack_weight(weight) if self.backend == "onednn" else weight

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if self.backend == "onednn":
            return _OneDNNLinear.apply(x, self)
        return functional.linear(x, self.weight, self.bias)

    def forward_with_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """Return `activation(self(x))`, in one fused kernel where the backend has one."""
        if x.requires_grad:
            return activation.function(self(x))
        if self.backend == "onednn":
            return _run_onednn_linear(x.to(self.dtype), self.weight, self.bias, activation)
        return activation.inplace_function(self(x))

    @cached_property
    def packed_transpose(self) -> Tensor:
        return _pack_weight(self.weight.to_dense().T)


# These operators are private. The public `to_mkldnn` converts every input and output, and was
# measured up to 25% slower.
def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _run_onednn_linear(
    x: Tensor, packed_weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), packed_weight, bias, activation.onednn_name, [], activation.onednn_algorithm
    )


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return _run_onednn_linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _run_onednn_linear(gradient, ctx.layer.packed_transpose, None), None
