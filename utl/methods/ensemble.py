"""The base of `prototypes`, `prototypes+` and `utl+`: a weighted ensemble of scorers.

`docs/utl-plus.md` has the equations.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from utl.cache.word_features import get_word_features
from utl.common.migrations import migrate_ensemble_state_dict
from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.encoders.tokenizer import find_tokenizer
from utl.images.duplicates import compute_class_distance
from utl.learning.ensemble_head import (
    PROTOTYPE_WEIGHT,
    UNLABELLED_ADAPTER_NAME,
    ClassOffsets,
    EnsembleHead,
    PrototypeTerm,
    TextTerm,
    score_by_max_logit,
    whiten_jointly,
)
from utl.learning.ensemble_weights import (
    add_out_of_fold_offsets,
    compute_class_offsets,
    compute_shot_offsets,
    compute_text_gain,
    fit_encoder_weights,
)
from utl.learning.folds import Folds, make_folds
from utl.learning.heads import Head
from utl.learning.pseudo_labelling import CHUNK_SIZE, PseudoLabels, UnlabelledPool, merge_bursts
from utl.learning.scorers import NameScorer, OutOfFoldSamples, PrototypeScorer, Scorer
from utl.learning.whitened_prototypes import Prototypes, fit_prototypes
from utl.methods.base import (
    Classifier,
    Method,
    OutOfFoldOutput,
    Problem,
    above_zero,
    at_least_zero,
    require_setting,
)
from utl.scores import Decision
from utl.vocabulary.word_filter import WordFilter
from utl.vocabulary.wordnet import load_nouns

# Names in stored state dicts and results. A scorer's tensors are `signals.<scorer>.<tensor>`.
SCORERS_NAME = "signals"
OUT_OF_FOLD_BUFFER_NAMES = ("held_features", "held_labels", "held_folds")
PROTOTYPE_SCORER_NAME = "prototypes"  # of the first encoder; the second's is `prototypes_2`
NAME_SCORER_NAME = "names"
UNFILTERED_RULE = "unstruck"

ScorerStates = dict[str, dict[str, Tensor]]  # the state dict of each scorer, by scorer name


@dataclass(frozen=True)
class EnsembleSettings:
    folds: int = 4
    shrinkage: float = above_zero(2.0)  # times the mean variance, added to the covariance diagonal
    class_offset: float = at_least_zero(0.0, maximum=1)  # fraction of per-class logit bias removed
    shot_offset: float = at_least_zero(1.25)  # scales the offset of classes with few shots
    adaptive: bool = True  # False keeps every scorer at its default weight
    unlabelled_shift: float = at_least_zero(0.8)  # scales the prototype shift from pseudo-labels
    unlabelled_weight: float = at_least_zero(1.7)  # scales the penalty near pseudo-unknown images


@dataclass(frozen=True)
class TextEnsembleSettings(EnsembleSettings):
    negative_words: int = above_zero(4000)  # taken from the start of the noun list, then filtered
    name_weight: float = at_least_zero(1.0)  # weight of z, before the text gain


class VocabularyFeatures(NamedTuple):
    """Unit text features of the class names and the negative words."""

    class_names: Tensor  # [classes, text dim]
    negatives: Tensor  # [words, text dim]: words that are unrelated to every known class
    allowed: Tensor  # bool [words]: also unrelated to every unknown class


class EnsembleFit(NamedTuple):
    """The result of `EnsembleMethod.finalize`."""

    head: EnsembleHead
    out_of_fold_logits: Tensor  # [scored samples, classes], without the unlabelled adapter
    pool: UnlabelledPool | None = None
    pseudo_labels: PseudoLabels | None = None


@dataclass(frozen=True)
class DualScoreClassifier:
    """Adds the score of `unfiltered_head`, under `UNFILTERED_RULE`, to the output of `head`."""

    head: EnsembleHead
    unfiltered_head: EnsembleHead

    def __call__(self, features: Tensor) -> Decision:
        logits, scores = self.head(features)
        unfiltered_scores = self.unfiltered_head(features).scores["sum"]
        return Decision(logits, {**scores, UNFILTERED_RULE: unfiltered_scores})


def fit_prototype_scorers(problem: Problem, folds: Folds, shrinkage: float) -> ScorerStates:
    """Return the state of one prototype scorer per encoder."""
    states = {}
    for number, span in enumerate(problem.backbone.spans, start=1):
        name = PROTOTYPE_SCORER_NAME if number == 1 else f"{PROTOTYPE_SCORER_NAME}_{number}"
        states[name] = PrototypeScorer.fit_state(
            problem.shots, len(problem.class_names), folds, span, shrinkage
        )
    return states


def encode_vocabulary(
    problem: Problem, word_count: int, notes: dict[str, Any]
) -> VocabularyFeatures:
    """Encode the class names, and those of the first `word_count` nouns unrelated to them."""
    words = load_nouns().negative_words[:word_count]
    is_negative = WordFilter.from_names(problem.class_names).are_unrelated(words)
    allowed = list(compress(problem.word_filter.are_unrelated(words), is_negative))
    notes["negative_words"] = sum(allowed)
    return VocabularyFeatures(
        class_names=problem.backbone.encode_names(problem.class_names, DEFAULT_TEMPLATE),
        negatives=get_word_features(problem.backbone, words, DEFAULT_TEMPLATE)[
            torch.tensor(is_negative)
        ],
        allowed=torch.tensor(allowed, dtype=torch.bool),
    )


def fit_name_scorer(backbone: Backbone, vocabulary: VocabularyFeatures) -> ScorerStates:
    return {NAME_SCORER_NAME: NameScorer.fit_state(backbone, *vocabulary)}


def split_scorer_states(state_dict: Mapping[str, Tensor]) -> ScorerStates:
    """Group the tensors of `state_dict` by scorer, with the prototype scorers first."""
    states: ScorerStates = {}
    for key in sorted(state_dict):
        if key.startswith(f"{SCORERS_NAME}."):
            _, scorer_name, tensor_name = key.split(".")
            states.setdefault(scorer_name, {})[tensor_name] = state_dict[key]
    names = sorted(states, key=lambda name: not name.startswith(PROTOTYPE_SCORER_NAME))
    return {name: states[name] for name in names}


def sum_weighted_logits(logits: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Return Σ weights[name] · logits[name] over the names in `weights`, [samples, classes]."""
    return torch.stack([weight * logits[name] for name, weight in weights.items()]).sum(dim=0)


