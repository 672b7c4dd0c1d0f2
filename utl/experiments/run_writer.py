"""Evaluating a trained run of `utl bench`, and writing its files atomically."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from utl.common.files import write_atomically
from utl.common.serialization import FileFormat
from utl.data.task import Task
from utl.experiments import results
from utl.experiments.experiment import Run
from utl.experiments.inference_loop import InferenceLoop
from utl.experiments.metric_breakdown import compute_metric_breakdown
from utl.experiments.predictions import Predictions
from utl.experiments.resource_monitor import ResourceMonitor
from utl.experiments.results import LOG_FILE, RESULTS_FILE, STAGING_PREFIX, Result, RunInfo
from utl.experiments.training_log import encode_log_lines, format_training_log
from utl.methods.base import Method
from utl.training.loop import TrainingState

RUN_MODEL_FORMAT = FileFormat("run models")
MODEL_FILE = "model.safetensors"
END_OF_TRAINING = "Finish training"  # CoOp's parse_test_res.py reads the log from this line on


def describe_bench_run(run: Run, model: Method) -> RunInfo:
    return results.describe_run(
        run.run_config, model, run.task, "bench", run.experiment.code, run.benchmark.base_name
    )


def evaluate_and_save_run(
    run: Run,
    training: TrainingState,
    monitor: ResourceMonitor,
    directory: Path,
    earlier_sources: Mapping[str, str],
) -> Result:
    """Evaluate a trained model on the test images, and write the run's files to `directory`.

    `earlier_sources` are the source hashes of the checkpoint that the run resumed from, if any.
    """
    task = run.task
    config = run.run_config
    model = training.model
    monitor.record_training(training)

    feature_extractor = training.batch_source.support_set.feature_extractor
    loop = InferenceLoop(model, task, feature_extractor, config.test_batch_size)
    predictions = loop.collect_predictions(monitor.time_phase("test")(loop.classify_batch))
    # Before the distance scores, which do not count.
    cost = monitor.get_cost(len(predictions.labels))
    predictions.add_scores(loop.compute_distance_scores())
    predictions = predictions.to_task_order(loop.streams)

    info = describe_bench_run(run, model)
    info = replace(info, sources={**earlier_sources, **info.sources})
    ground_truth = results.get_ground_truth(task)
    result = results.make_result(info, results.describe_task(task), predictions, ground_truth)
    result["cost"] = cost

    metadata = {name: result[name] for name in ("method", "classes", "settings")}
    metadata["data"] = _describe_data_source(run)
    log_lines = format_training_log(info, task, training)
    if cost["train_seconds"] is not None:
        log_lines.append(f"Trained in {cost['train_seconds']:.1f} s")
    with _stage_files(directory) as staging_directory:
        model_path = staging_directory / MODEL_FILE
        RUN_MODEL_FORMAT.write_tensors(model_path, model.state_dict(), metadata)
        _write_log_and_result(staging_directory, result, predictions, task, log_lines, [model_path])
    return result


def rescore_run(run: Run, source_directory: Path, directory: Path) -> None:
    """Copy the finished run in `source_directory`, with the primary metrics of `run`'s rule."""
    result = results.read_result(source_directory / RESULTS_FILE)
    stored_scores = results.SCORES_FORMAT.read_json(source_directory / results.SCORES_FILE)
    predictions = Predictions.from_dict(stored_scores)
    rule = predictions.resolve_score_rule(run.experiment.score_rule)
    result |= compute_metric_breakdown(predictions, rule, results.get_ground_truth(run.task))
    result |= result["by_score"][rule]
    result |= {"score": rule, "shots": results.format_shots(run.task.shots)}
    if "TEST.SCORE" in result["settings"]:
        result["settings"]["TEST.SCORE"] = rule
    log_lines = [f"Scored by {rule}, from the predictions in {source_directory}"]
    with _stage_files(directory) as staging_directory:
        files = []
        for name in result["files"].keys() - {results.SCORES_FILE}:
            write_atomically(staging_directory / name, (source_directory / name).read_bytes())
            files.append(staging_directory / name)
        _write_log_and_result(staging_directory, result, predictions, run.task, log_lines, files)


def _describe_data_source(run: Run) -> dict[str, Any]:
    """Return the arguments from which `find_task` rebuilds the run's task."""
    benchmark = run.benchmark
    return {
        "dataset": str(benchmark.directory or benchmark.base_name),
        "root": run.root,
        "names": benchmark.names_file and str(benchmark.names_file),
        "num_known": 0 if benchmark.known else benchmark.num_known,
        "known": benchmark.known,
        "outliers": list(map(str, benchmark.outliers)),
    }


def _write_log_and_result(
    directory: Path,
    result: Result,
    predictions: Predictions,
    task: Task,
    log_lines: list[str],
    files: list[Path],
) -> None:
    lines = [*log_lines, END_OF_TRAINING, *results.format_result_lines(result)]
    write_atomically(directory / LOG_FILE, encode_log_lines(lines))
    results.write_result(directory, result, predictions, task, files)


@contextmanager
def _stage_files(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files replace those of `directory` if the block succeeds."""
    staging_directory = directory / f"{STAGING_PREFIX}-{uuid.uuid4().hex[:8]}"
    try:
        yield staging_directory
        commit_staging_directory(staging_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def commit_staging_directory(staging_directory: Path) -> None:
    """Move the staged files into the parent directory, results.json last.

    Renaming needs no free space, so it also succeeds on a full disk.
    """
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == RESULTS_FILE):
        destination = staging_directory.parent / path.name
        shutil.rmtree(destination, ignore_errors=True)  # `replace` cannot overwrite a directory
        path.replace(destination)
    staging_directory.rmdir()
