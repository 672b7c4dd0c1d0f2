"""The device, precision and micro-batch sizes with which an encoder runs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from utl.common.errors import UTLError, make_choice_error
from utl.encoders.devices import has_bfloat16, has_tf32
from utl.encoders.int8_linear import Int8Linear, get_weight_bits, is_int8_available
from utl.encoders.linear import FrozenLinear

# tf32 applies only to the image tower, and int8 only to the layers of a vision transformer.
PRECISIONS = ("float32", "tf32", "bfloat16", "int8")
AUTO = "auto"

CPU_MICRO_BATCH_IMAGES = 8
CPU_MICRO_BATCH_TOKENS = 1152  # fits five splits of Tiny-ImageNet
# For ViT-B/16, whose text activations take about 0.3 GB per 1,024 tokens in training.
GPU_IMAGES_PER_GIGABYTE = 16
GPU_TOKENS_PER_GIGABYTE = 256
MAX_GPU_MICRO_BATCH_IMAGES = 256
MPS_GIGABYTES = 2  # the budget within the unified memory


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str = "float32"
    matmul_backend: str | None = None  # None: the fastest
    relative_size: float = 1  # the tower's activation memory, relative to that of ViT-B/16

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the matmuls."""
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    @property
    def attention_dtype(self) -> torch.dtype:
        if self.precision == "int8" and has_bfloat16(self.device):
            return torch.bfloat16
        return self.dtype

    @property
    def precision_key(self) -> str:
        """The part of a feature store's name that separates the precisions."""
        return f"int8-{get_weight_bits()}bit" if self.precision == "int8" else self.precision

    @cached_property
    def _gpu_gigabytes(self) -> int:
        """The total memory. The free memory would make a result depend on other processes."""
        if self.device.type != "cuda":
            return MPS_GIGABYTES if self.device.type == "mps" else 0
        return round(torch.cuda.get_device_properties(self.device).total_memory / 2**30)

    @property
    def micro_batch_images(self) -> int:
        image_count = int(self._gpu_gigabytes * GPU_IMAGES_PER_GIGABYTE / self.relative_size)
        return min(MAX_GPU_MICRO_BATCH_IMAGES, max(CPU_MICRO_BATCH_IMAGES, image_count))

    @property
    def micro_batch_tokens(self) -> int:
        token_count = int(self._gpu_gigabytes * GPU_TOKENS_PER_GIGABYTE / self.relative_size)
        return max(CPU_MICRO_BATCH_TOKENS, token_count)

    def build_linear(self, weight: Tensor, bias: Tensor) -> FrozenLinear | Int8Linear:
        if self.precision == "int8":
            return Int8Linear(weight, bias)
        return FrozenLinear(weight, bias, self.dtype, self.matmul_backend)


def supports_precision(device: torch.device, precision: str) -> bool:
    if precision == "int8":
        return is_int8_available(device)
    return precision != "tf32" or has_tf32(device)


def check_precision(precision: str, device: torch.device) -> None:
    """Raise if `precision` is unknown, or if `device` does not support it."""
    if precision not in (*PRECISIONS, AUTO):
        raise make_choice_error("precision", precision, [*PRECISIONS, AUTO])
    if not supports_precision(device, precision):
        raise UTLError(
            f"The precision {precision} is not supported on the device '{device}': int8 needs an "
            "x86 CPU, and tf32 an NVIDIA GPU from the A100 or RTX 30 on. Use float32 or bfloat16."
        )
