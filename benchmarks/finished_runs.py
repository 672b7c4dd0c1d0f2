"""Load finished runs and tabulate metrics, for the scripts that rescore their models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.data.benchmarks import get_benchmark
from utl.data.task import Task, make_task
from utl.encoders.backbone import Backbone
from utl.experiments.results import RESULTS_FILE, read_result
from utl.experiments.run_writer import MODEL_FILE, RUN_MODEL_FORMAT
from utl.experiments.tables.groups import group_runs
from utl.learning.support_set import SupportSet
from utl.methods.base import Method, Problem
from utl.vocabulary.word_filter import WordFilter


def load_finished_runs(
    output_directory: Path, method: type[Method], shots: int, root: str
) -> Iterator[tuple[Task, Problem, dict[str, Any]]]:
    """Yield the task, the problem with the saved state, and the settings of each run of seed 1."""
    paths = sorted(
        output_directory.glob(f"*/{method.name}/*_{shots}shots/*/*_seed1/{RESULTS_FILE}")
    )
    runs = list(map(read_result, paths))
    if not runs:
        raise UTLError(
            f"Expected {method.name} runs with --shots {shots} and seed 1 "
            f"under {output_directory}, found none."
        )
    if len(group_runs(runs)) > len({run["dataset"] for run in runs}):
        raise UTLError(
            f"The {method.name} runs of one data set under {output_directory} differ in their "
            "settings, and cannot be averaged. Pass a directory with one configuration."
        )
    load_extractor = cache(
        lambda name, precision: FeatureExtractor(Backbone.load(name, "auto", precision))
    )
    read_dataset = cache(lambda name: get_benchmark(name).read_dataset(root))
    for path, run in zip(paths, runs, strict=True):
        name = run["dataset"]
        split = get_benchmark(name).splits[run["split"]]
        classes = split["known"], split.get("unknown")
        task = make_task(
            name, read_dataset(name), *classes, split=run["split"], shots=shots, seed=1
        )
        if task.fingerprint != run["fingerprint"]:
            raise UTLError(f"{path} was run on other images than those in {root}. Fix --root.")
        settings = run["settings"]
        state_dict = RUN_MODEL_FORMAT.read_tensors(path.with_name(MODEL_FILE))[0]
        extractor = load_extractor(
            settings["MODEL.BACKBONE.NAME"], settings.get("MODEL.PRECISION", "float32")
        )
        support_set = SupportSet(task.train, extractor, task.seed)
        yield (
            task,
            Problem(task.class_names, support_set, WordFilter(task.unknown), state_dict),
            settings,
        )


class MetricTable:
    """The mean AUROC and OSCR of each variant on each data set."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[str, list[dict[str, float]]]] = {}

    def add_run(self, variant: str, dataset: str, metrics: dict[str, float]) -> None:
        self._runs.setdefault(variant, defaultdict(list))[dataset].append(metrics)

    def format_markdown(self) -> str:
        def format_cell(runs: list[dict[str, float]]) -> str:
            return " / ".join(
                f"{fmean(run[metric] for run in runs):.2f}" for metric in ("auroc", "oscr")
            )

        rows = [
            {
                "AUROC / OSCR": variant,
                **{name: format_cell(runs) for name, runs in by_dataset.items()},
            }
            for variant, by_dataset in self._runs.items()
        ]
        return tabulate(rows, "keys", "github")
