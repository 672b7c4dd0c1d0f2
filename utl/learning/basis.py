"""U²WO's basis: the principal components of a list of names' token embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from utl.common.errors import UTLError
from utl.common.serialization import FileFormat
from utl.encoders.backbone import Backbone
from utl.encoders.registry import NAMED_ENCODERS

BASIS_FORMAT = FileFormat("bases")


def embed_words(backbone: Backbone, words: Sequence[str], word_length: int) -> Tensor:
    """Embed the first tokens of each word, with padding: [words, word_length, width]."""
    tokenizer = backbone.text.tokenizer
    suffix = tokenizer.special_tokens.end + [tokenizer.special_tokens.padding] * word_length
    padded = [(tokenizer.encode_continuation(word) + suffix)[:word_length] for word in words]
    return torch.stack(backbone.text.embed_sequences(padded))


def compute_principal_components(samples: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` principal components of `samples` [samples, dim], as rows."""
    centered = samples.cpu().double()
    centered = centered - centered.mean(dim=0)
    # With samples << dim, the Gram matrix is smaller than the covariance matrix.
    eigenvalues, eigenvectors = torch.linalg.eigh(centered @ centered.T)
    rank = int((eigenvalues > eigenvalues[-1] * 1e-10).sum())
    components = eigenvectors.flip(1)[:, : min(max_count, rank)].T @ centered
    components /= components.norm(dim=1, keepdim=True)
    # A component's sign is arbitrary. Normalize it, so that the basis is reproducible.
    largest_entries = components.gather(1, components.abs().argmax(dim=1, keepdim=True))
    return (components * largest_entries.sign()).float()


@dataclass(frozen=True)
class Basis:
    vectors: Tensor  # [components, word_length, width]
    words: Sequence[str]
    backbone_name: str
    backbone_fingerprint: str

    @classmethod
    def from_words(
        cls, backbone: Backbone, words: Sequence[str], component_count: int, word_length: int
    ) -> Basis:
        """Return the principal components of the words' first `word_length` token embeddings."""
        if len(set(words)) < 2:
            raise UTLError(f"A basis needs at least 2 distinct words, got {list(words)}.")
        embeddings = embed_words(backbone, words, word_length)
        vectors = compute_principal_components(embeddings.flatten(1), component_count).unflatten(
            1, (word_length, -1)
        )
        return cls(vectors, list(words), backbone.name, backbone.fingerprint)

    def save(self, path: Path) -> None:
        metadata = {"backbone": self.backbone_name, "weights": self.backbone_fingerprint}
        BASIS_FORMAT.write_tensors(
            path, {"basis": self.vectors}, {**metadata, "words": list(self.words)}
        )

    @classmethod
    def load(cls, path: Path, backbone_name: str, fingerprint: str | None = None) -> Basis:
        """Read a basis. Raise if it was built for another backbone name or `fingerprint`."""
        tensors, metadata = BASIS_FORMAT.read_tensors(path)
        if "words" not in metadata:
            raise UTLError(f"{path} is not a basis file. Create one with basis/build.py.")
        names = {metadata["backbone"], backbone_name}
        if fingerprint not in (None, metadata["weights"]) or len(names & set(NAMED_ENCODERS)) == 2:
            raise UTLError(
                f"The basis {path} was built for another backbone ({metadata['backbone']}). "
                f"Rebuild it with: python basis/build.py --backbone {backbone_name}"
            )
        return cls(tensors["basis"], metadata["words"], metadata["backbone"], metadata["weights"])
