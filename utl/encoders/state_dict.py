"""Lazy views of state dicts. A tensor is read and converted only when it is accessed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

StateDict = Mapping[str, Tensor]
TOKEN_EMBEDDING_KEY = "token_embedding.weight"


class StateDictView(StateDict):
    """A renamed subset of `source`, whose tensors are converted to float32 on `device`.

    `source_keys` maps each key of the view to its key in `source`.
    """

    def __init__(
        self, source: StateDict, source_keys: Mapping[str, str], device: torch.device | None = None
    ) -> None:
        self.source = source
        self.source_keys = source_keys
        self.device = device

    def __getitem__(self, key: str) -> Tensor:
        return self.source[self.source_keys[key]].detach().to(self.device, torch.float32)

    def __contains__(self, key: object) -> bool:
        return key in self.source_keys

    def __iter__(self) -> Iterator[str]:
        return iter(self.source_keys)

    def __len__(self) -> int:
        return len(self.source_keys)


def select_by_prefix(
    weights: StateDict, prefix: str, device: torch.device | None = None
) -> StateDict:
    """Return a view of the weights whose keys start with `prefix`, with the prefix removed."""
    source_keys = {key.removeprefix(prefix): key for key in weights if key.startswith(prefix)}
    return StateDictView(weights, source_keys, device)


def count_layers(weights: StateDict, prefix: str) -> int:
    """Count the layers whose keys have the form `{prefix}{index}.*`."""
    return len({key.split(".")[0] for key in select_by_prefix(weights, prefix)})
