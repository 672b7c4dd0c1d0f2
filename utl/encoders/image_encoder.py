"""An image encoder: a tower, its preprocessing and its fingerprint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.common.errors import UTLError
from utl.encoders.build_context import guard_model_build
from utl.encoders.config import PretrainedModel
from utl.encoders.devices import CPU, configure_image_forward
from utl.encoders.fast.checkpoint_conversion import select_image_weights
from utl.encoders.fast.image_tower import VisionTransformer
from utl.encoders.library_wrappers import LibraryImageTower, ResNet
from utl.encoders.runtime import Runtime

type ImageTower = Callable[[Tensor, bool], Tensor]

VIT_B16_ACTIVATION_COUNT = 196 * 768  # patches * width, which also equals its pixel values


class ImageEncoder:
    """Maps pixels to features. The tower is built on first use."""

    def __init__(self, model: PretrainedModel, runtime: Runtime) -> None:
        self.model = model
        self.runtime = runtime
        self.name = model.name
        self.fingerprint = model.fingerprint
        self.dim = model.config.dim
        self.preprocessing = model.config.preprocessing
        self.resolution = self.preprocessing.size
        self.precision = runtime.precision
        weights = select_image_weights(model.weights)
        self.uses_fast_tower = "positional_embedding" in weights and bool(model.config.layers)
        activation_count = 3 * self.resolution**2
        if self.uses_fast_tower:
            width, *_, patch_size = weights["conv1.weight"].shape
            activation_count = (self.resolution // patch_size) ** 2 * width
        relative_size = activation_count / VIT_B16_ACTIVATION_COUNT
        self.micro_batch_size = replace(runtime, relative_size=relative_size).micro_batch_images
        if self.precision == "int8" and not self.uses_fast_tower:
            raise UTLError(
                f"The precision int8 needs a standard vision transformer, and {self.name} is not "
                "one. Use float32 or bfloat16."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights cannot be pickled, so the tower is rebuilt."""
        return ImageEncoder, (self.model, self.runtime)

    @cached_property
    def tower(self) -> ImageTower:
        return self._build_tower(self.runtime)

    def encode(self, pixels: Tensor, patches: bool = False) -> Tensor:
        """Map normalized pixels [images, 3, size, size] to L2-normalized features [images, dim].

        With `patches`, return [images, 1 + patches, dim], with the global feature first.
        """
        size = self.resolution
        if pixels.shape[1:] != (3, size, size):
            raise UTLError(
                f"{self.name} expects pixels of shape [images, 3, {size}, {size}], "
                f"got {list(pixels.shape)}."
            )
        tower = self.tower
        device = self.runtime.device
        with configure_image_forward(device, self.precision == "tf32"):
            return functional.normalize(tower(pixels.to(device, torch.float32), patches), dim=-1)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Map uint8 [images, size, size, 3] to the input of `encode`, on the device."""
        mean, std = self._row_statistics
        rows = pixels.to(self.runtime.device).flatten(2).float().div_(255).sub_(mean).div_(std)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)

    @cached_property
    def _row_statistics(self) -> Tensor:
        """Mean and std [2, 3 * size]. Broadcasting over rows is much faster than over pixels."""
        statistics = [self.preprocessing.mean, self.preprocessing.std]
        per_channel = torch.tensor(statistics, dtype=torch.float32, device=self.runtime.device)
        return per_channel.repeat(1, self.resolution)

    def encode_uint8(self, pixels: Tensor, patches: bool = False) -> Tensor:
        """Normalize and encode uint8 [images, size, size, 3]. The result is on the device.

        The micro-batch size is halved after each out-of-memory error.
        """
        while True:
            try:
                chunks = pixels.split(self.micro_batch_size)
                return torch.cat(
                    [self.encode(self.normalize_pixels(chunk), patches) for chunk in chunks]
                )
            except RuntimeError as error:  # only CUDA raises a specific subclass
                if "out of memory" not in str(error):
                    raise
                failed_size = min(len(pixels), self.micro_batch_size)
                if failed_size == 1:
                    raise UTLError(
                        f"{self.runtime.device} has too little free memory for {self.name}. Free "
                        "some memory, or use a smaller backbone or the device 'cpu'."
                    ) from error
                self.micro_batch_size = failed_size // 2

    def exportable(self) -> nn.Module:
        """Return `encode` as a module of standard float32 operators, for `torch.onnx.export`."""
        return _ExportModule(self._build_tower(Runtime(CPU, matmul_backend="plain"))).eval()

    def _build_tower(self, runtime: Runtime) -> ImageTower:
        with guard_model_build(self.name, runtime.device):
            config = self.model.config.layers
            if config is None:
                return LibraryImageTower(self.model.module, runtime)
            weights = select_image_weights(self.model.weights, runtime.device)
            tower_class = VisionTransformer if self.uses_fast_tower else ResNet
            return tower_class(weights, config, self.resolution, runtime)


class _ExportModule(nn.Module):
    def __init__(self, tower: ImageTower) -> None:
        super().__init__()
        self.tower = tower
        self.network = getattr(tower, "network", None)  # registers a library module's parameters

    def forward(self, pixels: Tensor) -> Tensor:
        return functional.normalize(self.tower(pixels, False), dim=-1)
