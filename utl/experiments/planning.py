"""Planning `utl bench`: which runs there are, where they are stored, and which can be reused."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from utl.cache.file_hashes import hash_images
from utl.common.errors import UTLError
from utl.common.files import hash_file
from utl.data.benchmarks import Benchmark
from utl.data.task import Task
from utl.data.unlabelled import with_unlabelled
from utl.experiments.backbone_cache import BackboneCache
from utl.experiments.experiment import Experiment, ExternalExperiment, Run, TaskOptions
from utl.experiments.results import (
    LOG_FILE,
    RESULTS_FILE,
    RESULTS_FORMAT,
    format_result_lines,
    format_shots,
    read_result,
    reject_newer_format,
)
from utl.experiments.run_directory import ExperimentDirectory
from utl.experiments.source_hashes import hash_task_inputs
from utl.experiments.training_session import TrainingSession


@dataclass(eq=False)
class PlannedRun:
    """A run with its location, and its state while `run_all` executes it."""

    run: Run
    title: str  # for log lines and error messages
    experiment_directory: ExperimentDirectory
    # To rescore instead of training: a finished run's directory, or an earlier run of this plan.
    rescore_source: Path | PlannedRun | None = None
    session: TrainingSession | None = None  # from the start of training until the run is saved
    failure: str | None = None

    @property
    def name(self) -> str:
        return f"split{self.run.task.split}_seed{self.run.task.seed}"

    @property
    def directory(self) -> Path:
        return self.experiment_directory.path / self.name

    @property
    def training_key(self) -> Hashable:
        """Equal for runs that train the same model, and so differ only in their score rule."""
        parent = self.experiment_directory
        return parent.method_directory, parent.name, self.name, self.run.task.fingerprint


def list_runs(
    experiments: Sequence[Experiment | ExternalExperiment],
    benchmark: Benchmark,
    root: str,
    splits: Sequence[int],
    shots: Sequence[int],
    seeds: Sequence[int],
    seed_per_split: bool = False,
) -> list[Run]:
    """Return a validated run for each experiment and task. Empty `splits` selects all splits."""
    root = root and str(Path(root).expanduser().absolute())
    labelled_tasks: dict[tuple[int, str], tuple[Benchmark, list[Task]]] = {}
    tasks_by_options: dict[TaskOptions, list[Task]] = {}
    runs = []
    for experiment in experiments:
        options = experiment.task_options
        known_classes = options.num_known, options.known
        if known_classes not in labelled_tasks:
            variant = benchmark.with_known_classes(*known_classes)
            tasks = variant.make_tasks(
                root, variant.choose_splits(splits), shots, seeds, seed_per_split
            )
            labelled_tasks[known_classes] = variant, tasks
        variant, tasks = labelled_tasks[known_classes]
        if options not in tasks_by_options:
            tasks_by_options[options] = [
                with_unlabelled(task, options.track, options.num_unlabelled) for task in tasks
            ]
        for task in tasks_by_options[options]:
            if isinstance(experiment, Experiment):
                experiment.run_config.check_task(task)
            hash_images(task.images)
            runs.append(Run(experiment, task, variant, root))
    return runs


def plan_runs(
    runs: Sequence[Run], output_directory: Path, entry_point: str, backbones: BackboneCache
) -> list[PlannedRun]:
    """Assign each run its directory. Raise if a later release has written a result there."""
    plan = []
    for number, run in enumerate(runs, start=1):
        experiment = run.experiment
        task = run.task
        if isinstance(experiment, ExternalExperiment):
            directory = experiment.get_directory(output_directory, task, entry_point)
        else:
            backbone = backbones.get_feature_extractor(experiment.run_config).backbone
            directory = experiment.get_directory(output_directory, task, backbone, entry_point)
        title = (
            f"[{number}/{len(runs)}] {experiment.title}, {format_shots(task.shots)} shots, "
            f"split {task.split}, seed {task.seed}"
        )
        planned = PlannedRun(run, title, directory)
        reject_newer_format(RESULTS_FORMAT, planned.directory / RESULTS_FILE)
        plan.append(planned)
    return plan


def find_reusable_run(planned: PlannedRun) -> Path | None:
    """Return the directory of an intact stored run with the same settings, code and inputs.

    `planned.directory` is preferred. Any other result differs in its score rule or config name,
    and needs rescoring.
    """
    equivalent_runs = planned.experiment_directory.find_runs_with_any_config_name(planned.name)
    for directory in (planned.directory, *equivalent_runs):
        with suppress(UTLError, OSError, KeyError):  # missing or damaged
            result = read_result(directory / RESULTS_FILE)
            log = (directory / LOG_FILE).read_text(encoding="utf-8", errors="replace")
            file_hashes = result["files"]
            if (
                result["inputs"] == hash_task_inputs(planned.run.task)
                and not planned.run.experiment.code.find_changed_files(result["sources"])
                and all(hash_file(directory / name) == file_hashes[name] for name in file_hashes)
                # The log has no hash, because Dassl appends to it after results.json is written.
                and "\n".join(format_result_lines(result)) in log
                and "\0" not in log
            ):
                return directory
    return None
