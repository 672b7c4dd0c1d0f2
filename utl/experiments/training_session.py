"""A run of `utl bench` from the start of its training until it is saved."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.common.files import check_writable
from utl.experiments.experiment import Run
from utl.experiments.resource_monitor import ResourceMonitor
from utl.experiments.results import LOG_FILE, RESULTS_FILE, STAGING_PREFIX, Result
from utl.experiments.run_writer import describe_bench_run, evaluate_and_save_run
from utl.experiments.training_checkpoint import (
    CHECKPOINT_FILE,
    CheckpointWriter,
    TrainingCheckpoint,
    read_checkpoint,
)
from utl.experiments.training_log import (
    TENSORBOARD_DIRECTORY,
    LogWriter,
    ScalarWriter,
    format_training_log,
)
from utl.training.loop import TrainingState

logger = logging.getLogger(__name__)


def get_work_directory(run_directory: Path) -> Path:
    """Return where a run in training writes. A finished run is kept until it is replaced."""
    is_finished = (run_directory / RESULTS_FILE).exists()
    return run_directory / STAGING_PREFIX if is_finished else run_directory


class TrainingSession:
    """Resumes `run` from its checkpoint, attaches the hooks that record it, and saves it."""

    def __init__(
        self, run: Run, directory: Path, feature_extractor: FeatureExtractor, force: bool
    ) -> None:
        """With `force`, an existing checkpoint is deleted."""
        check_writable(directory / RESULTS_FILE)
        self._run = run
        self._directory = directory
        self._feature_extractor = feature_extractor
        self._work_directory = get_work_directory(directory)
        self._checkpoint_path = self._work_directory / CHECKPOINT_FILE
        self._checkpoint: TrainingCheckpoint | None = None
        if not force:
            device = feature_extractor.backbone.device
            self._checkpoint = read_checkpoint(self._checkpoint_path, run, device)
        if not self._checkpoint:
            self._checkpoint_path.unlink(missing_ok=True)
        self._monitor: ResourceMonitor | None = None
        self._open_files = ExitStack()

    @property
    def _earlier_sources(self) -> Mapping[str, str]:
        """The files that user code read before the interruption, and may not read again."""
        sources = self._checkpoint.sources if self._checkpoint else {}
        code_hashes = set(self._run.experiment.code.file_hashes.values())  # the code may have moved
        return {path: value for path, value in sources.items() if value not in code_hashes}

    def start_training(self) -> TrainingState:
        """Return a new state, at the checkpoint that existed when this session was created.

        A run whose batch has failed starts again from there. Later checkpoints are not used, as
        their epochs depend on timing, and another run's NaN may have reached them.
        """
        self.close()
        config = self._run.run_config
        problem = config.build_problem(self._run.task, self._feature_extractor)
        problem.batch_source.prepare()
        self._monitor = ResourceMonitor(problem.shots.device, config.encoding_phases)
        state = config.create_training_state(problem)
        if self._checkpoint:
            try:
                state.load_state_dict(self._checkpoint.load_state_dict())
            except UTLError as error:
                logger.info("Not resuming from %s. %s", self._checkpoint_path, error)
                self._checkpoint = None
            else:
                logger.info("Resuming after epoch %d of %d", len(state.epochs), state.epoch_count)
                self._monitor.resume_from_checkpoint(self._checkpoint.cost)
                state.seconds = 0  # the checkpoint's time includes building the model
        self._attach_hooks(state, self._monitor)
        return state

    def _attach_hooks(self, state: TrainingState, monitor: ResourceMonitor) -> None:
        run = self._run
        lines = format_training_log(describe_bench_run(run, state.model), run.task, state)
        log = LogWriter(self._work_directory / LOG_FILE, lines, state.epoch_count)
        state.hooks.append(self._open_files.enter_context(closing(log)))
        if state.epoch_count and find_spec("tensorboard"):
            scalars = ScalarWriter(self._work_directory / TENSORBOARD_DIRECTORY, state.epochs)
            state.hooks.append(self._open_files.enter_context(closing(scalars)))
        state.hooks.append(
            CheckpointWriter(self._checkpoint_path, run, monitor, self._earlier_sources)
        )

    def save_run(self, state: TrainingState) -> Result:
        """Evaluate the trained `state`, write the run's files, and delete the checkpoint."""
        assert self._monitor is not None
        self._open_files.close()
        result = evaluate_and_save_run(
            self._run, state, self._monitor, self._directory, self._earlier_sources
        )
        scalar_directory = self._work_directory / TENSORBOARD_DIRECTORY
        if self._work_directory != self._directory:
            shutil.rmtree(self._directory / TENSORBOARD_DIRECTORY, ignore_errors=True)
            if scalar_directory.exists():
                scalar_directory.replace(self._directory / TENSORBOARD_DIRECTORY)
        shutil.rmtree(self._directory / STAGING_PREFIX, ignore_errors=True)
        # A kill during a save leaves the temporary file of `write_atomically`.
        for path in (self._directory / CHECKPOINT_FILE, *self._directory.glob(".*.partial")):
            path.unlink(missing_ok=True)
        return result

    def close(self) -> None:
        self._open_files.close()
        self._monitor = None  # its sampling thread stops with the last reference
