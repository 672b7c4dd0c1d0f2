"""Experiments (a configured method or an external trainer), and their runs on tasks."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from utl.common.errors import UTLError
from utl.common.files import hash_json
from utl.data.benchmarks import Benchmark
from utl.data.task import Task
from utl.encoders.backbone import Backbone
from utl.experiments.run_directory import ExperimentDirectory, build_experiment_directory
from utl.experiments.source_hashes import SourceHashes, hash_source_files, track_opened_files
from utl.methods import load_methods
from utl.methods.base import Method
from utl.training.config_keys import select_keys
from utl.training.config_values import ConfigValues
from utl.training.overrides import build_default_config, build_run_configs, parse_key_value_pairs
from utl.training.run_config import RunConfig

MAX_SWEEP_POINTS = 10_000

logger = logging.getLogger(__name__)


class TaskOptions(NamedTuple):
    """The values of the keys that select a task's known classes and unlabelled images."""

    num_known: int
    known: str
    track: str = ""
    num_unlabelled: int = 0


@dataclass(frozen=True)
class Experiment:
    """One of UTL's methods, or a user's, with its settings and source hashes."""

    run_config: RunConfig
    code: SourceHashes
    source: str  # the file or module that defines the method; empty if it is installed
    config_name: str  # part of the directory name
    title: str  # the method's name, and KEY=VALUE for each swept key
    benchmark: str

    @property
    def score_rule(self) -> str:
        return self.run_config.score_rule

    @property
    def task_options(self) -> TaskOptions:
        config = self.run_config
        return TaskOptions(config.num_known, config.known, config.track, config.num_unlabelled)

    def get_directory(
        self, output_directory: Path, task: Task, backbone: Backbone, entry_point: str
    ) -> ExperimentDirectory:
        """Return a directory that is unique to the settings, weights, code and dataset content."""
        config = self.run_config
        settings = config.get_result_settings(backbone)
        score_rule = settings.pop("TEST.SCORE")
        default_rule = build_default_config(config.method, self.benchmark).score_rule
        return build_experiment_directory(
            output_directory,
            task,
            method_name=config.method.name,
            config_name=self.config_name,
            backbone=config.backbone,
            score_rule=None if score_rule == default_rule else score_rule,
            identity=hash_json([settings, task.track, entry_point]),
            code=self.code,
        )


@dataclass(frozen=True)
class ExternalExperiment:
    """An external trainer (one that a checkout defines), with its config file and overrides."""

    name: str
    config_file: Path
    keys: ConfigValues
    code: SourceHashes
    title: str
    settings_hash: str  # a hash of its settings and weights
    backbone: str
    score_rule: str  # empty for the trainer's default rule
    task_options: TaskOptions

    def get_directory(
        self, output_directory: Path, task: Task, entry_point: str
    ) -> ExperimentDirectory:
        return build_experiment_directory(
            output_directory,
            task,
            method_name=self.name,
            config_name=self.config_file.stem,
            backbone=self.backbone,
            score_rule=self.score_rule or None,
            identity=self.settings_hash + entry_point,
            code=self.code,
        )


@dataclass(frozen=True)
class Run:
    """An experiment on one task."""

    experiment: Experiment | ExternalExperiment
    task: Task
    benchmark: Benchmark  # the source of the task
    root: str  # the absolute data root; empty for the cache directory

    @property
    def run_config(self) -> RunConfig:
        """The config of a run that is known not to be an external trainer's."""
        return cast(Experiment, self.experiment).run_config


def make_experiments(
    methods: Sequence[str],
    benchmark: str,
    pairs: Sequence[str] = (),
    config_file: Path | None = None,
    sweeps: Sequence[str] = (),
    episodic: bool = False,
    external_keys: Collection[str] = (),
    uses_plugin: bool = False,
) -> list[Experiment]:
    """Return an experiment for each `--method` value, at each sweep point that affects it.

    `pairs` are KEY VALUE arguments. `external_keys` are the keys that external trainers of the same
    command read. `uses_plugin` is True if Dassl will execute the runs.
    """
    track_opened_files()
    overrides = parse_key_value_pairs(pairs)
    method_sources = load_methods(methods, episodic)
    grid = parse_sweeps(sweeps, overrides)
    configs = build_run_configs(
        list(method_sources),
        overrides,
        config_file,
        benchmark=benchmark,
        sweep=grid,
        external_keys=external_keys,
    )
    experiments = []
    effective_keys = set(external_keys)
    for config in configs:
        method = config.method
        used_keys = config.keys.keys() - config.get_unused_keys().keys()
        effective_keys |= used_keys
        swept_values = [f"{key}={config.keys[key]}" for key in grid[0] if key in used_keys]
        experiments.append(
            Experiment(
                config,
                hash_source_files(method, include_plugin=uses_plugin),
                source=method_sources[method],
                config_name=config_file.stem if config_file else get_default_config_name(method),
                title=", ".join([method.name, *swept_values]),
                benchmark=benchmark,
            )
        )
    _log_methods_on_other_tracks(configs)
    for key in grid[0]:
        if key not in effective_keys or key in select_keys(affects_result=False):
            raise UTLError(f"{key} affects no result. Remove it from --sweep.")
    return experiments


def _log_methods_on_other_tracks(configs: Sequence[RunConfig]) -> None:
    """Log the methods that ignore `--unlabelled`, if another method of the command uses it."""
    if not any(config.unlabelled for config in configs):
        return
    tracks = {config.method.name: config.track for config in configs if not config.unlabelled}
    for method_name, track in tracks.items():
        description = "on the track test" if track else "without unlabelled images"
        logger.info("%s always runs %s.", method_name, description)


def parse_sweeps(sweeps: Sequence[str], fixed: ConfigValues) -> list[ConfigValues]:
    """Return the Cartesian product of the `--sweep KEY=V1,V2` values, none of a key in `fixed`.

    A comma inside brackets, as in (0.5,1), does not separate values.
    """
    grid: list[ConfigValues] = [{}]
    for sweep in sweeps:
        raw_key, _, raw_values = sweep.partition("=")
        key = raw_key.strip().upper()
        values = re.split(r"\s*,\s*(?![^(\[]*[)\]])", raw_values.strip())
        if not key or not all(values):
            raise UTLError(f"--sweep expects KEY=V1,V2, such as OPTIM.LR=0.1,0.2, got '{sweep}'.")
        if key in fixed or key in grid[0]:
            raise UTLError(f"{key} is set twice. List all its values in one --sweep.")
        if (point_count := len(grid) * len(values)) > MAX_SWEEP_POINTS:
            raise UTLError(
                f"--sweep allows at most {MAX_SWEEP_POINTS:,} combinations, got {point_count:,}."
            )
        grid = [point | {key: value} for point in grid for value in values]
    return grid


def get_default_config_name(method: type[Method]) -> str:
    """Return the name of a method's default config in CoOp's style, such as vit_b16_ep50."""
    first_encoder, *extra_encoders = method.default_backbone.lower().replace("/", "").split("+")
    parts = [re.sub(r"\W", "_", first_encoder)]
    parts += [re.split(r"\W", name)[0] for name in extra_encoders]
    if method.has_training_stages(method.default_backbone):
        parts.append(f"ep{method.default_optimiser.max_epoch}")
    return Path(method.config).stem or "_".join(parts)


def report_failure(title: str, error: Exception) -> str:
    """Log a failed run and return its message. An unexpected exception logs its traceback."""
    is_unexpected = not isinstance(error, UTLError)
    logger.error("%s: failed", title, exc_info=error if is_unexpected else None)
    return f"{title}: {error!r}" if is_unexpected else f"{title}: {error}"
