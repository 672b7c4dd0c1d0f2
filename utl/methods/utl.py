"""UTL (Ma, Wang, Cao, Hu and Han, ICCV 2025).

The closed context gives the class logits. The open context scores the class names against learned
"unknown words", and gives the open-set score. `docs/method.md` has the equations.

Paper: Unknown Text Learning for CLIP-based Few-Shot Open-set Recognition.
Code: github.com/miracle0205/UTL_FSOR
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.tokenizer import Tokenizer, find_tokenizer
from utl.learning.basis import Basis
from utl.learning.heads import Head
from utl.learning.support_set import Batch
from utl.methods.base import (
    LARGE_BENCHMARKS,
    Method,
    Problem,
    Stage,
    above_zero,
    at_least_zero,
    require_setting,
)
from utl.methods.context_init import check_context_init, load_initial_context
from utl.methods.settings import declare_choices
from utl.scores import Decision, decide
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, WordFilter, read_words

LARGE_SETTINGS = {"n_unknown": 5, "smoothing": 0.001}  # as in the paper

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UTLSettings:
    n_ctx: int = above_zero(16)  # P, the number of vectors in each context
    n_unknown: int = above_zero(1)  # N, the number of unknown words
    word_length: int = above_zero(20)  # M, the number of tokens in an unknown word
    # The words that the basis is computed from: outlier names, class names, or no basis.
    basis: str = declare_choices("open", "known", "none")
    basis_words: int = 1000  # T, the number of outlier names
    basis_size: int = above_zero(100)  # F, the number of principal components
    basis_file: str = ""  # from basis/build.py; it fixes M, T and F
    smoothing: float = at_least_zero(0.1)  # ε, the target probability of each unknown word
    closed_weight: float = at_least_zero(0.9, maximum=1)  # λ; 0 disables the closed context
    ctx_init: str = ""  # words or a CoOp checkpoint that both contexts start from; it fixes P


def compute_unknown_words(mixture: Tensor, basis: Tensor) -> Tensor:
    """U²WO: return W·B [words, word_length, width].

    `mixture` is W [words, components], and `basis` is B [components, word_length, width].
    """
    return torch.tensordot(mixture, basis, dims=1)


def compute_uls_losses(
    logits: Tensor, labels: Tensor, class_count: int, smoothing: float
) -> Tensor:
    """ULS: return -log p_y - ε Σ log p_unknown [images], for `logits` [images, classes + words]."""
    log_p = logits.log_softmax(dim=1)
    target_losses = functional.nll_loss(log_p, labels, reduction="none")
    return target_losses - smoothing * log_p[:, class_count:].sum(dim=1)


def compute_total_loss(
    closed_logits: Tensor, open_logits: Tensor, labels: Tensor, settings: UTLSettings
) -> Tensor:
    """Return (1 - λ) L_open + λ L_closed."""
    class_count = closed_logits.shape[1]
    open_loss = compute_uls_losses(open_logits, labels, class_count, settings.smoothing).mean()
    closed_loss = functional.cross_entropy(closed_logits, labels)
    return (1 - settings.closed_weight) * open_loss + settings.closed_weight * closed_loss


class TwoContextHead(Head):
    """Takes the class logits from the closed context, and the scores from the open context."""

    kind = "utl"
    closed: Tensor  # [classes, dim], multiplied by the logit scale
    open: Tensor  # [classes + unknown words, dim], scaled likewise

    def forward(self, features: Tensor) -> Decision:
        return decide(features @ self.closed.T, features @ self.open.T)


class UTL(Method):
    name = "utl"
    trainer = "UTL"
    Settings = UTLSettings
    benchmark_settings = dict.fromkeys(LARGE_BENCHMARKS, LARGE_SETTINGS)
    basis: Tensor

    def __init__(self, backbone: Backbone, problem: Problem, settings: UTLSettings) -> None:
        if settings.ctx_init:
            settings = replace(settings, n_ctx=len(problem.initial_state["open_ctx"]))
        super().__init__(backbone, problem, settings)
        if settings.basis == "none":  # without U²WO, `mixture` holds the token embeddings
            word_shape = [settings.word_length, backbone.width]
        else:
            self.register_initial_buffers(problem, "basis")
            word_shape = [len(self.basis)]
        self.names = backbone.embed_names(problem.class_names, settings.n_ctx)
        (self.full_stop,) = backbone.embed_names([""], settings.n_ctx)
        self.closed_ctx = self.create_context(problem, "closed_ctx")
        self.open_ctx = self.create_context(problem, "open_ctx")
        self.mixture = self.random_parameter(settings.n_unknown, *word_shape)
        word_length = self.unknown_tokens().shape[1]
        _check_prompt_length(backbone.text.tokenizer, settings.n_ctx + word_length)

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        if settings.ctx_init:
            context = load_initial_context(problem, settings)
            notes["n_ctx"] = len(context)
            state.update(closed_ctx=context, open_ctx=context)
        if settings.basis != "none":
            state["basis"] = make_basis(problem, settings, notes)
        return state

    def create_context(self, problem: Problem, parameter_name: str) -> nn.Parameter:
        """Return a context [n_ctx, width]: that of CTX_INIT, or a random one."""
        if not self.settings.ctx_init:
            return self.random_parameter(self.settings.n_ctx, self.backbone.width)
        return nn.Parameter(problem.initial_state[parameter_name].to(self.backbone.device).clone())

    def unknown_tokens(self) -> Tensor:
        """Return the token embeddings of the unknown words, [unknown words, word_length, width]."""
        if self.settings.basis == "none":
            return self.mixture
        return compute_unknown_words(self.mixture, self.basis)

    def text_features(self) -> tuple[Tensor, ...]:
        """Return the closed [classes, dim] and the open [classes + unknown words, dim] features."""
        unknown_suffixes = [torch.cat([word, self.full_stop]) for word in self.unknown_tokens()]
        open_prompts = self.backbone.prompts(self.open_ctx, [*self.names, *unknown_suffixes])
        if self.settings.closed_weight == 0:  # the open context also gives the class logits
            (open_features,) = self.backbone.text_tower(open_prompts)
            return open_features[: len(self.names)], open_features
        closed_prompts = self.backbone.prompts(self.closed_ctx, self.names)
        return self.backbone.text_tower(closed_prompts, open_prompts)

    def loss(self, batch: Batch) -> Tensor:
        closed_features, open_features = self.text_features()
        closed_logits = self.backbone.logits(batch.features, closed_features)
        open_logits = self.backbone.logits(batch.features, open_features)
        return compute_total_loss(closed_logits, open_logits, batch.labels, self.settings)

    def stages(self) -> list[Stage]:
        return [Stage(list(self.parameters()), self.loss)]

    def head(self) -> Head:
        closed_features, open_features = self.text_features()
        scale = self.backbone.logit_scale
        return TwoContextHead(closed=scale * closed_features, open=scale * open_features)

    def learned_tokens(self) -> dict[str, Tensor]:
        """Return the learned token embeddings [tokens, width] by title, for `utl explain`."""
        tokens: dict[str, Tensor] = {}
        if self.settings.closed_weight > 0:
            tokens["closed context"] = self.closed_ctx
        tokens["open context"] = self.open_ctx
        for number, word in enumerate(self.unknown_tokens(), start=1):
            tokens[f"unknown word {number}"] = word
        return tokens

    def unknown_features(self) -> Tensor:
        """Return the text features of the unknown words' prompts, [unknown words, dim]."""
        return self.text_features()[1][len(self.names) :]

    def unknown_shares(self, features: Tensor) -> Tensor:
        """Return the unknown words' probabilities in the open softmax, [images, unknown words]."""
        logits = self.backbone.logits(features, self.text_features()[1])
        return logits.softmax(dim=1)[:, len(self.names) :]

    @classmethod
    def supports_other_classes(cls, settings: Any) -> bool:
        return True

    @classmethod
    def check(
        cls, settings: Any, class_names: Sequence[str], word_filter: WordFilter, backbone_name: str
    ) -> None:
        check_context_init(settings.ctx_init)
        if settings.ctx_init:  # the constructor checks the prompt length again, with its n_ctx
            settings = replace(settings, n_ctx=1)
        if settings.basis_file:
            word_length = _check_basis_file(settings, word_filter, backbone_name).vectors.shape[1]
        else:
            word_length = settings.word_length
            max_count = len(read_words(BASIS_WORDS_FILE))
            expected = f"from 2 to {max_count}; for more words, use basis/build.py"
            is_valid = 2 <= settings.basis_words <= max_count
            require_setting(is_valid, "BASIS_WORDS", settings.basis_words, expected)
        if tokenizer := find_tokenizer(backbone_name):
            _check_prompt_length(tokenizer, settings.n_ctx + word_length)
        super().check(settings, class_names, word_filter, backbone_name)


