"""The `Method` interface: training stages, and a classifier from image features to a `Decision`.

The engine calls a method in this order:

    new model:     fit_initial_state -> __init__ -> stages (trained) -> finalize -> classifier
    stored model:  migrate_state_dict -> __init__ -> load_state_dict -> finalize -> classifier
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.registry import BackboneCapabilities
from utl.encoders.tokenizer import find_tokenizer
from utl.learning.batch_source import BatchConfig, BatchSource, create_batch_source
from utl.learning.folds import Folds, make_folds
from utl.learning.heads import Head
from utl.learning.support_set import Batch, SupportSet, create_generator
from utl.methods.settings import OptimiserSettings
from utl.methods.settings import above_zero as above_zero
from utl.methods.settings import at_least_zero as at_least_zero
from utl.methods.settings import require_setting as require_setting
from utl.scores import SCORE_RULES, Decision
from utl.vocabulary.word_filter import WordFilter

INITIAL_STD = 0.02
DEFAULT_FOLD_COUNT = 4
DEFAULT_CONTEXT_LENGTH = 4  # the token count of "a photo of a"
# On these benchmarks the paper scores by MLS, and uses other settings for UTL.
LARGE_BENCHMARKS = (
    *("miniimagenet", "tieredimagenet", "imagenet200", "inaturalist", "places365"),
    *("imagenet-easy", "imagenet-hard", "imagenet-lt", "imagenet-ood"),
    *("openood-imagenet200", "openood-imagenet"),
)

Classifier = Callable[[Tensor], Decision]  # takes image features [images, dim]
# A scalar tensor, or a dict with that tensor under "loss" and other scalars, which are only logged.
LossOutput = Tensor | Mapping[str, Tensor | float]


class Stage(NamedTuple):
    """One phase of training, with its own optimizer and learning-rate schedule."""

    parameters: Iterable[nn.Parameter]
    loss: Callable[[Batch], LossOutput]
    epochs: int | None = None  # None: OPTIM.MAX_EPOCH; 0 skips the stage


class OutOfFoldOutput(NamedTuple):
    """For each index in `folds.scored_indices`, the output of a model fitted without its fold."""

    folds: Folds
    decision: Decision


@dataclass(frozen=True)
class Problem:
    """The inputs of a method. They include no test label and no name of an unknown class."""

    class_names: Sequence[str]
    shots: SupportSet
    word_filter: WordFilter
    saved: Mapping[str, Tensor] | None = None  # the state dict that is being loaded, if any
    unlabelled: Tensor | None = None  # features [images, dim] of known and unknown classes
    batch_config: BatchConfig = field(default_factory=BatchConfig)
    # Set by `Method.build` for the constructor: `saved`, or the result of `fit_initial_state`.
    initial_state: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def backbone(self) -> Backbone:
        return self.shots.feature_extractor.backbone

    @cached_property
    def batch_source(self) -> BatchSource:
        return create_batch_source(self.shots, self.batch_config)


@dataclass(frozen=True)
class NoSettings:
    """The `Settings` of a method without config keys."""


class Method(nn.Module):
    """The base class of all methods. Create an instance with `build`.

    The state dict is the saved model. It excludes the backbone, which is frozen.
    """

    name: ClassVar[str]  # on the command line
    trainer: ClassVar[str]  # in Dassl; in upper case, its config node under TRAINER
    copied_from: ClassVar[str] = ""  # set by `utl new`: the name of the original method
    Settings: ClassVar[type[Any]] = NoSettings  # a dataclass; each field is a config key
    default_optimiser: ClassVar[OptimiserSettings] = OptimiserSettings()
    default_batch_size: ClassVar[int] = 32
    default_test_batch_size: ClassVar[int] = 100
    default_backbone: ClassVar[str] = "ViT-B/16"
    benchmark_settings: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # defaults per benchmark
    config: ClassVar[str] = ""  # a YAML file, relative to the module, that overrides the defaults
    score_rules: ClassVar[Sequence[str]] = tuple(SCORE_RULES)  # the first is the default
    patches: ClassVar[bool] = False  # features have the shape [images, 1 + patches, dim]
    encodes_text_per_image: ClassVar[bool] = False  # the text encoder runs once per training image
    adapted: ClassVar[bool] = False  # published for another kind of model; tables mark it
    transductive: ClassVar[bool] = False  # the classifier takes all test images in one batch
    adapts_to_stream: ClassVar[bool] = False  # the classifier updates its state on each batch
    episodes_only: ClassVar[str] = ""  # if set, the reason that it runs only in `utl episodes`
    uses_unlabelled: ClassVar[bool] = False  # it reads `problem.unlabelled`
    needs_text: ClassVar[bool] = True  # False: it accepts a backbone without a text encoder
    joins_encoders: ClassVar[bool] = False  # with `needs_text`: it uses all encoders of `A+B`
    # For each setting that older stored models lack, the value that reproduces their behaviour.
    earlier_settings: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An inherited `trainer` would share the parent's config keys.
        if "name" in vars(cls) and "trainer" not in vars(cls):
            cls.trainer = f"Open{cls.__name__}"

    def __init__(self, backbone: Backbone, problem: Problem, settings: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.settings = settings
        self.class_names: Sequence[str] = list(problem.class_names)
        self.notes: dict[str, Any] = {}  # written to the log and to results.json
        self.generator = create_generator("parameters", problem.shots.seed)

    @classmethod
    def build(cls, problem: Problem, settings: Any) -> Self:
        """Return an untrained model, or the finalized model of `problem.saved` if that is set."""
        backbone = problem.backbone
        cls.check_backbone(
            backbone.name, BackboneCapabilities(backbone.has_text, len(backbone.spans))
        )
        if problem.saved is None:
            notes: dict[str, Any] = {}
            initial_state = cls.fit_initial_state(problem, settings, notes)
            model = cls(backbone, replace(problem, initial_state=initial_state), settings)
            model.notes = notes | model.notes
            return model
        state_dict = cls.migrate_state_dict(problem.saved)
        model = cls(backbone, replace(problem, initial_state=state_dict), settings)
        model.load_state_dict(state_dict)
        model.finalize()
        return model

    @classmethod
    def fit_initial_state(
        cls, problem: Problem, settings: Any, notes: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Return the state dict entries that are computed from `problem` before training.

        The constructor reads them from `problem.initial_state`. This is not called for a stored
        model, which may have no support set. Entries added to `notes` go to `self.notes`.
        """
        return {}

    @classmethod
    def migrate_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return a state dict of any release with the current tensor names."""
        return state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().load_state_dict(self.migrate_state_dict(state_dict), *args, **kwargs)

    @classmethod
    def check_backbone(cls, backbone_name: str, capabilities: BackboneCapabilities) -> None:
        """Raise if the backbone lacks a required text encoder, or has an encoder that is unused."""
        if not cls.needs_text:
            return
        if not capabilities.has_text:
            raise UTLError(
                f"{cls.name} encodes the class names, but the first encoder of {backbone_name} has "
                "no text encoder. Use a backbone that has one, such as SigLIP2-B/16, or an "
                "image-only method, such as prototypes."
            )
        if capabilities.encoder_count > 1 and not cls.joins_encoders:
            raise UTLError(
                f"{cls.name} only compares images with text, so it would ignore all encoders of "
                f"{backbone_name} but the first. Use that encoder alone, or a method that uses "
                "all of them, such as utl+."
            )

    @classmethod
    def check(
        cls, settings: Any, class_names: Sequence[str], word_filter: WordFilter, backbone_name: str
    ) -> None:
        """Validate the inputs before the backbone loads. By default, names must fit a prompt."""
        if cls.needs_text and (tokenizer := find_tokenizer(backbone_name)):
            context_length = getattr(settings, "n_ctx", 0) or DEFAULT_CONTEXT_LENGTH
            for class_name in class_names:
                tokenizer.encode_class_name(class_name, context_length)

    @classmethod
    def has_training_stages(cls, backbone_name: str) -> bool:
        """Return whether the model will have stages. If not, training keys are rejected."""
        return cls.stages is not Method.stages

    @classmethod
    def supports_other_classes(cls, settings: Any) -> bool:
        """Return whether the state dict is class-independent, and so valid for other classes."""
        return False

    def stages(self) -> list[Stage]:
        """Return the stages in training order. A training-free method has none."""
        return []

    def finalize(self) -> None:
        """Fit whatever is derived from the trained parameters. The default does nothing.

        The engine calls it after the last stage (also if there is none), before an evaluation
        between epochs, and after loading a stored model. It must not change the state dict.
        """

    def head(self) -> Head | None:
        """Return the fitted model as a module of buffers, which can be saved and exported.

        A method may define `classifier` instead. `utl fit` then saves its state dict.
        """
        return None

    def classifier(self) -> Classifier:
        """Return the prediction function. The engine creates one per stream of test images."""
        head = self.head()
        if head is None:
            raise UTLError(f"The method {self.name} must define classifier() or head().")
        return head

    def get_standalone_head(self) -> Head | None:
        """Return the head if `classifier` returns it, and None for any other classifier."""
        classifier = self.classifier()
        return classifier if isinstance(classifier, Head) else None

    def held_out(self, problem: Problem, fit: Callable[[Problem], Method]) -> OutOfFoldOutput:
        """Return out-of-fold outputs for the support set. `fit` is called once per fold."""
        support_set = problem.shots
        folds = make_folds(support_set, DEFAULT_FOLD_COUNT)
        scored_folds = folds.fold_ids[folds.scored_indices]
        positions = []
        decisions = []
        for fold in scored_folds.unique().tolist():
            training_set = support_set.select_subset((folds.fold_ids != fold).nonzero()[:, 0])
            model = fit(replace(problem, shots=training_set))
            fold_positions = (scored_folds == fold).nonzero()[:, 0]
            positions.append(fold_positions)
            with torch.no_grad():
                features = support_set.features(folds.scored_indices[fold_positions])
                decisions.append(model.classifier()(features))
        order = torch.cat(positions).argsort()
        scores = {
            rule: torch.cat([decision.scores[rule] for decision in decisions])[order]
            for rule in decisions[0].scores
        }
        logits = torch.cat([decision.logits for decision in decisions])[order]
        return OutOfFoldOutput(folds, Decision(logits, scores))

    def describe_augmentation(self, configured: str) -> str:
        """Return the augmentation that training used. `configured` describes INPUT.CROPS."""
        return configured if self.stages() else "none"

    def register_initial_buffers(self, problem: Problem, *buffer_names: str) -> None:
        """Register these entries of `problem.initial_state` as buffers on the device."""
        for name in buffer_names:
            self.register_buffer(name, problem.initial_state[name].to(self.backbone.device))

    def random_parameter(self, *shape: int, std: float = INITIAL_STD) -> nn.Parameter:
        """Return a parameter on the device, drawn from N(0, std²) with `self.generator`."""
        values = std * torch.randn(shape, generator=self.generator)
        return nn.Parameter(values.to(self.backbone.device))

    def create_linear(self, in_features: int, out_features: int) -> nn.Linear:
        """Return a layer drawn with `self.generator`, at the std of PyTorch's initialization."""
        linear = nn.Linear(in_features, out_features, device="meta")
        std = (3 * in_features) ** -0.5
        linear.weight = self.random_parameter(out_features, in_features, std=std)
        linear.bias = self.random_parameter(out_features, std=std)
        return linear
