"""Text towers that take prompts as token embeddings, so that the embeddings can be learned."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from utl.encoders.config import TransformerConfig
from utl.encoders.devices import disable_reduced_precision
from utl.encoders.fast.prefix_attention import build_token_layout, chunk_lengths
from utl.encoders.fast.transformer import LayerNorm, build_layers
from utl.encoders.runtime import Runtime
from utl.encoders.state_dict import StateDict

# Micro-batches whose activations are kept for the backward pass. The others are checkpointed.
RETAINED_MICRO_BATCHES = 6
# Set by the runner of batched runs, to intercept the tower calls of a training step.
INTERCEPTOR: ContextVar[Callable[..., tuple[Tensor, ...]]] = ContextVar("interceptor")


class Prompts(NamedTuple):
    """A group of prompts with a shared prefix, as token embeddings."""

    prefix: Tensor  # [prefix tokens, width], beginning with the start token
    suffixes: Sequence[Tensor]  # [tokens, width] for each prompt, ending with the end token


class TextTower(ABC):
    """Encodes prompts in micro-batches, so that memory does not grow with their number."""

    runtime: Runtime

    def __call__(self, *groups: Prompts) -> tuple[Tensor, ...]:
        """Return L2-normalized features [prompts, dim] for each group."""
        interceptor = INTERCEPTOR.get(None)
        return interceptor(self, groups) if interceptor else self.encode(groups)

    def get_token_utilization(self, groups: Sequence[Prompts]) -> float:
        """Return the token count of `groups`, divided by the budget of a micro-batch."""
        return sum(map(self._count_tokens, groups)) / self.runtime.micro_batch_tokens

    def encode(self, groups: Sequence[Prompts]) -> tuple[Tensor, ...]:
        micro_batches = self._split_micro_batches(groups)
        retained_count = RETAINED_MICRO_BATCHES
        if len(micro_batches) > 4 * RETAINED_MICRO_BATCHES:  # retaining a few would save little
            retained_count = 0
        # As a decorator, the context also covers the recomputation in the backward pass.
        forward = disable_reduced_precision(self.runtime.device)(self._encode_micro_batch)
        features = []
        for index, micro_batch in enumerate(micro_batches):
            if index < retained_count or not torch.is_grad_enabled():
                features.append(forward(micro_batch))
            else:
                features.append(
                    checkpoint(forward, micro_batch, use_reentrant=False, preserve_rng_state=False)
                )
        return torch.cat(features).split([len(group.suffixes) for group in groups])

    @abstractmethod
    def _count_tokens(self, group: Prompts) -> int:
        """Return the number of tokens that the tower computes for `group`."""

    @abstractmethod
    def _split_micro_batches(self, groups: Sequence[Prompts]) -> list[list[Prompts]]:
        """Partition the prompts into micro-batches, in order."""

    @abstractmethod
    def _encode_micro_batch(self, groups: Sequence[Prompts]) -> Tensor:
        """Return the L2-normalized features [prompts, dim] of one micro-batch."""


class TextTransformer:
    """The modules of a text transformer, from weights with open_clip's names."""

    def __init__(self, weights: StateDict, config: TransformerConfig, runtime: Runtime) -> None:
        self.layers = build_layers(weights, config, runtime)
        self.positions = weights["positional_embedding"]
        self.final_norm = LayerNorm(weights, "ln_final", config)
        self.projection_bias = weights.get("text_projection.bias")
        if "text_projection" in weights:
            self.projection = weights["text_projection"]
        else:
            self.projection = weights["text_projection.weight"].T

    def project_features(self, x: Tensor) -> Tensor:
        """Map pooled tokens [prompts, width] to L2-normalized features [prompts, dim]."""
        features = self.final_norm(x) @ self.projection
        if self.projection_bias is not None:
            features = features + self.projection_bias
        return functional.normalize(features, dim=-1)


