"""Grouping of runs into table rows, and detection of the runs that a row lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import pandas as pd

from utl.common.files import hash_json
from utl.data.benchmarks import BENCHMARKS
from utl.experiments.results import Result
from utl.experiments.tables import row_labels
from utl.experiments.tables.published import TEST_SET_SIZES
from utl.experiments.tables.table import Row
from utl.metrics import METRICS

# Column title -> key in results.json.
RESULT_KEYS = {"Data set": "dataset", "Shots": "shots", "Backbone": "backbone", "Run by": "door"}
VARIANT_KEY = "variant"  # of the label term that numbers the repeats of a run


@dataclass(frozen=True)
class RunGroup:
    """The runs of one table row. They differ only in split and seed."""

    first_run: Result  # the source of the values that all runs share
    runs: list[Result]
    terms: dict[str, str]  # the parts of the row label by config key, starting with "method"
    dataset_splits: set[int]  # all splits of the data set, whether or not they were run
    position: int = 0  # the index of the --row option that selected the group

    @cached_property
    def data_hash(self) -> str:
        """A hash that two groups share only if their classes, shots and test images are equal."""
        if any(run["fingerprint"] is None for run in self.runs):
            return f"unchecked {hash_json(self.runs, 4)}"
        tasks = sorted((run["fingerprint"], run["dataset"], run["shots"]) for run in self.runs)
        return hash_json(tasks, 6)

    @property
    def track(self) -> tuple[str, ...]:
        """Empty on the default track. Only groups with equal tracks are ranked together."""
        track = row_labels.get_track(self.first_run)
        if pool_hash := self.first_run["settings"].get(row_labels.UNLABELLED_HASH_KEY):
            track.append(pool_hash)
        return tuple(track)

    @property
    def partial_coverage(self) -> str:
        """The splits and test images that the group covers, or "" if it covers all of them."""
        run = self.first_run
        parts = []
        splits = sorted({run["split"] for run in self.runs})
        if len(splits) < len(self.dataset_splits):
            parts.append(f"{len(splits)} of {len(self.dataset_splits)} splits {splits}")
        test_set_size = TEST_SET_SIZES.get(run["dataset"], 0)
        # Unlike "test_images", the per-class counts exclude outlier sets.
        image_count = sum(entry["images"] for entry in run.get("by_class", {}).values())
        image_count = image_count or run.get("test_images", test_set_size)
        if image_count < test_set_size:
            parts.append(f"{image_count} of {test_set_size} test images")
        return " and ".join(parts)

    def format_label(self, *excluded_keys: str) -> str:
        return ", ".join(term for key, term in self.terms.items() if key not in excluded_keys)

    def describe_row(self) -> Row:
        """Return the text columns that any table may show for this group."""
        row: Row = {title: str(self.first_run[key]) for title, key in RESULT_KEYS.items()}
        return row | {
            "Method": self.format_label(),
            "Settings": self.format_label("method", row_labels.BACKBONE_KEY, row_labels.RUNNER_KEY),
            "Score": self.first_run["score"].upper(),
            "Runs": str(len(self.runs)),
            "Data": self.data_hash,
            "Partial": self.partial_coverage,
        }


def group_runs(results: Iterable[Result]) -> list[RunGroup]:
    """Group `results` by configuration, and return the groups in table order.

    Exact repeats of a run count once. A repeat with other data or metrics starts a new group,
    labelled `variant=N`.
    """
    results = list(results)
    records = []
    for run, setting_terms in zip(results, row_labels.build_label_terms(results), strict=True):
        setting_terms.pop(row_labels.UNLABELLED_KEY, None)  # the method's name includes it
        terms = {"method": row_labels.format_method_name(run)} | setting_terms
        config = hash_json([run["dataset"], run["shots"], terms, row_labels.flatten_config(run)])
        outcome = hash_json([run["fingerprint"], *(round(run[metric], 2) for metric in METRICS)])
        records.append((config, run["split"], run["seed"], outcome, terms, run))
    runs = pd.DataFrame(records, columns=["config", "split", "seed", "outcome", "terms", "result"])
    runs = runs.drop_duplicates(["config", "split", "seed", "outcome"])
    runs["variant"] = runs.groupby(["config", "split", "seed"]).cumcount() + 1

    dataset_splits = _collect_dataset_splits(results)
    groups = []
    for (_, variant), members in runs.groupby(["config", "variant"], sort=False):
        terms = members["terms"].iloc[0]
        if variant > 1:
            terms[VARIANT_KEY] = f"variant={variant}"
        first_run = members["result"].iloc[0]
        splits = dataset_splits[first_run["dataset"]]
        groups.append(RunGroup(first_run, members["result"].tolist(), terms, splits))
    methods = list(dict.fromkeys(run["method"] for run in results))
    return sorted(groups, key=lambda group: _get_row_order(group, methods))


def _collect_dataset_splits(results: Sequence[Result]) -> dict[str, set[int]]:
    """Return each data set's splits: those that it defines, and any other that was run."""
    splits = defaultdict(set)
    for run in results:
        splits[run["dataset"]].update([run["split"], *range(run.get("split_count") or 0)])
    for dataset in splits.keys() & BENCHMARKS.keys():
        splits[dataset].update(BENCHMARKS[dataset].choose_splits())
    return splits


def _get_row_order(group: RunGroup, methods: Sequence[str]) -> tuple[object, ...]:
    run = group.first_run
    return (
        run["dataset"],
        get_sort_key(run["shots"]),
        group.track,
        -len(group.runs),
        methods.index(run["method"]),
        run["backbone"],
        [get_sort_key(value) for _, value in sorted(run["settings"].items())],
    )


def get_sort_key(value: object) -> tuple[int, float, str]:
    """Return a key that sorts numbers by value, and then all other types by their text."""
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def format_shot_count(shots: int | str) -> str:
    return "1 shot" if shots == 1 else f"{shots} shots"


def list_missing_runs(groups: Sequence[RunGroup]) -> list[str]:
    """Return lines that name the missing runs of each task, a data set at one shot count.

    A run is missing if another row of the task has its split and seed. A split is missing if a
    row has no run on it. Splits need not share their seeds.
    """
    by_task: dict[str, list[RunGroup]] = defaultdict(list)
    for group in groups:
        run = group.first_run
        by_task[f"{run['dataset']}, {format_shot_count(run['shots'])}"].append(group)
    methods = {group.first_run["method"] for group in groups}
    lines = []
    for task, task_groups in by_task.items():
        expected_runs = {(run["seed"], run["split"]) for group in task_groups for run in group.runs}
        for group in task_groups:
            for description in _describe_missing_runs(group, expected_runs):
                lines.append(f"Missing: {group.format_label()} on {task}: {description}.")
        if missing_methods := methods - {group.first_run["method"] for group in task_groups}:
            lines.append(f"Missing: {', '.join(sorted(missing_methods))} on {task}: every run.")
    return lines


def _describe_missing_runs(group: RunGroup, expected_runs: set[tuple[int, int]]) -> list[str]:
    """Describe the (seed, split) in `expected_runs` that `group` lacks, and the unrun splits."""
    missing_runs = expected_runs - {(run["seed"], run["split"]) for run in group.runs}
    descriptions = []
    for seed, runs in groupby(sorted(missing_runs), key=itemgetter(0)):
        descriptions.append(f"split {', '.join(str(split) for _, split in runs)} of seed {seed}")
    if missing_splits := group.dataset_splits - {split for _, split in expected_runs}:
        descriptions.append(f"split {', '.join(map(str, sorted(missing_splits)))}")
    return descriptions
