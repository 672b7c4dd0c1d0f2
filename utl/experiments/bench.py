"""Executing the runs of `utl bench`: reuse, train or rescore each one."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from utl.common.distributed import get_rank_and_world_size, shard_by_rank
from utl.common.errors import UTLError
from utl.common.files import check_writable
from utl.experiments.backbone_cache import BackboneCache
from utl.experiments.experiment import Run, report_failure
from utl.experiments.planning import PlannedRun, find_reusable_run, plan_runs
from utl.experiments.results import RESULTS_FILE, Result, read_result
from utl.experiments.run_writer import commit_staging_directory, rescore_run
from utl.experiments.source_hashes import describe_changes, hash_task_inputs
from utl.experiments.training_session import TrainingSession, get_work_directory
from utl.training.batched_runs import train_batched_runs
from utl.training.loop import TrainingState

METRICS_FORMAT = "accuracy {accuracy:.2f}, AUROC {auroc:.2f}, OSCR {oscr:.2f}"

logger = logging.getLogger(__name__)


class Launcher(NamedTuple):
    """Executes runs in a subprocess, for `--coop`."""

    code: str  # a hash of the checkout's code that every run executes
    run: Callable[[Run, Path], None]  # writes the run's files to the directory


def run_all(
    runs: Sequence[Run],
    output_directory: Path,
    launcher: Launcher | None = None,
    force: bool = False,
) -> tuple[list[Result], list[str]]:
    """Execute the runs that cannot be reused (all, with `force`), in this process or by `launcher`.

    Return the results, and a message for each failed run. Under torchrun, execute this rank's
    shard, and return no results while another rank's shard is unfinished.
    """
    check_writable(output_directory / RESULTS_FILE)
    backbones = BackboneCache()
    entry_point = f"plugin {launcher.code}" if launcher else "bench"
    plan = plan_runs(runs, output_directory, entry_point, backbones)

    pending = _select_runs_to_train(shard_by_rank(plan), force)
    if launcher:
        for planned in pending:
            with _record_failure(planned):
                _launch_run(planned, launcher, force)
    else:
        _train_runs(pending, backbones, force)
    for planned in plan:
        with _record_failure(planned):
            _rescore_from_source(planned)

    failures = [planned.failure for planned in plan if planned.failure]
    successful = [planned for planned in plan if not planned.failure]
    _, world_size = get_rank_and_world_size()
    if world_size > 1 and any(
        find_reusable_run(planned) != planned.directory for planned in successful
    ):
        return [], failures
    return [read_result(planned.directory / RESULTS_FILE) for planned in successful], failures


def _select_runs_to_train(plan: Sequence[PlannedRun], force: bool) -> list[PlannedRun]:
    """Return the runs that need training, and set `rescore_source` of those that need rescoring."""
    pending: dict[Hashable, PlannedRun] = {}
    for planned in plan:
        reusable_directory = None if force else find_reusable_run(planned)
        if reusable_directory == planned.directory:
            logger.info("%s: already done, in %s", planned.title, planned.directory)
        elif source := reusable_directory or pending.get(planned.training_key):
            planned.rescore_source = source
        else:
            pending[planned.training_key] = planned
    return list(pending.values())


def _train_runs(pending: Sequence[PlannedRun], backbones: BackboneCache, force: bool) -> None:
    # Encode first, so that an unreadable image stops the command before any training.
    for planned in pending:
        backbones.get_feature_extractor(planned.run.run_config).populate_cache(
            planned.run.task.images
        )
    # Methods share no batch and no built tower, so that the cost of each is measured alone.
    for _, group in groupby(pending, lambda planned: planned.run.run_config.method):
        method_runs = list(group)
        backbones.reset_for(planned.run.run_config for planned in method_runs)
        try:
            for planned, outcome in train_batched_runs(
                method_runs, partial(_start_training, backbones, force)
            ):
                with _record_failure(planned):
                    _finish_training(planned, outcome)
                del outcome  # free the model before the next run's memory is measured
        finally:
            for planned in method_runs:
                _close_session(planned)


def _start_training(backbones: BackboneCache, force: bool, planned: PlannedRun) -> TrainingState:
    _log_start(planned)
    if not planned.session:  # it exists if the run restarts after its batch has failed
        feature_extractor = backbones.get_feature_extractor(planned.run.run_config)
        planned.session = TrainingSession(planned.run, planned.directory, feature_extractor, force)
    return planned.session.start_training()


def _finish_training(planned: PlannedRun, outcome: TrainingState | Exception) -> None:
    try:
        if isinstance(outcome, Exception):
            raise outcome
        assert planned.session is not None
        result = planned.session.save_run(outcome)
    finally:
        _close_session(planned)
    logger.info("%s: %s", planned.title, METRICS_FORMAT.format_map(result))


def _close_session(planned: PlannedRun) -> None:
    if planned.session:
        planned.session.close()
        planned.session = None


def _launch_run(planned: PlannedRun, launcher: Launcher, force: bool) -> None:
    """An interrupted run resumes. A finished run is kept until its replacement is complete."""
    check_writable(planned.directory / RESULTS_FILE)
    _log_start(planned)
    directory = get_work_directory(planned.directory)
    if force:
        shutil.rmtree(directory, ignore_errors=True)
    launcher.run(planned.run, directory)
    if read_result(directory / RESULTS_FILE)["inputs"] != hash_task_inputs(planned.run.task):
        raise UTLError(
            "The run used other images than planned. Remove the DATASET keys from its config file."
        )
    if directory != planned.directory:
        commit_staging_directory(directory)


def _rescore_from_source(planned: PlannedRun) -> None:
    source = planned.rescore_source
    if source is None:
        return
    if isinstance(source, PlannedRun):
        if source.failure:
            raise UTLError(f"It needs the predictions of the failed run in {source.directory}.")
        source = source.directory
    rescore_run(planned.run, source, planned.directory)
    logger.info("%s: rescored from the predictions in %s", planned.title, source)


@contextmanager
def _record_failure(planned: PlannedRun) -> Iterator[None]:
    """Store an exception as `planned.failure`, so that the remaining runs continue."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__, OSError):  # such as a full disk, which fails every run
            raise
        planned.failure = report_failure(planned.title, error)


def _log_start(planned: PlannedRun) -> None:
    """Log the start of a run, with the source files that changed since its latest result."""
    earlier_runs = planned.experiment_directory.find_runs_with_any_code(planned.name)
    result_paths = filter(Path.exists, (directory / RESULTS_FILE for directory in earlier_runs))
    reason = ""
    with suppress(ValueError, KeyError, OSError, UTLError):  # no earlier result, or a damaged one
        latest_result = read_result(max(result_paths, key=os.path.getmtime))
        if changed_files := planned.run.experiment.code.find_changed_files(
            latest_result["sources"]
        ):
            reason = f" again, as {describe_changes(changed_files)}"
    logger.info("%s: running%s, in %s", planned.title, reason, planned.directory)