def _check_prompt_length(tokenizer: Tokenizer, token_count: int) -> None:
    """Raise if `token_count` learned tokens do not fit beside the start, full stop and end."""
    capacity = (
        tokenizer.max_length
        - len(tokenizer.special_tokens.start)
        - len(tokenizer.encode_class_name("", 0))
    )
    require_setting(
        token_count <= capacity, "N_CTX + WORD_LENGTH", token_count, f"at most {capacity}"
    )


def make_basis(problem: Problem, settings: UTLSettings, notes: dict[str, Any]) -> Tensor:
    """Return B [components, word_length, width]. Add its shape and excluded words to `notes`."""
    backbone = problem.backbone
    if settings.basis_file:
        basis = Basis.load(Path(settings.basis_file), backbone.name, backbone.fingerprint)
    else:
        words = [name.replace("_", " ") for name in problem.class_names]
        if settings.basis == "open":
            candidates = read_words(BASIS_WORDS_FILE)[: settings.basis_words]
            words = [word for word in candidates if problem.word_filter.allows(word)]
            notes["excluded_words"] = sorted(set(candidates) - set(words))
        basis = Basis.from_words(backbone, words, settings.basis_size, settings.word_length)
        if len(basis.vectors) < settings.basis_size:
            message = "BASIS_SIZE is capped at %d, the rank of the embeddings of %d names."
            logger.info(message, len(basis.vectors), len(words))
    component_count, word_length, _ = basis.vectors.shape
    notes.update(basis_words=len(basis.words), basis_size=component_count, word_length=word_length)
    return basis.vectors


def _check_basis_file(settings: UTLSettings, word_filter: WordFilter, backbone_name: str) -> Basis:
    basis = Basis.load(Path(settings.basis_file), backbone_name)
    component_count, word_length, _ = basis.vectors.shape
    file_settings = {
        "basis": "open",
        "basis_words": len(basis.words),
        "basis_size": component_count,
        "word_length": word_length,
    }
    for field, file_value in file_settings.items():
        value = getattr(settings, field)
        is_valid = value in (file_value, getattr(UTLSettings, field))
        require_setting(
            is_valid, field.upper(), value, f"omitted or {file_value!r} with this BASIS_FILE"
        )
    for word in basis.words:
        if not word_filter.allows(word):
            raise UTLError(
                f"BASIS_FILE {settings.basis_file} contains '{word}', which names an unknown "
                "class of this run. Rebuild it with --exclude for the data set's classes."
            )
    return basis
