"""Readers of label files that other tools export beside the images."""

from __future__ import annotations

import json
from pathlib import Path

from utl.common.csv_reader import read_csv_rows, select_cells
from utl.common.errors import UTLError, raise_if_errors
from utl.data.records import UNLABELLED_LABEL, SourceRow, resolve_path

ONE_HOT_FILE_NAME = "_classes.csv"


def read_one_hot_rows(file: Path) -> list[SourceRow]:
    """Read Roboflow's _classes.csv: a file name, and then 0 or 1 in a column per class."""
    rows = read_csv_rows(file)
    if not rows:
        return []
    header, *data_rows = rows
    column_count = len(header.cells)
    labels = [UNLABELLED_LABEL if name == "Unlabeled" else name for name in header.cells[1:]]
    source_rows = []
    errors = []
    for row in data_rows:
        path, *flags = select_cells(file, row, range(column_count), column_count)
        if [flag for flag in flags if flag not in ("0", "")] == ["1"]:
            path = path and resolve_path(str(file.parent), path)
            source_rows.append(SourceRow(f"line {row.line}", path, labels[flags.index("1")]))
        else:
            errors.append(f"line {row.line}: {path},{','.join(flags)}")
    raise_if_errors(errors, f"Each row of {file} needs 1 for one class, and 0 for the others:")
    return source_rows


def read_json_lines_rows(file: Path) -> list[SourceRow]:
    """Read Hugging Face's metadata.jsonl: an object with `file_name` and `label` per line."""
    rows = []
    with file.open("rb") as lines:
        for line_number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                item = json.loads(line)
                path = resolve_path(str(file.parent), item["file_name"])
            except (ValueError, LookupError, TypeError) as error:
                raise UTLError(
                    f"Line {line_number} of {file} is not a JSON object with a file_name."
                ) from error
            label = item.get("label")
            if label is not None and not isinstance(label, str):
                label = json.dumps(label)
            rows.append(SourceRow(f"line {line_number}", path, label or ""))
    return rows
