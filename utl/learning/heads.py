"""Heads: fitted models as modules of buffers, from image features to a `Decision`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from utl.scores import Decision, decide

HEAD_CLASSES: dict[str, type[Head]] = {}  # by kind, for each head whose module has been imported


class Head(nn.Module):
    """The inference state of a method, without the backbone, support set or training state.

    It is reconstructed from its `kind` and state dict, so it can be pickled, saved and exported.
    """

    kind: ClassVar[str]  # identifies the class in stored files

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            HEAD_CLASSES[cls.kind] = cls

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().clone())

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Head:
        """Return the head whose state dict is `tensors`."""
        return cls(**tensors)

    def forward(self, features: Tensor) -> Decision:
        """Return the logits and scores for `features` [images, dim]."""
        raise NotImplementedError


class TextHead(Head):
    """Class logits from text features, scored by MSP and MLS."""

    kind = "text"
    classes: Tensor  # [classes, dim], multiplied by the logit scale

    def forward(self, features: Tensor) -> Decision:
        return decide(features @ self.classes.T)
