"""Towers that wrap a library's module, for architectures that UTL's towers do not implement."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.config import TransformerConfig
from utl.encoders.fast.text_tower import PaddedTower, Prompts
from utl.encoders.runtime import Runtime
from utl.encoders.state_dict import StateDict, count_layers
from utl.encoders.tokenizer import Tokenizer


def _create_autocast(runtime: Runtime) -> torch.autocast:
    """Return the autocast context for `runtime.precision`. The weights stay in float32."""
    enabled = runtime.precision == "bfloat16"
    return torch.autocast(runtime.device.type, torch.bfloat16, enabled)


def has_model_level_pooling(module: Any) -> bool:
    """Return whether `module` pools image tokens outside `visual`, as CoCa on a timm trunk does."""
    return getattr(module, "attn_pool_contrastive", None) is not None


def get_token_embedding(module: Any) -> nn.Embedding:
    """Return the token embedding of an open_clip model, whose tower may be from `transformers`."""
    tower = getattr(module, "text", module)
    if hasattr(tower, "token_embedding"):
        return tower.token_embedding
    return tower.transformer.get_input_embeddings()


class LibraryImageTower:
    """The image path of an open_clip or timm module. It does not return patch features."""

    def __init__(self, module: Any, runtime: Runtime) -> None:
        self.runtime = runtime
        self.uses_encode_image = has_model_level_pooling(module)
        network = module if self.uses_encode_image else getattr(module, "visual", module)
        self.network = copy.deepcopy(network).to(runtime.device)

    def __call__(self, pixels: Tensor, patches: bool = False) -> Tensor:
        """Encode normalized pixels [images, 3, size, size] into features [images, dim]."""
        forward = self.network.encode_image if self.uses_encode_image else self.network
        with _create_autocast(self.runtime):
            output = forward(pixels)
        # Some towers return their tokens along with the pooled features.
        if isinstance(output, dict):
            output = output["pooled"]
        elif isinstance(output, tuple):
            output = output[0]
        return output.float()


class LibraryTextTower(PaddedTower):
    """open_clip's `encode_text`, with a forward hook that substitutes the token embeddings."""

    def __init__(self, module: Any, tokenizer: Tokenizer, runtime: Runtime) -> None:
        self.module = copy.deepcopy(module).to(runtime.device)
        self.token_embedding = get_token_embedding(self.module)
        self.hook_lock = threading.Lock()  # a registered hook applies to all threads
        self.special_tokens = tokenizer.special_tokens
        self.placeholder_id = tokenizer("a")[0]
        padding = self.token_embedding.weight[[self.special_tokens.padding]]
        super().__init__(padding, tokenizer.max_length, runtime)

    def _encode_micro_batch(self, groups: Sequence[Prompts]) -> Tensor:
        # The module locates the EOS token and the padding by id, so it needs ids as well.
        start_ids, end_ids, padding_id = self.special_tokens
        id_rows = []
        for prefix, (suffix,) in groups:
            token_count = len(prefix) + len(suffix)
            word_ids = [self.placeholder_id] * (token_count - len(start_ids) - len(end_ids))
            padding_ids = [padding_id] * (self.length - token_count)
            id_rows.append(start_ids + word_ids + end_ids + padding_ids)
        token_ids = torch.tensor(id_rows, device=self.runtime.device)
        embeddings = self._pad_prompts(groups)
        with (
            self.hook_lock,
            self.token_embedding.register_forward_hook(lambda *_: embeddings),
            _create_autocast(self.runtime),
        ):
            features = self.module.encode_text(token_ids)
        return functional.normalize(features.float(), dim=-1)


class ResNet:
    """CLIP's ResNet, implemented by open_clip's `ModifiedResNet`."""

    def __init__(
        self, weights: StateDict, config: TransformerConfig, size: int, runtime: Runtime
    ) -> None:
        from open_clip.modified_resnet import ModifiedResNet

        block_counts = [count_layers(weights, f"layer{stage}.") for stage in (1, 2, 3, 4)]
        dim, channel_count = weights["attnpool.c_proj.weight"].shape
        head_count = channel_count // config.head_width
        width = len(weights["layer1.0.conv1.weight"])
        self.network = ModifiedResNet(block_counts, dim, head_count, image_size=size, width=width)
        self.network.float().load_state_dict(dict(weights))
        self.network.to(runtime.device, memory_format=torch.channels_last)
        self.network.eval().requires_grad_(False)
        self.runtime = runtime

    def __call__(self, pixels: Tensor, patches: bool = False) -> Tensor:
        """Return features [images, dim], or [images, 1 + patches, dim] if `patches`."""
        network = self.network
        pool = network.attnpool
        with _create_autocast(self.runtime):
            x = network.stem(pixels.contiguous(memory_format=torch.channels_last))
            x = network.layer4(network.layer3(network.layer2(network.layer1(x))))
            features = pool(x)
            if patches:
                patch_features = pool.c_proj(pool.v_proj(x.flatten(2).mT))  # [images, patches, dim]
                features = torch.cat([features[:, None], patch_features], dim=1)
        return features.float()
