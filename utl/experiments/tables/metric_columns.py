"""The metric columns of tables and plots: their values in a run, and their definitions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from utl import metrics
from utl.data.openood import OPENOOD_READERS
from utl.experiments.results import Result

# The metrics of an episode, and of a table without --metric.
METRIC_TITLES = metrics.METRIC_TITLES | {"aupr": "AUPR"}
OPENOOD_FPR95 = "fpr95_unknown_positive"
ALL_METRIC_TITLES = METRIC_TITLES | {OPENOOD_FPR95: "FPR95 (OpenOOD)"}
METRIC_DEFINITIONS = {
    "accuracy": "Accuracy: closed-set top-1 accuracy on the known classes.",
    "auroc": "AUROC: area under the ROC curve of known against unknown images.",
    "oscr": "OSCR: area under the curve of correct classification rate against FPR.",
    "fpr95": "FPR95: FPR at 95% TPR, with known images as positives; lower is better.",
    "aupr": "AUPR: average precision, with known images as positives.",
    OPENOOD_FPR95: (
        "FPR95 (OpenOOD): FPR at 95% TPR, with unknown images as positives; lower is better."
    ),
}
SCORE_DEFINITIONS = {
    "MSP": "the maximum softmax probability",
    "MLS": "the maximum logit",
    "ENERGY": "the logsumexp of the logits",
    "KNN": "the cosine similarity to the nearest support image",
    "MAHALANOBIS": "the negative Mahalanobis distance to the nearest class mean",
    "SUM": "the maximum class-wise weighted sum of the ensemble's scorers",
    "UNSTRUCK": "SUM without excluding the unknown classes from the negative words",
}
STD_NOTE = "Percentages: mean ± standard deviation over splits (with one split, over seeds)."
OUTLIER_METRICS = ("auroc", "fpr95", OPENOOD_FPR95)
# The result keys under which `add_outlier_groups` records --group and --groups-only.
GROUPS_KEY = "outlier_groups"
GROUPS_ONLY_KEY = "groups_only"
OUTLIER_MEAN = ""  # the `outlier_set` of the mean over all outlier sets


@dataclass(frozen=True)
class MetricColumn:
    """A metric, and the source of the unknown images that it is measured on."""

    metric: str
    outlier_set: str | None = None  # a name, OUTLIER_MEAN, or None for the unknown classes

    @property
    def title(self) -> str:
        metric_title = ALL_METRIC_TITLES[self.metric]
        if self.outlier_set is None:
            return metric_title
        return f"{self.outlier_set or 'Mean outlier'} {metric_title}"

    @property
    def lower_is_better(self) -> bool:
        return self.metric in ("fpr95", OPENOOD_FPR95)


def get_outlier_groups(run: Result) -> dict[str, Sequence[str]]:
    """Return the groups of outlier sets: those of the run's benchmark, and those of --group."""
    reader = OPENOOD_READERS.get(run["dataset"])
    return {**(reader.outlier_groups if reader else {}), **run.get(GROUPS_KEY, {})}


def extract_metrics(
    run: Result, rule: str, selected_metrics: Sequence[str] = ()
) -> dict[MetricColumn, float]:
    """Return `selected_metrics` of the score `rule`, for each source of unknown images.

    The order is: unknown classes, outlier sets, groups of outlier sets, mean over the sets. By
    default, all metrics are returned, with FPR95 in the convention of the run's benchmark.
    """
    fpr95 = OPENOOD_FPR95 if run["dataset"] in OPENOOD_READERS else "fpr95"
    names = selected_metrics or [fpr95 if name == "fpr95" else name for name in METRIC_TITLES]
    rule_metrics = run["by_score"][rule]
    by_source = {None: rule_metrics} | _get_outlier_metrics(run, rule)
    columns = [
        MetricColumn(name, source)
        for source in by_source
        for name in names
        if source is None or name in OUTLIER_METRICS
    ]
    if len(by_source) > 1 and not run["unknown_images"]:
        # Without unknown classes, `rule_metrics` holds the mean over the outlier sets.
        by_source[OUTLIER_MEAN] = rule_metrics
        columns = [
            column
            for column in columns
            if column.outlier_set is not None or column.metric == "accuracy"
        ]
        columns += [
            MetricColumn(name, OUTLIER_MEAN)
            for name in selected_metrics
            if name not in ("accuracy", *OUTLIER_METRICS)
        ]
    return {
        column: by_source[column.outlier_set][column.metric]
        for column in columns
        if column.metric in by_source[column.outlier_set]
    }


def _get_outlier_metrics(run: Result, rule: str) -> dict[str | None, Mapping[str, float]]:
    """Return the metrics of each outlier set, of each group, and of the mean over all sets."""
    by_set = run.get("by_outlier_set", {}).get(rule, {})
    group_means: dict[str | None, Mapping[str, float]] = {
        f"{group_name} mean": {
            name: fmean(by_set[member][name] for member in members) for name in by_set[members[0]]
        }
        for group_name, members in get_outlier_groups(run).items()
        if set(members) <= by_set.keys()  # a mean over a subset would be misleading
    }
    if run.get(GROUPS_ONLY_KEY) and group_means:
        return group_means
    overall_mean = {OUTLIER_MEAN: run["outlier_mean"][rule]} if len(by_set) > 1 else {}
    return by_set | group_means | overall_mean


def get_metric_notes(columns: Sequence[MetricColumn]) -> list[str]:
    """Return the table notes that define the metrics of `columns`."""
    notes = list(dict.fromkeys(METRIC_DEFINITIONS[column.metric] for column in columns))
    if any(column.outlier_set is not None for column in columns):
        notes.append("In the column of an outlier set, the unknown images are those of that set.")
    return notes


def format_score_note(rules: Iterable[str]) -> str:
    """Return the table note that defines the score `rules`, which are in upper case."""
    parts = ["Score: the rule that scores an image as known"]
    for rule in dict.fromkeys(rules):
        if rule in SCORE_DEFINITIONS:
            parts.append(f"{rule} is {SCORE_DEFINITIONS[rule]}")
    return "; ".join(parts) + "."