class EnsembleMethod(Method):
    """Predicts the class with the largest weighted sum of the scorers' logits.

    A subclass defines its scorers in `fit_scorers`. The state dict holds the scorers and the
    out-of-fold samples, from which `finalize` fits the weights.
    """

    score_rules: ClassVar[Sequence[str]] = ("sum",)
    joins_encoders = True
    uses_unlabelled = True
    earlier_settings: ClassVar[Mapping[str, Any]] = MappingProxyType({"shot_offset": 0.0})
    text_gain_temperature: ClassVar[float] = 0.2
    signals: nn.ModuleDict  # the scorers, under their stored name

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__(backbone, problem, settings)
        self.problem = problem
        self.register_initial_buffers(problem, *OUT_OF_FOLD_BUFFER_NAMES)
        scorers = {
            name: self.create_scorer(name, state)
            for name, state in split_scorer_states(problem.initial_state).items()
        }
        self.signals = nn.ModuleDict(scorers)
        self._ensemble_fit: EnsembleFit | None = None

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        support_set = problem.shots
        folds = make_folds(support_set, settings.folds)
        indices = folds.scored_indices
        samples = OutOfFoldSamples(
            support_set.features(indices), support_set.labels[indices], folds.fold_ids[indices]
        )
        if len(problem.class_names) == 1:  # the text gain needs at least two classes
            scorer_states = fit_prototype_scorers(problem, folds, settings.shrinkage)
        else:
            scorer_states = cls.fit_scorers(problem, settings, folds, notes)
        state = dict(zip(OUT_OF_FOLD_BUFFER_NAMES, samples, strict=True))
        for scorer_name, scorer_state in scorer_states.items():
            for tensor_name, tensor in scorer_state.items():
                state[f"{SCORERS_NAME}.{scorer_name}.{tensor_name}"] = tensor
        return state

    @classmethod
    def fit_scorers(
        cls, problem: Problem, settings: Any, folds: Folds, notes: dict[str, Any]
    ) -> ScorerStates:
        """Return the initial state of each scorer. The default is the prototype scorers."""
        return fit_prototype_scorers(problem, folds, settings.shrinkage)

    def create_scorer(self, name: str, state: Mapping[str, Tensor]) -> Scorer:
        """Return the scorer `name` with the tensors in `state`."""
        if name == NAME_SCORER_NAME:
            return NameScorer(state, self.backbone, self.settings.name_weight)
        encoder_number = int(name.partition("_")[2] or 1)
        return PrototypeScorer(state, self.backbone, self.backbone.spans[encoder_number - 1])

    @classmethod
    def migrate_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return migrate_ensemble_state_dict(state_dict)

    @classmethod
    def check(
        cls, settings: Any, class_names: Sequence[str], word_filter: WordFilter, backbone_name: str
    ) -> None:
        require_setting(2 <= settings.folds <= 16, "FOLDS", settings.folds, "from 2 to 16")
        uses_names = isinstance(settings, TextEnsembleSettings)
        if uses_names and (tokenizer := find_tokenizer(backbone_name)):
            for class_name in class_names:
                tokenizer.encode_template(class_name, DEFAULT_TEMPLATE)

    @property
    def scorers(self) -> dict[str, Scorer]:
        children = self.signals.items()
        return {name: child for name, child in children if isinstance(child, Scorer)}

    @property
    def _prototype_scorer_names(self) -> list[str]:
        scorers = self.scorers.items()
        return [name for name, scorer in scorers if isinstance(scorer, PrototypeScorer)]

    @property
    def out_of_fold_samples(self) -> OutOfFoldSamples:
        return OutOfFoldSamples(*map(self.get_buffer, OUT_OF_FOLD_BUFFER_NAMES))

    @cached_property
    def folds(self) -> Folds:
        """The folds of the support set. They are deterministic, so they are not stored."""
        return make_folds(self.problem.shots, self.settings.folds)

    @cached_property
    def _fold_prototypes(self) -> list[dict[int, Prototypes]]:
        """For each encoder, the prototypes that are fitted without each fold."""
        support_set = self.problem.shots
        class_count = len(self.problem.class_names)
        return [
            fit_prototypes(support_set, class_count, self.folds, span, self.settings.shrinkage)[1]
            for span in self.backbone.spans
        ]

    def finalize(self) -> None:
        self._ensemble_fit = self._fit_ensemble()

    @torch.no_grad()
    def set_unlabelled(self, features: Tensor) -> None:
        """Replace the unlabelled pool by `features` [images, dim], and keep the trained scorers."""
        head, logits, *_ = self._get_ensemble_fit()
        terms = dict(head.named_children())
        terms.pop(UNLABELLED_ADAPTER_NAME, None)
        self._ensemble_fit = self._adapt_to_unlabelled(EnsembleHead(terms), logits, features)

    def _get_ensemble_fit(self) -> EnsembleFit:
        """Return the result of `finalize`, or before that a fit to the current parameters."""
        return self._ensemble_fit or self._fit_ensemble()

    @torch.no_grad()
    def _fit_ensemble(self) -> EnsembleFit:
        """Fit the scorers' weights, the class offsets, and the adapter for unlabelled images."""
        samples = self.out_of_fold_samples
        scorers = self.scorers
        scorer_logits = {
            name: scorer.compute_out_of_fold_logits(samples) for name, scorer in scorers.items()
        }
        weights = self._fit_scorer_weights(scorer_logits, samples.labels)
        terms: dict[str, nn.Module] = {
            name: scorers[name].create_term().scale_weight_(weight)
            for name, weight in weights.items()
        }
        logits = sum_weighted_logits(scorer_logits, weights)
        if self.settings.shot_offset and len(samples.labels):
            offsets, sample_offsets = self._fit_shot_offsets(scorer_logits, weights)
            if offsets.any():
                terms["shot_offsets"] = ClassOffsets(offsets)
                logits = logits + sample_offsets
        if fraction := self.settings.class_offset:
            offsets = compute_class_offsets(logits, samples.labels, fraction)
            terms["class_offsets"] = ClassOffsets(offsets)
            logits = add_out_of_fold_offsets(logits, samples.labels, samples.folds, fraction)
        head = EnsembleHead(terms).to(self.backbone.device)
        unlabelled = self.problem.unlabelled
        if unlabelled is None or not len(unlabelled):
            return EnsembleFit(head, logits)
        return self._adapt_to_unlabelled(head, logits, unlabelled)

    def _fit_scorer_weights(self, logits: Mapping[str, Tensor], labels: Tensor) -> dict[str, float]:
        """Return each scorer's weight factor from its out-of-fold `logits` [samples, classes]."""
        prototype_names = self._prototype_scorer_names
        text_names = [name for name in logits if name not in prototype_names]
        is_adaptive = self.settings.adaptive and len(self.problem.class_names) > 1
        prototype_logits = [logits[name] for name in prototype_names]
        encoder_weights = fit_encoder_weights(prototype_logits, labels, is_adaptive)
        weights = dict(zip(prototype_names, encoder_weights, strict=True))
        text_gain = 1.0
        if text_names and is_adaptive:
            text_gain = compute_text_gain(
                text_logits=sum_weighted_logits(logits, dict.fromkeys(text_names, 1.0)),
                prototype_logits=sum_weighted_logits(logits, weights),
                labels=labels,
                temperature=self.text_gain_temperature,
            )
        return weights | dict.fromkeys(text_names, text_gain)

    def _fit_shot_offsets(
        self, logits: Mapping[str, Tensor], weights: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        """Return the shot offsets [classes], and [samples, classes] without each sample's fold."""
        _, labels, folds = self.out_of_fold_samples
        prototype_weights = {name: weights[name] for name in self._prototype_scorer_names}
        scale = PROTOTYPE_WEIGHT * sum(prototype_weights.values())
        cosines = sum_weighted_logits(logits, prototype_weights) / scale
        median_cosine = float(cosines.gather(1, labels[:, None]).median())
        class_count = cosines.shape[1]
        # A class without out-of-fold samples is one image, or one group of any size.
        shot_counts = labels.bincount(minlength=class_count).clamp_min(2)
        sample_offsets = torch.zeros_like(cosines)
        for fold in folds.unique().tolist():
            fold_counts = shot_counts - labels[folds == fold].bincount(minlength=class_count)
            sample_offsets[folds == fold] = compute_shot_offsets(fold_counts, median_cosine)
        scale *= self.settings.shot_offset
        return scale * compute_shot_offsets(shot_counts, median_cosine), scale * sample_offsets

    def _adapt_to_unlabelled(
        self, head: EnsembleHead, out_of_fold_logits: Tensor, features: Tensor
    ) -> EnsembleFit:
        """Pseudo-label `features` [images, dim], and add the resulting adapter to `head`."""
        class_count = out_of_fold_logits.shape[1]
        scale = float(sum(term.weight for term in head.prototype_terms))
        # The prototype of a single class is the center of the whitened space, and cannot shift.
        shift_scale = scale * self.settings.unlabelled_shift if class_count > 1 else 0.0
        penalty_scale = scale * self.settings.unlabelled_weight
        whiten = partial(whiten_jointly, head.prototype_terms)
        samples = [tensor.cpu() for tensor in self.out_of_fold_samples]
        class_distance = compute_class_distance(*samples) if len(out_of_fold_logits) else 0.0
        features, max_cosines = merge_bursts(
            features.to(self.backbone.device), class_distance, whiten
        )
        pool = UnlabelledPool(features, max_cosines, class_count, shift_scale, penalty_scale)
        logits = torch.cat([head(chunk).logits for chunk in features.split(CHUNK_SIZE)])
        support_set = self.problem.shots
        known_scores = out_of_fold_logits.amax(dim=1)
        pseudo_labels = pool.assign_pseudo_labels(logits, known_scores, support_set, whiten)
        adapter = pool.fit_adapter(pseudo_labels, support_set, whiten)
        head.add_module(UNLABELLED_ADAPTER_NAME, adapter)
        return EnsembleFit(head, out_of_fold_logits, pool, pseudo_labels)

    def head(self) -> EnsembleHead:
        return copy.deepcopy(self._get_ensemble_fit().head)  # a subclass may modify it in place

    def classifier(self) -> Classifier:
        """Return the head, with a second score if `UNFILTERED_RULE` is in `score_rules`.

        That score keeps the negative words that are related to a benchmark's unknown classes.
        """
        head = self.head()
        if UNFILTERED_RULE not in self.score_rules:
            return head
        unfiltered_head = copy.deepcopy(head)
        scorer = self.scorers.get(NAME_SCORER_NAME)
        if isinstance(scorer, NameScorer):
            term = unfiltered_head.get_submodule(NAME_SCORER_NAME)
            assert isinstance(term, TextTerm)
            term.set_negative_embeddings(scorer.negatives)
        return DualScoreClassifier(head, unfiltered_head)

    def get_standalone_head(self) -> Head | None:
        classifier = self.classifier()
        if isinstance(classifier, DualScoreClassifier):  # only benchmarks use the second score
            return classifier.head
        return classifier if isinstance(classifier, Head) else None

    def held_out(self, problem: Problem, fit: Callable[[Problem], Method]) -> OutOfFoldOutput:
        """Return the scorers' out-of-fold outputs, without calling `fit`.

        They do not apply to a subclass that overrides `head` or `classifier`, which is refitted.
        """
        method = type(self)
        if (
            method.head is not EnsembleMethod.head
            or method.classifier is not EnsembleMethod.classifier
        ):
            return super().held_out(problem, fit)
        return OutOfFoldOutput(self.folds, self._predict_out_of_fold())

    @torch.no_grad()
    def _predict_out_of_fold(self) -> Decision:
        """Score each fold, with an unlabelled adapter that is fitted to the other folds."""
        head, logits, pool, pseudo_labels = self._get_ensemble_fit()
        logits = logits.clone()
        if pool is None or pseudo_labels is None:
            return score_by_max_logit(logits)
        support_set = self.problem.shots
        samples = self.out_of_fold_samples
        scores = logits.amax(dim=1)
        for fold in samples.folds.unique().tolist():
            fold_terms = [
                PrototypeTerm(*prototypes[fold], term.weight, term.start)
                for prototypes, term in zip(
                    self._fold_prototypes, head.prototype_terms, strict=True
                )
            ]
            whiten = partial(whiten_jointly, fold_terms)
            training_set = support_set.select_subset((self.folds.fold_ids != fold).nonzero()[:, 0])
            adapter = pool.fit_adapter(pseudo_labels, training_set, whiten)
            mask = samples.folds == fold
            whitened = whiten(samples.features[mask])
            logits[mask], scores[mask] = adapter.forward_in_chunks(logits[mask], whitened)
        return Decision(logits, {"sum": scores.double()})
