"""Running methods on episodes, and resuming from the stored metrics of finished episodes."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.common.files import check_writable, hash_json
from utl.common.progress import track_progress
from utl.common.serialization import FileFormat
from utl.data.task import Task
from utl.experiments.backbone_cache import BackboneCache
from utl.experiments.episodes.sampling import EpisodeSampler
from utl.experiments.episodes.summary import build_row, build_table
from utl.experiments.experiment import Experiment, report_failure
from utl.experiments.inference_loop import predict_task
from utl.experiments.metric_breakdown import MetricValues, compute_metrics
from utl.experiments.results import reject_newer_format
from utl.experiments.source_hashes import SourceHashes, hash_task_inputs
from utl.experiments.tables.metric_columns import METRIC_TITLES
from utl.experiments.tables.table import Table
from utl.methods.base import Method
from utl.methods.meta_learning import BaseProblem, MetaLearner
from utl.training.batched_runs import train, train_batched_runs
from utl.training.run_config import RunConfig
from utl.vocabulary.word_filter import WordFilter

EPISODES_FORMAT = FileFormat("episodes")
EPISODES_FILE = "episodes.json"
SAVE_INTERVAL_SECONDS = 5  # each save rewrites the file, which is too slow after every episode


def run_episodes(
    experiments: Sequence[Experiment],
    sampler: EpisodeSampler,
    episode_count: int,
    output_directory: Path,
    force: bool,
) -> tuple[Table | None, list[str]]:
    """Return the table of the experiments that succeeded, and a message for each that failed."""
    tasks = [sampler.sample_task(index) for index in range(episode_count)]
    class_names = sorted({name for task in tasks for name in task.class_names})
    word_filter = WordFilter({category for task in tasks for category in task.unknown})
    for experiment in experiments:
        experiment.run_config.reject_task_keys("episodes")
        experiment.run_config.check_class_names(class_names, word_filter)
    base_task = sampler.build_base_task() if any(map(is_meta_trained, experiments)) else None
    check_writable(output_directory / EPISODES_FILE)

    backbones = BackboneCache()
    rows = []
    failures = []
    for experiment in experiments:
        feature_extractor = backbones.get_feature_extractor(experiment.run_config)
        backbone = feature_extractor.backbone
        directory = experiment.get_directory(output_directory, tasks[0], backbone, "episodes")
        path = directory.path / f"seed{sampler.seed}" / EPISODES_FILE
        method_base_task = base_task if is_meta_trained(experiment) else None
        try:
            metrics = _evaluate_episodes(
                experiment, tasks, method_base_task, feature_extractor, path, force
            )
            rows.append(build_row(experiment.run_config, backbone, sampler.dataset, metrics))
        except Exception as error:
            failures.append(report_failure(f"{experiment.title}, {sampler.shots} shots", error))
    return build_table(sampler, rows) if rows else None, failures


def is_meta_trained(experiment: Experiment) -> bool:
    return issubclass(experiment.run_config.method, MetaLearner)


def _evaluate_episodes(
    experiment: Experiment,
    tasks: Sequence[Task],
    base_task: Task | None,
    feature_extractor: FeatureExtractor,
    path: Path,
    force: bool,
) -> list[MetricValues]:
    """Return the metrics of each task: read from `path`, or computed and added to it."""
    config = experiment.run_config
    keys = list(map(hash_task_inputs, tasks))
    if base_task:
        base_hash = hash_task_inputs(base_task)
        keys = [hash_json([key, base_hash]) for key in keys]
    stored_metrics, _ = _read_episodes(path, experiment.code)
    pending = {
        key: task
        for key, task in zip(keys, tasks, strict=True)
        if force or key not in stored_metrics
    }
    if not pending:
        return [stored_metrics[key] for key in keys]

    metadata = {
        "dataset": tasks[0].dataset,
        "shots": tasks[0].shots,
        "method": config.method.name,
        "settings": config.get_result_settings(feature_extractor.backbone),
        "code": experiment.code.hash,
    }
    check_writable(path)
    feature_extractor.populate_cache(
        [sample.image for task in pending.values() for sample in task.test]
    )
    models = _fit_models(config, pending, base_task, feature_extractor)
    new_metrics: dict[str, MetricValues] = {}
    last_save_time = time.monotonic()
    try:
        for key, model in track_progress(models, config.method.name, len(pending), "episode"):
            predictions = predict_task(
                model, pending[key], feature_extractor, config.test_batch_size, config.score_rule
            )
            new_metrics[key] = compute_metrics(predictions, config.score_rule)
            if time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                _save_episodes(path, experiment.code, metadata, new_metrics)
                last_save_time = time.monotonic()
    finally:  # also on KeyboardInterrupt
        _save_episodes(path, experiment.code, metadata, new_metrics)
    return [new_metrics.get(key) or stored_metrics[key] for key in keys]


def _read_episodes(
    path: Path, code: SourceHashes
) -> tuple[dict[str, MetricValues], dict[str, str]]:
    """Return the complete episodes in `path` and its source hashes; none if `code` has changed."""
    reject_newer_format(EPISODES_FORMAT, path)
    with suppress(UTLError, KeyError, AttributeError):  # missing or damaged episodes are rerun
        content = EPISODES_FORMAT.read_json(path)
        if not code.find_changed_files(content["sources"]):
            episodes = {
                key: metrics
                for key, metrics in content["episodes"].items()
                if all(isinstance(metrics.get(name), float) for name in METRIC_TITLES)
            }
            return episodes, content["sources"]
    return {}, {}


def _save_episodes(
    path: Path,
    code: SourceHashes,
    metadata: Mapping[str, Any],
    new_metrics: dict[str, MetricValues],
) -> None:
    """Merge `new_metrics` into `path`, to which another process may have added episodes."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        stored_metrics, sources = _read_episodes(path, code)
        content = {
            "sources": sources | code.collect_hashes(),
            "episodes": stored_metrics | new_metrics,
        }
        EPISODES_FORMAT.write_json(path, {**metadata, **content})


def _fit_models(
    config: RunConfig,
    tasks: Mapping[str, Task],
    base_task: Task | None,
    feature_extractor: FeatureExtractor,
) -> Iterator[tuple[str, Method]]:
    """Yield (key, model) for each task, in order of completion.

    A meta-learner trains once, on `base_task`, and is then adapted to each task.
    """
    if base_task:
        problem = config.build_problem(base_task, feature_extractor)
        base_problem = BaseProblem(**vars(problem), support_size=base_task.shots)
        learner = cast(MetaLearner, train(config.create_training_state(base_problem)).model)
        for key, task in tasks.items():
            yield key, learner.bind_episode(config.build_problem(task, feature_extractor))
        return
    for key, outcome in train_batched_runs(
        tasks,
        lambda key: config.create_training_state(
            config.build_problem(tasks[key], feature_extractor)
        ),
    ):
        if isinstance(outcome, Exception):
            raise outcome
        yield key, outcome.model
