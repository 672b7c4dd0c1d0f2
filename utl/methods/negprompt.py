"""NegPrompt (Li et al., CVPR 2024): CoOp, followed by a stage that learns negative contexts.

Paper: arXiv 2404.03248. Code: github.com/mala-lab/NegPrompt
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_CONTEXT
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import Problem, Stage, above_zero, at_least_zero, require_setting
from utl.methods.context_init import get_checkpoint_path
from utl.methods.coop import ContextLearner, ContextSettings
from utl.methods.settings import OptimiserSettings
from utl.scores import Decision, compute_msp
from utl.vocabulary.word_filter import WordFilter

INITIAL_OFFSET_SCALE = 1e-5


@dataclass(frozen=True)
class NegPromptSettings(ContextSettings):
    n_ctx: int = at_least_zero(0)  # 0: the token count of CTX_INIT
    ctx_init: str = DEFAULT_CONTEXT  # initializes the last vectors of the context
    full_stop: bool = False  # after the class name, as in CoOp's prompts
    negatives: int = above_zero(2)  # R, the number of negative contexts
    negative_epochs: int = above_zero(15)
    closeness_weight: float = at_least_zero(0.1)
    overlap_weight: float = at_least_zero(0.05)


def compute_uniformity_loss(negative_logits: Tensor) -> Tensor:
    """NIS: return the cross-entropy of `negative_logits` against the uniform distribution."""
    return (negative_logits.logsumexp(dim=1) - negative_logits.mean(dim=1)).mean()


def compute_closeness_loss(negatives: Tensor, positives: Tensor) -> Tensor:
    """NPD: return minus the mean cosine of `negatives` [contexts, classes, dim] to `positives`."""
    return -(negatives * positives).sum(dim=2).mean()


def compute_overlap_loss(negatives: Tensor) -> Tensor:
    """NND: return the mean cosine between two `negatives` of the same class."""
    context_count = len(negatives)
    cosines = torch.einsum("rkd,skd->rs", negatives, negatives) / negatives.shape[1]
    return (cosines.sum() - cosines.trace()) / max(1, context_count * (context_count - 1))


def embed_names_without_full_stop(
    backbone: Backbone, names: Sequence[str], context_length: int
) -> list[Tensor]:
    """Return the embeddings of each name's tokens and the end token, to follow a context."""
    tokenizer = backbone.text.tokenizer
    tokens = {name: tokenizer.encode_continuation(name.replace("_", " ")) for name in names}
    return backbone.text.embed_sequences(
        [tokenizer.append_eos(name, tokens[name], context_length) for name in names]
    )


class NegPromptHead(Head):
    """Scores by the softmax of the raw cosines with the positive and the negative prompts."""

    kind = "negprompt"
    classes: Tensor  # [classes, dim]
    negatives: Tensor  # [contexts * classes, dim]
    scale: Tensor  # from cosines to logits

    def forward(self, features: Tensor) -> Decision:
        cosines = features @ torch.cat([self.classes, self.negatives]).T
        class_count = len(self.classes)
        scores = compute_msp(cosines, class_count)
        return Decision(self.scale * cosines[:, :class_count], {"negprompt": scores})


class NegPrompt(ContextLearner):
    name = "negprompt"
    trainer = "OpenNegPrompt"
    Settings = NegPromptSettings
    score_rules = ("negprompt",)
    default_optimiser = OptimiserSettings(
        lr=0.1, max_epoch=100, warmup_epoch=0, momentum=0, weight_decay=0
    )
    default_batch_size = 64
    earlier_settings: ClassVar[Mapping[str, Any]] = {"ctx_init": "", "full_stop": True}

    def __init__(self, backbone: Backbone, problem: Problem, settings: NegPromptSettings) -> None:
        tokens = backbone.tokenize(settings.ctx_init)
        settings = replace(settings, n_ctx=settings.n_ctx or len(tokens))
        min_length = max(1, len(tokens))
        expected = f"at least {min_length} with the CTX_INIT '{settings.ctx_init}'"
        require_setting(settings.n_ctx >= min_length, "N_CTX", settings.n_ctx, expected)
        super().__init__(backbone, problem, settings)
        self.ctx = self.random_parameter(settings.n_ctx, backbone.width)
        if tokens:
            self.ctx.data[-len(tokens) :] = backbone.embed(tokens)
        if not settings.full_stop:
            self.names = embed_names_without_full_stop(
                backbone, problem.class_names, settings.n_ctx
            )
        # Negative contexts are offsets, so they start at the positive context that stage 1 learns.
        noise = torch.rand(settings.negatives, *self.ctx.shape, generator=self.generator)
        self.offsets = nn.Parameter((INITIAL_OFFSET_SCALE * (2 * noise - 1)).to(backbone.device))

    @classmethod
    def check(
        cls, settings: Any, class_names: Sequence[str], word_filter: WordFilter, backbone_name: str
    ) -> None:
        is_words = get_checkpoint_path(settings.ctx_init) is None
        require_setting(is_words, "CTX_INIT", settings.ctx_init, f"words for {cls.name}")
        super().check(settings, class_names, word_filter, backbone_name)

    def text_features(self) -> Tensor:
        """Return the text features of the positive prompts, [classes, dim]."""
        return self.backbone.text_tower(self.backbone.prompts(self.ctx, self.names))[0]

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of stage 1, which is CoOp's."""
        logits = self.backbone.logits(batch.features, self.text_features())
        return functional.cross_entropy(logits, batch.labels)

    def learned_tokens(self) -> dict[str, Tensor]:
        """Return the positive context [tokens, width] by title, for `utl explain`."""
        return {"context": self.ctx}

    def encode_negative_prompts(self) -> Tensor:
        """Return the text features of the negative prompts, [contexts, classes, dim]."""
        contexts = self.ctx.detach() + self.offsets
        prompts = [self.backbone.prompts(context, self.names) for context in contexts]
        return torch.stack(self.backbone.text_tower(*prompts))

    def stages(self) -> list[Stage]:
        # First called in stage 2, when the positive context is fixed.
        get_positives = cache(torch.no_grad()(self.text_features))

        def compute_negative_loss(batch: Batch) -> Tensor:
            negatives = self.encode_negative_prompts()
            return (
                compute_uniformity_loss(
                    self.backbone.logits(batch.features, negatives.flatten(0, 1))
                )
                + self.settings.closeness_weight
                * compute_closeness_loss(negatives, get_positives())
                + self.settings.overlap_weight * compute_overlap_loss(negatives)
            )

        negative_stage = Stage([self.offsets], compute_negative_loss, self.settings.negative_epochs)
        return [Stage([self.ctx], self.loss), negative_stage]

    def head(self) -> Head:
        classes = self.text_features()
        negatives = self.encode_negative_prompts().flatten(0, 1)
        scale = classes.new_tensor(self.backbone.logit_scale)
        return NegPromptHead(classes=classes, negatives=negatives, scale=scale)
