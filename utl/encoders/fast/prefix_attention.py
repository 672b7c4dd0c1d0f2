"""Token layout and attention for prompts that share a prefix, packed into one matrix.

Attention runs on segments of bounded size, so its cost is linear in the number of prompts.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from utl.encoders.fast.transformer import Layer, compute_attention

MAX_UNSEGMENTED_TOKENS = 256  # on a CPU, segments save little below this token count
SEGMENT_TOKENS = 32

type GroupShape = tuple[int, tuple[int, ...]]  # the prefix length, and each suffix length


class GroupAttention:
    """One attention call per prompt group."""

    def __init__(self, shapes: Sequence[GroupShape], dtype: torch.dtype) -> None:
        self.masks = [_build_mask(*shape).to(dtype) for shape in shapes]

    def attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        """Map queries, keys and values [tokens, 3 * width] to outputs [tokens, width]."""
        groups = qkv[None].split([len(mask) for mask in self.masks], dim=1)
        return torch.cat(list(map(layer.attend, groups, groups, self.masks)), dim=1).squeeze(0)


class SegmentAttention:
    """One attention call on a batch of segments, each of which also attends to its prefix."""

    def __init__(
        self, shapes: Sequence[GroupShape], device: torch.device, dtype: torch.dtype
    ) -> None:
        query_tokens: list[list[int]] = []
        key_tokens: list[list[int]] = []
        masks = []
        offset = 0
        for prefix_length, suffix_lengths in shapes:
            prefix_tokens: list[int] = []  # empty in the first segment, which contains the prefix
            for lengths in chunk_lengths([prefix_length, *suffix_lengths], SEGMENT_TOKENS):
                tokens = list(range(offset, offset + sum(lengths)))
                query_tokens.append(tokens)
                key_tokens.append(prefix_tokens + tokens)
                mask = _build_mask(prefix_length, lengths if prefix_tokens else lengths[1:])
                masks.append(mask[len(prefix_tokens) :])
                prefix_tokens = prefix_tokens or tokens[:prefix_length]
                offset += len(tokens)
        query_count = max(map(len, query_tokens))
        key_count = max(map(len, key_tokens))
        # Row indices into qkv viewed as [3 * tokens, width]: all queries, all keys, all values.
        key_indices = 3 * _pad_segments(key_tokens, key_count)
        indices = [3 * _pad_segments(query_tokens, query_count), key_indices + 1, key_indices + 2]
        self.input_indices = torch.cat(indices).to(device)
        self.split_sizes = [len(part) for part in indices]
        output_indices = [
            segment_index * query_count + position
            for segment_index, tokens in enumerate(query_tokens)
            for position in range(len(tokens))
        ]
        self.output_indices = torch.tensor(output_indices).to(device)  # [tokens]
        padded_masks = torch.stack([_pad_mask(mask, query_count, key_count) for mask in masks])
        self.masks = padded_masks[:, None].to(device, dtype)  # [segments, 1, queries, keys]

    def attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        """Map queries, keys and values [tokens, 3 * width] to outputs [tokens, width]."""
        rows = qkv.view(3 * len(qkv), -1)
        # The gradients of a repeated prefix are summed in a fixed order only by `index_select` on
        # a CPU, and only by indexing on a GPU.
        indices = self.input_indices
        gathered = rows.index_select(0, indices) if rows.is_cpu else rows[indices]
        query, key, value = (
            part.unflatten(0, (len(self.masks), -1))
            .unflatten(-1, (-1, layer.head_width))
            .transpose(1, 2)
            for part in gathered.split(self.split_sizes)
        )
        outputs = compute_attention(query, key, value, self.masks)
        return outputs.flatten(0, 1).index_select(0, self.output_indices)


class TokenLayout(NamedTuple):
    positions: Tensor  # [tokens]: the position of each token in its prompt
    eos_indices: Tensor  # [prompts]
    attention: GroupAttention | SegmentAttention


@lru_cache(maxsize=128)
@torch.inference_mode(False)  # inference tensors cannot be saved for a backward pass
def build_token_layout(
    shapes: tuple[GroupShape, ...], device: torch.device, dtype: torch.dtype
) -> TokenLayout:
    """Return the layout of a micro-batch. It is cached, so a step copies nothing to the device."""
    positions: list[int] = []
    eos_indices: list[int] = []
    for prefix_length, suffix_lengths in shapes:
        positions += range(prefix_length)
        for suffix_length in suffix_lengths:
            positions += range(prefix_length, prefix_length + suffix_length)
            eos_indices.append(len(positions) - 1)
    attention: GroupAttention | SegmentAttention
    if device.type == "cpu" and len(positions) <= MAX_UNSEGMENTED_TOKENS:
        attention = GroupAttention(shapes, dtype)
    else:
        attention = SegmentAttention(shapes, device, dtype)
    return TokenLayout(
        torch.tensor(positions).to(device), torch.tensor(eos_indices).to(device), attention
    )


def chunk_lengths(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Split `lengths` into consecutive chunks, each with a sum of at most `max_tokens`."""
    chunks: list[list[int]] = [[]]
    token_count = 0
    for length in lengths:
        if token_count and token_count + length > max_tokens:
            chunks.append([])
            token_count = 0
        chunks[-1].append(length)
        token_count += length
    return chunks


def _build_mask(prefix_length: int, suffix_lengths: Sequence[int]) -> Tensor:
    """Return an additive causal mask in which a token attends to the prefix and its own suffix."""
    lengths = torch.tensor([prefix_length, *suffix_lengths])
    span_ids = torch.arange(len(lengths)).repeat_interleave(lengths)
    is_visible = ((span_ids[:, None] == span_ids) | (span_ids == 0)).tril()
    return torch.zeros(is_visible.shape).masked_fill(~is_visible, -torch.inf)


def _pad_segments(segments: Sequence[list[int]], length: int) -> Tensor:
    """Pad each segment with its own first token, so that a NaN cannot cross between runs."""
    padded = [tokens + tokens[:1] * (length - len(tokens)) for tokens in segments]
    return torch.tensor(padded).flatten()


def _pad_mask(mask: Tensor, query_count: int, key_count: int) -> Tensor:
    """Padded queries attend to all keys, so that their unused softmax stays finite."""
    mask = functional.pad(mask, (0, key_count - mask.shape[1]), value=-torch.inf)
    return functional.pad(mask, (0, 0, 0, query_count - len(mask)))
