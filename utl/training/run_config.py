"""`RunConfig`: a method and all its settings, as one frozen value that builds and fits it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from utl import methods
from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.file_hashes import hash_images
from utl.common.files import hash_file
from utl.common.timer import read_timer
from utl.data.task import Task
from utl.data.unlabelled import TEST
from utl.encoders.backbone import Backbone
from utl.encoders.devices import disable_reduced_precision, select_device
from utl.encoders.registry import get_capabilities
from utl.encoders.runtime import check_precision
from utl.learning.batch_source import FRESH_CROPS, BatchConfig
from utl.learning.support_set import SupportSet
from utl.methods.base import Method, Problem
from utl.methods.settings import OptimiserSettings, check_ranges, require_setting
from utl.scores import POST_HOC_RULES
from utl.training.batched_runs import train
from utl.training.config_keys import Scope, get_key_fields, is_training_key, select_keys
from utl.training.config_values import (
    ConfigValues,
    get_key_prefix,
    get_setting_file,
    replace_from_config_values,
    to_config_values,
)
from utl.training.loop import TrainingState, plan_stages
from utl.training.optimizers import build_optimizer
from utl.training.rng_state import RngState
from utl.vocabulary.word_filter import WordFilter

SAMPLERS = ("RandomSampler", "SequentialSampler")


@dataclass(frozen=True)
class RunConfig:
    """Create one with `build_run_configs`. `CONFIG_KEYS` has each field's key and default."""

    method: type[Method]
    settings: Any  # an instance of `method.Settings`
    optimizer: OptimiserSettings
    backbone: str
    device: str
    precision: str
    batch_size: int
    sampler: str
    test_batch_size: int
    score_rule: str
    num_known: int  # 0: as in the dataset's splits; -1: all classes
    known: str  # "base", or a file that lists the known classes
    unlabelled: str  # "test", "train" or a directory
    num_unlabelled: int
    crops: int  # 0: the center crop; -1: fresh crops; else the number of cached crops
    crop_scale: tuple[float, float]
    checkpoint_freq: int  # in epochs; 0 saves no checkpoint during training
    # `utl bench --coop` passes these two to Dassl. Nothing else reads them.
    num_workers: int
    print_freq: int

    @cached_property
    def keys(self) -> ConfigValues:
        """All settings, by dotted key."""
        values = {key: getattr(self, field) for key, field in get_key_fields().items()}
        values |= to_config_values(self.optimizer, "OPTIM.")
        return values | to_config_values(self.settings, get_key_prefix(self.method))

    @property
    def shuffle(self) -> bool:
        return self.sampler == "RandomSampler"

    @property
    def track(self) -> str:
        """The source of the unlabelled images, or "" if there are none."""
        return TEST if self.method.transductive else self.unlabelled

    @property
    def encoding_phases(self) -> list[str]:
        """The phases that run the image encoder instead of reading the feature store."""
        return ["train"] if self.crops == FRESH_CROPS else []

    def with_keys(self, keys: Mapping[str, Any]) -> Self:
        """Return a copy with the typed values in `keys`. Keys of other methods are ignored."""
        changes = {field: keys[key] for key, field in get_key_fields().items() if key in keys}
        changes["score_rule"] = (changes.get("score_rule") or self.score_rule).lower()
        optimizer = replace_from_config_values(self.optimizer, keys, "OPTIM.")
        settings = replace_from_config_values(self.settings, keys, get_key_prefix(self.method))
        return replace(self, optimizer=optimizer, settings=settings, **changes)

    def get_unused_keys(self) -> dict[str, str]:
        """Return {key: reason} for the keys that have no effect on this run."""
        method = self.method
        reasons = {}
        score_rules = dict.fromkeys([*method.score_rules, *POST_HOC_RULES])
        if self.score_rule not in score_rules:
            reasons["TEST.SCORE"] = (
                f"the scores of {method.name} are {', '.join(score_rules)}, not {self.score_rule}"
            )

        if method.transductive and self.unlabelled.lower() != TEST:
            reasons["DATASET.UNLABELLED"] = f"{method.name} always runs on the track test"
        elif not (method.transductive or method.uses_unlabelled):
            reasons["DATASET.UNLABELLED"] = f"{method.name} does not use unlabelled images"
        if "DATASET.UNLABELLED" in reasons or self.unlabelled.lower() in ("", TEST):
            reasons["DATASET.NUM_UNLABELLED"] = "it limits only --unlabelled train or DIRECTORY"

        if not method.has_training_stages(self.backbone):
            for key in (
                *filter(is_training_key, self.keys),
                *select_keys(scope=Scope.AUGMENTATION),
            ):
                reasons[key] = f"{method.name} does not train on {self.backbone}"
        method_crops_key = f"{get_key_prefix(method)}CROPS"
        if method_crops_key in self.keys:
            reasons["INPUT.CROPS"] = f"{method.name} takes its crop count from {method_crops_key}"
            reasons.pop("INPUT.RRCROP_SCALE", None)
        elif self.crops == 0:
            reasons["INPUT.RRCROP_SCALE"] = "INPUT.CROPS is 0, so no random crop is sampled"
        return reasons

    def validate_settings(self) -> None:
        """Run the checks that need neither the data nor a loaded backbone."""
        for key in (
            "DATALOADER.TRAIN_X.BATCH_SIZE",
            "DATALOADER.TEST.BATCH_SIZE",
            "DATASET.NUM_UNLABELLED",
        ):
            require_setting(self.keys[key] > 0, key, self.keys[key], "above 0")
        frequency = self.checkpoint_freq
        require_setting(frequency >= 0, "TRAIN.CHECKPOINT_FREQ", frequency, "at least 0")
        is_sampler = self.sampler in SAMPLERS
        require_setting(
            is_sampler, "DATALOADER.TRAIN_X.SAMPLER", self.sampler, " or ".join(SAMPLERS)
        )
        expected_crops = "0 (center crop), a crop count, or -1 (fresh crops)"
        require_setting(self.crops >= FRESH_CROPS, "INPUT.CROPS", self.crops, expected_crops)
        scale = self.crop_scale
        is_interval = len(scale) == 2 and 0 < scale[0] <= scale[1] <= 1
        require_setting(
            is_interval, "INPUT.RRCROP_SCALE", scale, "(min, max) with 0 < min <= max <= 1"
        )
        self.method.check_backbone(self.backbone, get_capabilities(self.backbone))
        check_precision(self.precision, select_device(self.device))
        check_ranges(self.settings)
        check_ranges(self.optimizer, "OPTIM.")
        if self.method.has_training_stages(self.backbone):
            build_optimizer([torch.nn.Parameter(torch.zeros(1))], self.optimizer)
        self.check_class_names([], WordFilter())

    def reject_task_keys(self, context: str) -> None:
        """Reject changed keys of `Scope.TASK` in a `context` that has no benchmark task."""
        for key, default in select_keys(scope=Scope.TASK).items():
            require_setting(self.keys[key] == default, key, self.keys[key], f"unset for {context}")

    def check_class_names(self, class_names: Sequence[str], word_filter: WordFilter) -> None:
        """Run the method's `check` hook on its settings and `class_names`."""
        self.method.check(self.settings, class_names, word_filter, self.backbone)

    def check_task(self, task: Task) -> None:
        """Run the checks that need the data, but no loaded backbone."""
        self.check_class_names(task.class_names, WordFilter(task.unknown))
        hash_images(task.images)

    def load_backbone(self) -> Backbone:
        return Backbone.load(self.backbone, self.device, self.precision)

    def build_problem(self, task: Task, feature_extractor: FeatureExtractor) -> Problem:
        """Return the part of `task` that a method may see: no test label and no unknown class."""
        support_set = SupportSet(task.train, feature_extractor, task.seed)
        unlabelled_features = None
        if task.unlabelled:
            unlabelled_features = feature_extractor.get_cached_features(task.unlabelled).to(
                support_set.device
            )
        return Problem(
            task.class_names,
            support_set,
            WordFilter(task.unknown),
            unlabelled=unlabelled_features,
            batch_config=BatchConfig(self.batch_size, self.shuffle, self.crops, self.crop_scale),
        )

    def create_training_state(self, problem: Problem, seed_globals: bool = True) -> TrainingState:
        """Build a model and its optimizers.

        With `seed_globals`, the global RNGs are seeded from the problem while the method runs.
        """
        start_time = read_timer()
        seed = problem.shots.seed if seed_globals else None
        with RngState(seed, "build"):
            model = self.method.build(problem, self.settings)
        with RngState(seed, "stages"):
            trainers = plan_stages(model.stages(), self.optimizer, seed)
        return TrainingState(model, trainers, problem.batch_source, read_timer() - start_time)

    def fit(self, problem: Problem) -> Method:
        """Build and train a model, regardless of the caller's autograd and precision modes."""
        # The caller's threads share the global RNGs, and the built-in methods do not use them.
        is_builtin = self.method.__module__.startswith(f"{methods.__name__}.")
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            disable_reduced_precision(problem.shots.device),
        ):
            return train(self.create_training_state(problem, seed_globals=not is_builtin)).model

    def get_result_settings(self, backbone: Backbone) -> ConfigValues:
        """Return the JSON-compatible settings that affect a result on the loaded `backbone`.

        Files and weights are identified by their hashes. Keys of `Scope.TASK` are hashed with the
        task, and the precision is the resolved one, omitted if it is float32.
        """
        excluded_keys = {
            *select_keys(affects_result=False),
            *select_keys(scope=Scope.TASK),
            "MODEL.PRECISION",
        }
        settings = {}
        for key, value in self.keys.items():
            if key not in excluded_keys:
                settings[key] = list(value) if isinstance(value, tuple) else value
            if file := get_setting_file(key, value):
                settings[f"{key}_SHA256"] = hash_file(file)
        if backbone.precision != "float32":
            settings["MODEL.PRECISION"] = backbone.precision
        return settings | {"WEIGHTS": backbone.fingerprint}
