"""`utl+`: an ensemble of each encoder's prototypes, the class names, and unknown text learning.

It extends UTL (Ma et al., ICCV 2025). `docs/utl-plus.md` has the equations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from utl.common.errors import UTLError
from utl.encoders.registry import parse_backbone_name
from utl.encoders.templates import DEFAULT_CONTEXT
from utl.learning.folds import Folds
from utl.learning.scorers import Scorer
from utl.learning.support_set import Batch
from utl.methods.base import Problem, Stage, above_zero, at_least_zero, require_setting
from utl.methods.ensemble import (
    UNFILTERED_RULE,
    EnsembleMethod,
    EnsembleSettings,
    ScorerStates,
    TextEnsembleSettings,
    encode_vocabulary,
    fit_name_scorer,
)
from utl.methods.settings import OptimiserSettings, declare_choices
from utl.methods.unknown_text import OpenContextScorer, TextOffsetScorer, UnknownTextScorer
from utl.methods.utl import UTL, UTLSettings, compute_unknown_words, make_basis
from utl.vocabulary.word_filter import WordFilter

UNKNOWN_TEXT_SCORER_NAME = "open"  # in stored state dicts


@dataclass(frozen=True)
class UTLPlusSettings(TextEnsembleSettings):
    shrinkage: float = above_zero(1.0)
    class_offset: float = at_least_zero(0.25, maximum=1)
    name_weight: float = at_least_zero(0.5)
    open_weight: float = at_least_zero(2.0)  # weight of u, before the text gain
    # Where u is learned. `auto` selects `prompts` if the text encoder can share a prompt prefix.
    space: str = declare_choices("auto", "prompts", "features")
    n_unknown: int = above_zero(1)
    word_length: int = above_zero(4)
    basis_words: int = 1000
    smoothing: float = at_least_zero(0.1)

    def to_utl_settings(self) -> UTLSettings:
        n_ctx = len(DEFAULT_CONTEXT.split())
        return UTLSettings(n_ctx, self.n_unknown, self.word_length, basis_words=self.basis_words)


class UTLPlus(EnsembleMethod):
    name = "utl+"
    trainer = "OpenUTLPlus"
    Settings = UTLPlusSettings
    default_optimiser = OptimiserSettings(
        "adam", 0.004, max_epoch=30, warmup_epoch=0, weight_decay=0
    )
    default_batch_size = 4096  # full batch, since the text encoder dominates the cost of a step
    earlier_settings = MappingProxyType(
        {
            **EnsembleMethod.earlier_settings,
            "shrinkage": 2.0,
            "class_offset": 0.0,
            "space": "prompts",
        }
    )
    score_rules = ("sum", UNFILTERED_RULE)
    needs_text = False  # without a text encoder, it has only the prototype scorers
    text_gain_temperature = 0.06

    @classmethod
    def fit_scorers(
        cls, problem: Problem, settings: Any, folds: Folds, notes: dict[str, Any]
    ) -> ScorerStates:
        backbone = problem.backbone
        states = super().fit_scorers(problem, settings, folds, notes)
        if not backbone.has_text:
            return states
        vocabulary = encode_vocabulary(problem, settings.negative_words, notes)
        states |= fit_name_scorer(backbone, vocabulary)
        space = settings.space
        if space == "prompts" or (space == "auto" and backbone.text.shares_prefix):
            basis = make_basis(problem, settings.to_utl_settings(), notes)
            state = OpenContextScorer.create_state(backbone, basis, settings.folds)
        else:
            _require_defaults(settings, ["word_length"], "unless SPACE is prompts")
            negatives = vocabulary.negatives[vocabulary.allowed][: settings.basis_words]
            expected = f"at most {len(negatives)}, the number of negative words"
            require_setting(
                settings.n_unknown <= len(negatives), "N_UNKNOWN", settings.n_unknown, expected
            )
            state = TextOffsetScorer.create_state(
                vocabulary.class_names, negatives, settings.n_unknown, settings.folds
            )
        return states | {UNKNOWN_TEXT_SCORER_NAME: state}

    def create_scorer(self, name: str, state: Mapping[str, Tensor]) -> Scorer:
        if name != UNKNOWN_TEXT_SCORER_NAME:
            return super().create_scorer(name, state)
        settings = self.settings
        class_names = self.problem.class_names
        if "ctx" not in state:
            return TextOffsetScorer(state, self.backbone, len(class_names), settings.open_weight)
        mixture = self.random_parameter(settings.folds, settings.n_unknown, len(state["basis"]))
        state = {"mixture": mixture.detach(), **state}
        return OpenContextScorer(state, self.backbone, class_names, settings.open_weight)

    @classmethod
    def check(
        cls, settings: Any, class_names: Sequence[str], word_filter: WordFilter, backbone_name: str
    ) -> None:
        super().check(settings, class_names, word_filter, backbone_name)
        first_source, *other_sources = parse_backbone_name(backbone_name)
        if first_source.has_text:
            UTL.check(settings.to_utl_settings(), class_names, word_filter, backbone_name)
        elif text_sources := [str(source) for source in other_sources if source.has_text]:
            raise UTLError(
                f"Only the first encoder of {backbone_name} would encode text, and it has no text "
                f"encoder. Put {text_sources[0]} first."
            )
        else:
            setting_names = {field.name for field in fields(settings)}
            text_setting_names = setting_names - {field.name for field in fields(EnsembleSettings)}
            reason = f"because {backbone_name} has no text encoder"
            _require_defaults(settings, sorted(text_setting_names), reason)

    @classmethod
    def has_training_stages(cls, backbone_name: str) -> bool:
        return parse_backbone_name(backbone_name)[0].has_text or cls.stages is not UTLPlus.stages

    @property
    def unknown_text(self) -> UnknownTextScorer | None:
        scorer = self.scorers.get(UNKNOWN_TEXT_SCORER_NAME)
        return scorer if isinstance(scorer, UnknownTextScorer) else None

    def loss(self, batch: Batch) -> Tensor:
        """Return the sum of the folds' class-balanced losses, each on the other folds' images."""
        scorer = self.unknown_text
        assert scorer is not None
        support_set = self.problem.shots
        fold_indices = torch.arange(self.settings.folds)[:, None]
        training_mask = self.folds.fold_ids[batch.rows] != fold_indices  # [folds, images]
        training_mask = training_mask.to(support_set.device, non_blocking=True)
        sample_weights = training_mask / support_set.class_sizes[batch.labels]
        return scorer.loss(batch.features, batch.labels, sample_weights, self.settings.smoothing)

    def stages(self) -> list[Stage]:
        return [Stage(list(self.parameters()), self.loss)] if self.unknown_text else []

    def learned_tokens(self) -> dict[str, Tensor]:
        """Return the first fold's token embeddings [tokens, width] by title, for `utl explain`."""
        scorer = self.unknown_text
        if not isinstance(scorer, OpenContextScorer):
            return {}
        tokens = {"open context": scorer.ctx[0]}
        words = compute_unknown_words(scorer.mixture[0], scorer.basis)
        for number, word in enumerate(words, start=1):
            tokens[f"unknown word {number}"] = word
        return tokens

    def unknown_features(self) -> Tensor:
        """Return the unit text features of the unknown words, [unknown words, text dim]."""
        scorer = self.unknown_text
        if scorer is None:
            return self.out_of_fold_samples.features[:0]
        return functional.normalize(scorer.text_features().mean(dim=0)[scorer.class_count :])

    def unknown_shares(self, features: Tensor) -> Tensor:
        """Return the unknown words' probabilities in the open softmax, [images, unknown words]."""
        scorer = self.unknown_text
        if scorer is None:
            return features[:, :0]
        logits = self.backbone.logits(features, scorer.text_features().mean(dim=0))
        return logits.softmax(dim=1)[:, scorer.class_count :]


def _require_defaults(settings: UTLPlusSettings, setting_names: Sequence[str], reason: str) -> None:
    """Raise if one of `setting_names`, which have no effect, differs from its default."""
    for name in setting_names:
        value = getattr(settings, name)
        require_setting(
            value == getattr(UTLPlusSettings, name), name.upper(), value, f"omitted {reason}"
        )
