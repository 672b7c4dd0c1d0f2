"""Reference implementation of UTL on open_clip's model, for timing baselines and parity tests.

Each prompt is padded to 77 tokens and encoded without prefix sharing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import open_clip
from torch import Tensor
from torch.nn import functional

from utl.methods.utl import UTL


def encode_prompts(
    clip: Any,
    context: Tensor,
    names: Sequence[str],
    words: Sequence[Tensor] = (),
    truncate: bool = False,
) -> Tensor:
    """Return features [names + words, dim] of `context name.`, then of `context word.`.

    With `truncate`, prompts are padded only to the length of the longest.
    """
    placeholders = [*names, *(" ".join("x" * len(word)) for word in words)]
    tokens = open_clip.tokenize([f"{'x ' * len(context)}{name}." for name in placeholders])
    tokens = tokens.to(context.device)
    length = int(tokens.argmax(dim=1).max()) + 1 if truncate else tokens.shape[1]
    x = clip.token_embedding(tokens[:, :length]).clone()  # [prompts, length, width]
    context_end = 1 + len(context)
    x[:, 1:context_end] = context
    for index, word in enumerate(words, start=len(names)):
        x[index, context_end : context_end + len(word)] = word
    x = x + clip.positional_embedding[:length]
    x = clip.ln_final(clip.transformer(x, attn_mask=clip.attn_mask[:length, :length]))
    return functional.normalize(x[range(len(x)), tokens.argmax(dim=1)] @ clip.text_projection)


def compute_utl_loss(
    clip: Any,
    model: UTL,
    names: Sequence[str],
    features: Tensor,
    labels: Tensor,
    truncate: bool = False,
) -> Tensor:
    """Return UTL's loss on image `features` [batch, dim], with the parameters of `model`."""
    images = clip.logit_scale.exp() * features
    words = (model.mixture @ model.basis.flatten(1)).view(-1, *model.basis.shape[1:])
    closed_logits = images @ encode_prompts(clip, model.closed_ctx, names, truncate=truncate).T
    open_logits = images @ encode_prompts(clip, model.open_ctx, names, list(words), truncate).T
    targets = functional.one_hot(labels, open_logits.shape[1]).float()
    targets[:, len(names) :] = model.settings.smoothing
    open_loss = -(targets * open_logits.log_softmax(dim=1)).sum(dim=1).mean()
    weight = model.settings.closed_weight
    return (1 - weight) * open_loss + weight * functional.cross_entropy(closed_logits, labels)
