"""A text encoder: a tokenizer, a token embedding matrix and a tower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from utl.common.timer import pause_timer
from utl.encoders.build_context import guard_model_build
from utl.encoders.config import PretrainedModel, TextConfig
from utl.encoders.devices import disable_gradients
from utl.encoders.fast.text_tower import (
    BidirectionalTower,
    Prompts,
    SharedPrefixTower,
    TextTower,
    TextTransformer,
)
from utl.encoders.library_wrappers import LibraryTextTower, get_token_embedding
from utl.encoders.runtime import Runtime
from utl.encoders.state_dict import TOKEN_EMBEDDING_KEY, select_by_prefix
from utl.encoders.tokenizer import Tokenizer

SEARCH_CHUNK_SIZE = 16384  # token embeddings per step of the nearest-token search
REFERENCE_ACTIVATION_SIZE = 12 * 512  # layer count times width of ViT-B/16's text tower


class TextEncoder:
    """Encode prompts into unit features. The tower and the vocabulary are loaded on first use."""

    def __init__(self, model: PretrainedModel, config: TextConfig, runtime: Runtime) -> None:
        self.model = model
        self.config = config
        self.runtime = runtime
        self.tokenizer = Tokenizer(config)
        self.dim = model.config.dim
        # Whether the tower computes the common prefix of several prompts only once.
        self.shares_prefix = config.is_causal and config.layers is not None
        self.logit_scale = float(model.weights["logit_scale"].exp())
        self.logit_bias = float(model.weights.get("logit_bias", 0.0))
        self._key_prefix = "" if TOKEN_EMBEDDING_KEY in model.weights else "text."

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the tower, whose packed weights cannot be pickled. It is rebuilt on first use."""
        return TextEncoder, (self.model, self.config, self.runtime)

    @cached_property
    def tower(self) -> TextTower:
        with pause_timer(), guard_model_build(self.model.name, self.runtime.device):
            if self.config.layers is None:
                return LibraryTextTower(self.model.module, self.tokenizer, self.runtime)
            weights = select_by_prefix(self.model.weights, self._key_prefix, self.runtime.device)
            transformer = TextTransformer(weights, self.config.layers, self.runtime)
            activation_size = len(transformer.layers) * transformer.positions.shape[1]
            runtime = replace(
                self.runtime, relative_size=activation_size / REFERENCE_ACTIVATION_SIZE
            )
            if self.config.is_causal:
                return SharedPrefixTower(transformer, runtime)
            padding = self.embed([self.tokenizer.special_tokens.padding])
            return BidirectionalTower(transformer, padding, runtime)

    def _get_embedding_matrix(self) -> Tensor:
        """Return the token embeddings [vocabulary_size, width].

        The result is not cached, so that it stays memory-mapped: SigLIP 2's takes 790 MB.
        """
        if self.config.layers is None:
            return get_token_embedding(self.model.module).weight
        return self.model.weights[self._key_prefix + TOKEN_EMBEDDING_KEY]

    def embed(self, token_ids: Sequence[int]) -> Tensor:
        """Return the embeddings [tokens, width] of `token_ids`."""
        with disable_gradients(self.runtime.device):
            embeddings = self._get_embedding_matrix()[list(token_ids)]
            return embeddings.to(self.runtime.device, torch.float32)

    def embed_sequences(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """Return embeddings [tokens, width] for each sequence of token ids, in a single lookup."""
        embeddings = self.embed(list(chain.from_iterable(sequences)))
        return list(embeddings.split([len(sequence) for sequence in sequences]))

    @cached_property
    def start_embeddings(self) -> Tensor:
        """The embeddings [tokens, width] of the special tokens at the start of a prompt."""
        return self.embed(self.tokenizer.special_tokens.start)

    def encode_names(self, names: Sequence[str], template: str) -> Tensor:
        """Return unit features [names, dim] of `template` formatted with each of `names`."""
        if not names:
            return self.start_embeddings.new_zeros(0, self.dim)
        prefix_ids: list[int] = []
        if self.shares_prefix:
            # No token spans a space, so all prompts share the tokens up to the last space
            # before the placeholder.
            prefix_end = template.rfind(" ", 0, template.index("{}")) + 1
            prefix_ids = self.tokenizer(template[:prefix_end])
        suffix_ids = [
            self.tokenizer.encode_template(name, template)[len(prefix_ids) :] for name in names
        ]
        with disable_gradients(self.runtime.device):
            prefix = torch.cat([self.start_embeddings, self.embed(prefix_ids)])
            return self.tower(Prompts(prefix, self.embed_sequences(suffix_ids)))[0]

    def find_nearest_tokens(self, vectors: Tensor, token_count: int) -> list[list[str]]:
        """Return the `token_count` most cosine-similar tokens for each of `vectors` [n, width].

        Special tokens are skipped.
        """
        vectors = vectors.to(self.runtime.device)
        vocabulary_size = len(self._get_embedding_matrix())
        with disable_gradients(self.runtime.device):
            similarities = [
                vectors @ functional.normalize(self.embed(token_ids)).T
                for token_ids in batched(range(vocabulary_size), SEARCH_CHUNK_SIZE)
            ]
        rankings = torch.cat(similarities, dim=1).argsort(descending=True).cpu().numpy()
        nearest_tokens = []
        for ranked_ids in rankings:
            texts = (self.tokenizer.decode_token(int(token_id)) for token_id in ranked_ids)
            nearest_tokens.append(list(islice(filter(None, texts), token_count)))
        return nearest_tokens
