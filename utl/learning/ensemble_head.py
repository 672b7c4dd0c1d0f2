"""The head of `prototypes`, `prototypes+` and `utl+`: a sum of weighted logit terms.

The names of the buffers and submodules are the tensor names in stored models.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.learning.heads import Head
from utl.learning.pseudo_labelling import UnlabelledAdapter
from utl.learning.whitened_prototypes import Prototypes
from utl.scores import Decision

PROTOTYPE_WEIGHT = 20.0  # converts whitened cosines to logits
# Names in stored models.
NEGATIVE_EMBEDDINGS_NAME = "rivals"
UNLABELLED_ADAPTER_NAME = "pile"


class LogitTerm(nn.Module):
    """The weighted logits [images, classes] of one scorer, from one encoder's features."""

    weight: Tensor  # scalar
    start: Tensor  # scalar: the encoder's first column in the concatenated features

    def __init__(self, feature_dim: int, weight: Tensor | float, start: Tensor | int) -> None:
        super().__init__()
        self.span = slice(int(start), int(start) + feature_dim)
        self.register_buffer("weight", torch.as_tensor(weight, dtype=torch.float32).clone())
        self.register_buffer("start", torch.as_tensor(start).clone())

    def logits(self, features: Tensor) -> Tensor:
        """Return the unweighted logits for the encoder's `features` [images, feature_dim]."""
        raise NotImplementedError

    def scale_weight_(self, factor: float) -> Self:
        self.weight *= factor
        return self

    def forward(self, features: Tensor) -> Tensor:
        return self.weight * self.logits(features[:, self.span])


class PrototypeTerm(LogitTerm):
    """The whitened cosine similarity to each class prototype. The buffers are `Prototypes`."""

    centre: Tensor
    transform: Tensor
    directions: Tensor

    def __init__(
        self,
        centre: Tensor,
        transform: Tensor,
        directions: Tensor,
        weight: Tensor | float = PROTOTYPE_WEIGHT,
        start: Tensor | int = 0,
    ) -> None:
        super().__init__(len(centre), weight, start)
        for name, tensor in Prototypes(centre, transform, directions).to_state_dict().items():
            self.register_buffer(name, tensor.clone())

    def logits(self, features: Tensor) -> Tensor:
        return self.prototypes.compute_similarities(features)

    @property
    def prototypes(self) -> Prototypes:
        return Prototypes(self.centre, self.transform, self.directions)


def whiten_jointly(terms: Sequence[PrototypeTerm], features: Tensor) -> Tensor:
    """Return unit vectors [images, dim]: each encoder's whitened features times √weight."""
    chunks = [
        term.weight.sqrt() * term.prototypes.whiten_features(features[:, term.span])
        for term in terms
    ]
    return functional.normalize(torch.cat(chunks, dim=1))


class TextTerm(LogitTerm):
    """The logit of each class text, minus the log-sum-exp of the negative texts' logits."""

    classes: Tensor  # [classes, dim], multiplied by the logit scale

    def __init__(
        self,
        classes: Tensor,
        negative_embeddings: Tensor,
        weight: Tensor | float = 1.0,
        start: Tensor | int = 0,
    ) -> None:
        super().__init__(classes.shape[1], weight, start)
        self.register_buffer("classes", classes.detach().clone())
        self.set_negative_embeddings(negative_embeddings)

    def set_negative_embeddings(self, embeddings: Tensor) -> None:
        """Store `embeddings` [negatives, dim], which are multiplied by the logit scale."""
        self.register_buffer(NEGATIVE_EMBEDDINGS_NAME, embeddings.detach().clone())

    def logits(self, features: Tensor) -> Tensor:
        logits = features @ self.classes.T
        negatives = getattr(self, NEGATIVE_EMBEDDINGS_NAME)
        if not len(negatives):
            return logits
        return logits - (features @ negatives.float().T).logsumexp(dim=1, keepdim=True)


class ClassOffsets(nn.Module):
    """A constant added to the logit of each class."""

    offsets: Tensor  # [classes]

    def __init__(self, offsets: Tensor) -> None:
        super().__init__()
        self.register_buffer("offsets", offsets.clone())

    def forward(self, features: Tensor) -> Tensor:
        return self.offsets


def create_submodule(state: Mapping[str, Tensor]) -> nn.Module:
    """Return the head's submodule with this state dict. Its tensor names identify its class."""
    tensors = dict(state)
    if "directions" in tensors:
        return PrototypeTerm(**tensors)
    if NEGATIVE_EMBEDDINGS_NAME in tensors:
        negative_embeddings = tensors.pop(NEGATIVE_EMBEDDINGS_NAME)
        return TextTerm(negative_embeddings=negative_embeddings, **tensors)
    if "offsets" in tensors:
        return ClassOffsets(**tensors)
    return UnlabelledAdapter(**tensors)


def score_by_max_logit(logits: Tensor) -> Decision:
    """Return `logits` [images, classes] with their row maximum as the score `sum`."""
    return Decision(logits, {"sum": logits.amax(dim=1).double()})


class EnsembleHead(Head):
    """Sums its submodules' logits, and then applies the unlabelled adapter if it has one."""

    kind = "mix"

    def __init__(self, submodules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name in sorted(submodules):  # a loaded head must sum in the same order
            self.add_module(name, submodules[name])

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> EnsembleHead:
        states: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            module_name, _, tensor_name = key.partition(".")
            states.setdefault(module_name, {})[tensor_name] = tensor
        return cls({name: create_submodule(state) for name, state in states.items()})

    def forward(self, features: Tensor) -> Decision:
        terms = [child for child in self.children() if not isinstance(child, UnlabelledAdapter)]
        logits = reduce(torch.add, (term(features) for term in terms))
        adapter = getattr(self, UNLABELLED_ADAPTER_NAME, None)
        if adapter is None:
            return score_by_max_logit(logits)
        logits, scores = adapter(logits, whiten_jointly(self.prototype_terms, features))
        return Decision(logits, {"sum": scores.double()})

    @property
    def prototype_terms(self) -> list[PrototypeTerm]:
        """The prototype terms, in encoder order."""
        return [child for child in self.children() if isinstance(child, PrototypeTerm)]
