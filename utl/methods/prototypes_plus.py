"""`prototypes+`: prototypes, plus class-name logits relative to negative words. No training.

`docs/utl-plus.md` has the equations.
"""

from __future__ import annotations

from typing import Any

from utl.learning.folds import Folds
from utl.methods.base import Problem
from utl.methods.ensemble import (
    UNFILTERED_RULE,
    EnsembleMethod,
    ScorerStates,
    TextEnsembleSettings,
    encode_vocabulary,
    fit_name_scorer,
)


class PrototypesPlus(EnsembleMethod):
    name = "prototypes+"
    trainer = "OpenPrototypesPlus"
    Settings = TextEnsembleSettings
    score_rules = ("sum", UNFILTERED_RULE)

    @classmethod
    def fit_scorers(
        cls, problem: Problem, settings: Any, folds: Folds, notes: dict[str, Any]
    ) -> ScorerStates:
        states = super().fit_scorers(problem, settings, folds, notes)
        vocabulary = encode_vocabulary(problem, settings.negative_words, notes)
        return states | fit_name_scorer(problem.backbone, vocabulary)
