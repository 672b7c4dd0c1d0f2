"""A frozen int8 linear layer with dynamic input quantization, for the image tower on a CPU."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from utl.encoders.linear import Activation

INPUT_LEVEL_COUNT = 254  # one less than uint8 allows, as the zero point is rounded too
# Adding 2**23 rounds a float32 to an integer in its low mantissa bits. That is several times
# faster than PyTorch's conversion.
ROUNDING_OFFSET = 2.0**23


def is_int8_available(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and get_weight_bits() > 0


@cache
def get_weight_bits() -> int:
    """Return 8, or 7 where the matmul saturates without VNNI, or 0 if its operators fail."""
    inputs = torch.full((64, 64), 255, dtype=torch.uint8, device="cpu")
    try:
        packed_weight = torch.ops.onednn.qlinear_prepack((inputs // 2).to(torch.int8), None)
        scales = torch.ones_like(inputs[0], dtype=torch.float32)
        outputs = _run_int8_linear(inputs, packed_weight, scales)
    except (AttributeError, RuntimeError, TypeError):
        return 0
    return 8 if bool((outputs == 64 * 255 * 127).all()) else 7


def _run_int8_linear(inputs: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    zero_points = torch.zeros_like(scales, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


class Int8Linear:
    """Quantizes inputs per token, so the feature of an image does not depend on its batch."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        max_magnitudes = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)).clamp_min(1e-12)
        self.scales = max_magnitudes / (2 ** (get_weight_bits() - 1) - 1)
        quantized_weight = (weight / self.scales[:, None]).round_()
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight.to(torch.int8), None)
        self.row_sums = quantized_weight.sum(dim=1) * self.scales
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2).float()
        minimum = tokens.amin(dim=1, keepdim=True).clamp_max_(0)
        scale = (tokens.amax(dim=1, keepdim=True) - minimum).clamp_min_(1e-12) / INPUT_LEVEL_COUNT
        zero_point = (-minimum / scale).ceil_()
        shifted = (tokens * (1 / scale)).add_(zero_point + ROUNDING_OFFSET)
        quantized = shifted.view(torch.int32).to(torch.uint8)
        y = _run_int8_linear(quantized, self.packed_weight, self.scales)
        torch.addcmul(self.bias, y, scale, out=y).addcmul_(-zero_point * scale, self.row_sums)
        return y.unflatten(0, x.shape[:-1])

    def forward_with_activation(self, x: Tensor, activation: Activation) -> Tensor:
        return activation.inplace_function(self(x))
