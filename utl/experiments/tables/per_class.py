"""The per-class table: the accuracy of known classes, and the acceptance rate of all classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from utl.experiments.tables.aggregation import (
    average_over_splits,
    build_run_frame,
    factorize_keys,
    melt_values,
    pivot_cells,
)
from utl.experiments.tables.groups import RunGroup
from utl.experiments.tables.table import Row, Table
from utl.metrics import UNKNOWN

RUN_COLUMNS = ("Data set", "Shots", "Method", "Backbone", "Score")
CLASS_COLUMNS = ("Class", "Role", "Runs", "Images", "Accuracy", "Accepted", "Taken for")
NOTES = (
    "Percentages: mean ± standard deviation over the splits in which a class has that role.",
    "Accuracy: closed-set top-1 accuracy on the test images of a known class.",
    "Accepted: the acceptance rate at the threshold with 95% TPR on all known test images.",
    "Taken for: the most frequent prediction for the accepted images of an unknown class.",
)


@dataclass(frozen=True)
class RateColumn:
    title: str
    key: str  # in an entry of a result's "by_class"


ACCURACY = RateColumn("Accuracy", "accuracy")
ACCEPTED = RateColumn("Accepted", "accepted")


def build_per_class_table(groups: Sequence[RunGroup]) -> Table:
    """Return two blocks per group, of known and of unknown classes, with the hardest first."""
    blocks = []
    for group in groups:
        description = group.describe_row()
        if any(run.get("by_class") for run in group.runs):
            blocks += [[description | row for row in block] for block in _build_blocks(group)]
        else:
            blocks.append([description | {"Class": "(not recorded)"}])
    return Table(["By class"], [*RUN_COLUMNS, *CLASS_COLUMNS, "Partial"], blocks, NOTES, "classes")


def _build_blocks(group: RunGroup) -> list[list[Row]]:
    """Return one row per class and role, since a class can be known in some splits only."""
    classes = build_run_frame([group])
    classes["item"] = [list(run.get("by_class", {}).items()) for run in classes["result"]]
    classes = classes.explode("item", ignore_index=True).dropna(subset="item")
    classes["entry"] = [entry for _, entry in classes["item"]]
    classes["is_known"] = [entry["label"] != UNKNOWN for entry in classes["entry"]]
    class_ids = [class_id for class_id, _ in classes["item"]]
    classes["row"] = factorize_keys(zip(class_ids, classes["is_known"], strict=True))
    rates = (
        {column: entry[column.key] for column in (ACCURACY, ACCEPTED) if column.key in entry}
        for entry in classes["entry"]
    )
    row_cells = pivot_cells(average_over_splits(melt_values(classes, rates)))

    blocks = []
    for is_known, sort_column in ((True, ACCURACY), (False, ACCEPTED)):
        role_classes = classes[classes["is_known"] == is_known]
        rows = [_describe_class(runs) | row_cells[row] for row, runs in role_classes.groupby("row")]
        if rows:
            rows.sort(key=lambda row: _get_mean(row, sort_column), reverse=not is_known)
            blocks.append(rows)
    return blocks


def _get_mean(row: Row, column: RateColumn) -> float:
    cell = row[column.title]
    assert not isinstance(cell, str)
    return cell.mean


def _describe_class(runs: pd.DataFrame) -> Row:
    """Return the text columns of one class. "Taken for" is its most frequent false prediction."""
    entries = runs["entry"].tolist()
    prediction_counts: Counter[str] = Counter()
    for entry, run in zip(entries, runs["result"], strict=True):
        if "taken_for" in entry:
            prediction_counts[run["classes"][entry["taken_for"]]] += entry["taken"]
    return {
        "Class": entries[0]["name"],
        "Role": "known" if ACCURACY.key in entries[0] else "unknown",
        "Runs": str(len(entries)),
        "Images": str(entries[0]["images"]),
        "Taken for": prediction_counts.most_common(1)[0][0] if prediction_counts else "",
    }