class SharedPrefixTower(TextTower):
    """A causal tower that computes each shared prefix once.

    The start token and the context have the same activations in all prompts of a group, and tokens
    after the end token have no effect. The remaining tokens are packed, without padding, into one
    matrix for the linear layers.
    """

    def __init__(self, transformer: TextTransformer, runtime: Runtime) -> None:
        self.transformer = transformer
        self.runtime = runtime

    def _count_tokens(self, group: Prompts) -> int:
        return group.prefix.shape[0] + sum(suffix.shape[0] for suffix in group.suffixes)

    def _split_micro_batches(self, groups: Sequence[Prompts]) -> list[list[Prompts]]:
        micro_batches: list[list[Prompts]] = [[]]
        max_tokens = self.runtime.micro_batch_tokens
        free_tokens = max_tokens
        for prefix, suffixes in groups:
            offset = 0
            for lengths in chunk_lengths([suffix.shape[0] for suffix in suffixes], max_tokens):
                token_count = len(prefix) + sum(lengths)
                if token_count > free_tokens and micro_batches[-1]:
                    micro_batches.append([])
                    free_tokens = max_tokens
                micro_batches[-1].append(Prompts(prefix, suffixes[offset : offset + len(lengths)]))
                offset += len(lengths)
                free_tokens -= token_count
        return micro_batches

    def _encode_micro_batch(self, groups: Sequence[Prompts]) -> Tensor:
        shapes = tuple((len(group.prefix), tuple(map(len, group.suffixes))) for group in groups)
        layout = build_token_layout(shapes, self.runtime.device, self.runtime.dtype)
        x = torch.cat([span for group in groups for span in (group.prefix, *group.suffixes)])
        x = x + self.transformer.positions[layout.positions]  # [tokens, width]
        for layer in self.transformer.layers:
            attended = layout.attention.attend(layer, layer.project_qkv(x))
            if layer is self.transformer.layers[-1]:  # only the end tokens are pooled
                x = x.index_select(0, layout.eos_indices)
                attended = attended.index_select(0, layout.eos_indices)
            x = layer.add_residuals(x, attended)
        return self.transformer.project_features(x)


class PaddedTower(TextTower):
    """A tower that pads every prompt to the full context length."""

    def __init__(self, padding: Tensor, length: int, runtime: Runtime) -> None:
        self.runtime = runtime
        self.padding = padding  # [1, width]: the embedding of the padding token
        self.length = length

    def _count_tokens(self, group: Prompts) -> int:
        return self.length * len(group.suffixes)

    def _split_micro_batches(self, groups: Sequence[Prompts]) -> list[list[Prompts]]:
        prompts = [Prompts(prefix, [suffix]) for prefix, suffixes in groups for suffix in suffixes]
        prompt_count = max(1, self.runtime.micro_batch_tokens // self.length)
        return list(map(list, batched(prompts, prompt_count)))

    def _pad_prompts(self, groups: Sequence[Prompts]) -> Tensor:
        """Return embeddings [prompts, length, width] for groups of one prompt each."""
        spans = []
        for prefix, (suffix,) in groups:
            padding_length = self.length - len(prefix) - len(suffix)
            spans += [prefix, suffix, self.padding.expand(padding_length, -1)]
        return torch.cat(spans).unflatten(0, (len(groups), self.length))


class BidirectionalTower(PaddedTower):
    """SigLIP's tower: all tokens attend to all, padding included, and the last one is pooled."""

    def __init__(self, transformer: TextTransformer, padding: Tensor, runtime: Runtime) -> None:
        super().__init__(padding, len(transformer.positions), runtime)
        self.transformer = transformer

    def _encode_micro_batch(self, groups: Sequence[Prompts]) -> Tensor:
        x = self._pad_prompts(groups) + self.transformer.positions
        *layers, last_layer = self.transformer.layers
        for layer in layers:
            x = layer(x)
        qkv = last_layer.project_qkv(x)
        x = last_layer.add_residuals(x[:, -1:], last_layer.attend(qkv[:, -1:], qkv))
        return self.transformer.project_features(x[:, 0])
