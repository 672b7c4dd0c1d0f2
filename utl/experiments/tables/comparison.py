"""The output of `utl compare` and `utl bench`: selection of scores, and the choice of tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from utl.common.errors import UTLError, make_choice_error
from utl.data.openood import OPENOOD_READERS
from utl.experiments.results import Result
from utl.experiments.tables import published
from utl.experiments.tables.cost import build_cost_table
from utl.experiments.tables.formatters import FORMATTERS
from utl.experiments.tables.groups import RESULT_KEYS, RunGroup, group_runs
from utl.experiments.tables.metric_columns import (
    GROUPS_KEY,
    GROUPS_ONLY_KEY,
    OPENOOD_FPR95,
    extract_metrics,
    format_score_note,
    get_outlier_groups,
)
from utl.experiments.tables.paired_differences import build_difference_table
from utl.experiments.tables.per_class import build_per_class_table
from utl.experiments.tables.per_dataset import MEAN_TITLE, build_per_dataset_table
from utl.experiments.tables.row_labels import MAIN_KEYS, get_track, has_defaults
from utl.experiments.tables.row_selection import PUBLISHED_SELECTOR
from utl.experiments.tables.summary import build_summary_table
from utl.experiments.tables.table import Table, make_latex_label

# Columns that move to the caption if they are constant.
CAPTION_COLUMNS = (
    *RESULT_KEYS,
    *("Data", "Score", "Augmentation", "Runs", "Splits", "Partial", "Baseline"),
    *("Device", "Image encoder"),
)
# The result key under which `select_score_rule` records its rule. It enters `RunGroup.data_hash`.
REQUESTED_RULE_KEY = "asked_for"
SETTINGS_NOTE = "NAME=value: a non-default setting, or a hash in which the rows differ."
NO_DEFAULTS_NOTE = "External trainers and runs of 0.2.1 record no defaults: their main keys appear."
FPR95_CONVENTION_NOTE = f"OpenOOD's leaderboard uses another FPR95: --metric {OPENOOD_FPR95}."
TRACK_NOTES = {
    "unlabelled test": "Unlabelled test: the method also uses all test images, without labels.",
    "unlabelled train": (
        "Unlabelled train: the method also uses unlabelled training images of all classes."
    ),
    "stream": "Stream: the method adapts online to the test images, without labels.",
}


def add_outlier_groups(
    results: Sequence[Result], specs: Sequence[str], groups_only: bool = False
) -> list[Result]:
    """Return `results` with the groups of outlier sets in `specs`, each `NAME=SET,SET`.

    With `groups_only`, the groups' means replace all other outlier columns.
    """
    if groups_only and not specs and not any(map(get_outlier_groups, results)):
        raise UTLError("--groups-only requires --group, or runs on an OpenOOD benchmark.")
    run_sets = [set(run.get("by_outlier_set", {}).get(run["score"], ())) for run in results]
    all_sets = sorted(set().union(*run_sets))
    groups = {}
    for spec in specs:
        group_name, _, member_list = map(str.strip, spec.partition("="))
        members = list(filter(None, dict.fromkeys(map(str.strip, member_list.split(",")))))
        if not group_name or not members or group_name in groups:
            raise UTLError(
                f"--group expects NAME=SET,SET with a unique NAME, such as near=a,b, got '{spec}'."
            )
        if not all_sets:
            raise UTLError(
                f"--group '{spec}': the runs have no outlier sets. Rerun utl bench with --outliers."
            )
        for member in members:
            if member not in all_sets:
                raise make_choice_error("outlier set", member, all_sets)
        if not any(outlier_sets.issuperset(members) for outlier_sets in run_sets):
            raise UTLError(f"--group '{spec}': no run has all of these outlier sets. Remove one.")
        groups[group_name] = members
    return [run | {GROUPS_KEY: groups, GROUPS_ONLY_KEY: groups_only} for run in results]


def select_score_rule(results: Sequence[Result], rule: str) -> list[Result]:
    """Return `results` with the metrics of the score `rule` only, or with all rules for "all".

    A run that lacks `rule` keeps its primary rule, and its label gains `SCORE=<rule>`.
    """
    if rule == "all":
        return [run | {"added_scores": []} for run in results]
    available_rules = sorted({name for run in results for name in run["by_score"]})
    if rule not in available_rules:
        raise make_choice_error("--score", rule, [*available_rules, "all"])
    selected = []
    for run in results:
        run_rule = rule if rule in run["by_score"] else run["score"]
        settings = {key: value for key, value in run["settings"].items() if key != "TEST.SCORE"}
        if run_rule != rule:
            settings["SCORE"] = run_rule
        rule_metrics = run["by_score"][run_rule]
        changes = {
            "score": run_rule,
            "by_score": {run_rule: rule_metrics},
            REQUESTED_RULE_KEY: rule.upper(),
            "settings": settings,
        }
        selected.append(run | rule_metrics | changes)
    return selected


def render_comparison(
    results: Iterable[Result], output_format: str = "text", **options: Any
) -> str:
    """Group `results`, and return their tables. `options` are those of `render_groups`."""
    return render_groups(group_runs(results), output_format, **options)


def get_published_position(row_specs: Sequence[str]) -> published.PublishedPosition:
    """With --row, the published rows appear only if selected, and first if selected first."""
    if row_specs and PUBLISHED_SELECTOR not in row_specs:
        return "omitted"
    return "before" if row_specs and row_specs[0] == PUBLISHED_SELECTOR else "after"


def render_groups(
    groups: Sequence[RunGroup],
    output_format: str,
    *,
    baseline: str | None = None,
    metrics: Sequence[str] = (),
    by_class: bool = False,
    cost: bool = False,
    published_position: published.PublishedPosition = "after",
) -> str:
    """Return the table of `metrics` (default: all), followed by the paired differences.

    `by_class` and `cost` select the per-class table or the cost table instead.
    """
    format_table = FORMATTERS[output_format]
    if by_class:
        return format_table(_finalize_table(build_per_class_table(groups), groups, "--by-class"))
    for metric in metrics:
        runs = (run for group in groups for run in group.runs)
        if not any(extract_metrics(run, run["score"], [metric]) for run in runs):
            raise _make_unrecorded_error(f"--metric {metric}")
    if cost:
        table = build_cost_table(groups, metrics or ["oscr"])
        return format_table(_finalize_table(table, groups, "--cost"))
    if metrics:
        table = build_per_dataset_table(groups, metrics, published_position)
    else:
        table = build_summary_table(groups, published_position)
    if "fpr95" in metrics and any(
        group.first_run["dataset"] in OPENOOD_READERS for group in groups
    ):
        table = table._replace(notes=[*table.notes, FPR95_CONVENTION_NOTE])
    table = _finalize_table(table, groups, "--metric" if metrics else "utl compare")
    if not baseline and (output_format == "latex" or (output_format == "csv" and metrics)):
        return format_table(table)
    differences = build_difference_table(groups, baseline, metrics)
    if not differences.blocks:
        return format_table(table)
    if output_format == "csv":  # a CSV file holds one table
        columns = list(dict.fromkeys([*table.columns, *differences.columns]))
        blocks = [*table.blocks, *differences.blocks]
        return format_table(table._replace(columns=columns, blocks=blocks))
    label = f"differences-{table.label}"
    differences = differences._replace(label=label, caption_columns=CAPTION_COLUMNS)
    return f"{format_table(table)}\n\n{format_table(differences)}"


def _finalize_table(table: Table, groups: Sequence[RunGroup], option: str) -> Table:
    """Drop empty columns, and add the common caption and notes. `option` is named in errors."""
    if not any(map(table.get_cells, table.columns)):
        raise _make_unrecorded_error(option)
    runs = [group.first_run for group in groups]
    rows = table.rows
    notes = [*table.notes, format_score_note(str(row["Score"]) for row in rows)]
    for run in runs:
        outlier_sets = run.get("by_outlier_set", {}).get(run["score"], {})
        for group_name, members in get_outlier_groups(run).items():
            if set(members) <= outlier_sets.keys():
                notes.append(f"{group_name} mean: the unweighted mean of {', '.join(members)}.")
    for track in dict.fromkeys(track for run in runs for track in get_track(run)):
        title = track[0].upper() + track[1:]
        directory_note = f"{title}: the method also uses the images of that directory."
        notes.append(TRACK_NOTES.get(track, directory_note))
    if any("=" in str(group.describe_row()["Settings"]) for group in groups):
        notes.append(SETTINGS_NOTE)
    if any(
        not has_defaults(group.first_run) and set(MAIN_KEYS) & group.terms.keys()
        for group in groups
    ):
        notes.append(NO_DEFAULTS_NOTE)
    if any(", published" in str(row["Method"]) for row in rows):
        notes.append(published.NOTE)
    requested_rules = {run[REQUESTED_RULE_KEY] for run in runs if REQUESTED_RULE_KEY in run}
    caption = [*table.caption, *(f"Score: {rule}" for rule in requested_rules)]
    columns = [
        column
        for column in table.columns
        if column == MEAN_TITLE or any(row.get(column) for row in rows)
    ]
    label = make_latex_label(table.label, *(run["dataset"] for run in runs))
    unique_notes = list(dict.fromkeys(notes))
    return Table(
        caption, columns, table.blocks, unique_notes, label, CAPTION_COLUMNS, table.column_groups
    )


def _make_unrecorded_error(option: str) -> UTLError:
    return UTLError(f"{option}: the runs did not record these values. Rerun them with utl bench.")
