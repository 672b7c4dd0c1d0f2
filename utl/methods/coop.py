"""CoOp (Zhou et al., IJCV 2022): a learned context around the class name.

Paper: arXiv 2109.01134. Code: github.com/KaiyangZhou/CoOp
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.fast.text_tower import Prompts
from utl.learning.heads import Head, TextHead
from utl.learning.support_set import Batch
from utl.methods.base import Method, Problem, Stage, above_zero
from utl.methods.context_init import check_context_init, load_initial_context
from utl.methods.settings import declare_choices
from utl.vocabulary.word_filter import WordFilter


@dataclass(frozen=True)
class ContextSettings:
    n_ctx: int = above_zero(16)


@dataclass(frozen=True)
class CoOpSettings(ContextSettings):
    ctx_init: str = ""  # words or a CoOp checkpoint; it fixes n_ctx
    csc: bool = False  # class-specific contexts
    class_token_position: str = declare_choices("end", "middle", "front")


class ContextLearner(Method):
    """A method whose prompts consist of `n_ctx` learned vectors and a class name."""

    def __init__(self, backbone: Backbone, problem: Problem, settings: ContextSettings) -> None:
        super().__init__(backbone, problem, settings)
        self.names = backbone.embed_names(problem.class_names, settings.n_ctx)

    @classmethod
    def supports_other_classes(cls, settings: Any) -> bool:
        return True


class CoOp(ContextLearner):
    name = "coop"
    trainer = "OpenCoOp"
    Settings = CoOpSettings

    def __init__(self, backbone: Backbone, problem: Problem, settings: CoOpSettings) -> None:
        if settings.ctx_init:
            settings = replace(settings, n_ctx=problem.initial_state["ctx"].shape[-2])
        super().__init__(backbone, problem, settings)
        self.name_lengths = [
            len(backbone.text.tokenizer.encode_continuation(name.replace("_", " ")))
            for name in problem.class_names
        ]
        if settings.ctx_init:
            self.ctx = nn.Parameter(problem.initial_state["ctx"].to(backbone.device).clone())
        elif settings.csc:
            self.ctx = self.random_parameter(len(self.names), settings.n_ctx, backbone.width)
        else:
            self.ctx = self.random_parameter(settings.n_ctx, backbone.width)

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        if not settings.ctx_init:
            return {}
        context = load_initial_context(problem, settings, class_specific=settings.csc)
        notes["n_ctx"] = context.shape[-2]
        return {"ctx": context}

    def build_prompts(self) -> Prompts:
        """Return for each class: the context up to CLASS_TOKEN_POSITION, the name, the rest."""
        n_ctx = self.settings.n_ctx
        position = self.settings.class_token_position
        if position == "end" and not self.settings.csc:
            return self.backbone.prompts(self.ctx, self.names)
        name_index = {"front": 0, "middle": n_ctx // 2, "end": n_ctx}[position]
        # The vectors before the name are a shared prefix, unless they are class-specific.
        prefix_length = 0 if self.settings.csc else name_index
        contexts = self.ctx.expand(len(self.names), -1, -1)
        suffixes = [
            torch.cat(
                [
                    context[prefix_length:name_index],
                    name[:name_length],
                    context[name_index:],
                    name[name_length:],  # the full stop and the end token
                ]
            )
            for context, name, name_length in zip(
                contexts, self.names, self.name_lengths, strict=True
            )
        ]
        return self.backbone.prompts(contexts[0, :prefix_length], suffixes)

    def text_features(self) -> Tensor:
        """Return the unit text features of the class prompts, [classes, dim]."""
        return self.backbone.text_tower(self.build_prompts())[0]

    def loss(self, batch: Batch) -> Tensor:
        logits = self.backbone.logits(batch.features, self.text_features())
        return functional.cross_entropy(logits, batch.labels)

    def stages(self) -> list[Stage]:
        return [Stage([self.ctx], self.loss)]

    def learned_tokens(self) -> dict[str, Tensor]:
        """Return the learned token embeddings [tokens, width] by title, for `utl explain`."""
        if not self.settings.csc:
            return {"context": self.ctx}
        return {f"context {number}": context for number, context in enumerate(self.ctx, start=1)}

    def head(self) -> Head:
        return TextHead(classes=self.backbone.logit_scale * self.text_features())

    @classmethod
    def supports_other_classes(cls, settings: Any) -> bool:
        return not settings.csc

    @classmethod
    def check(
        cls, settings: Any, class_names: Sequence[str], word_filter: WordFilter, backbone_name: str
    ) -> None:
        check_context_init(settings.ctx_init)
        if settings.ctx_init:  # the constructor checks the prompt length again, with its n_ctx
            settings = replace(settings, n_ctx=1)
        super().check(settings, class_names, word_filter, backbone_name)
