"""DATASET.KNOWN: CoOp's base classes, or the classes that a file lists."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from utl.common.csv_reader import read_csv_rows
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.name_normalization import normalize_name
from utl.data.class_names import COLUMN_TITLES, NameIndex
from utl.data.splits import Split
from utl.data.task import ImageDataset
from utl.vocabulary.word_filter import Category

BASE_CLASSES = "base"
NUMBER_PATTERN = re.compile(r"\W*\d+(\.\d+)?\W*")  # such as 3, 0.25, 3. or (3)
HEADER_TITLES = {
    normalize_name(title)
    for title in (*COLUMN_TITLES["folder"], *COLUMN_TITLES["name"], "class", "index", "known", "")
}


def make_known_split(source: str, dataset: ImageDataset) -> Split:
    """Return the split for `source`, "base" or a file, with classes in the data set's order.

    As in CoOp, the base classes are the first half, rounded up, of those with training images.
    """
    class_ids = [category.id for category in dataset.categories]
    if source == BASE_CLASSES:
        trainable_ids = [class_id for class_id in class_ids if dataset.train.get(class_id)]
        return {"known": trainable_ids[: (len(trainable_ids) + 1) // 2]}
    known, unknown = _read_class_list(Path(source), dataset.categories)
    if not known:
        raise UTLError(f"{source} lists no known class. Write one class per line.")
    if overlap := known & unknown:
        raise UTLError(f"{source} lists '{min(overlap)}' as known and as unknown. Remove one row.")
    split = {"known": [class_id for class_id in class_ids if class_id in known]}
    if unknown:
        split["unknown"] = [class_id for class_id in class_ids if class_id in unknown]
    return split


def _read_class_list(file: Path, categories: Sequence[Category]) -> tuple[set[str], set[str]]:
    """Return the known and the unknown class ids in `file`.

    A cell is a class id, a class name or, if no id or name is a number, a 0-based index. A number
    beside a name is a row number or a count.
    """
    class_ids = [category.id for category in categories]
    class_names = [category.name for category in categories]
    indices = [] if any(map(str.isdecimal, class_ids + class_names)) else range(len(class_ids))
    lookups = [NameIndex(class_ids), NameIndex(class_names, indices)]

    def find_class_id(text: str) -> str | None:
        for lookup in lookups:
            if (index := lookup.find_index(text)) is not None:
                return class_ids[index]
        return None

    def match_cells(cells: list[str]) -> list[str | None]:
        """Return the class id of each cell that denotes a class, or None if it is ambiguous."""
        # The reader splits a name that contains a space or a comma, so try the joined row first.
        if joined_match := find_class_id(" ".join(cells)) or find_class_id(", ".join(cells)):
            return [joined_match]
        numbers = list(filter(NUMBER_PATTERN.fullmatch, cells))
        names = [cell for cell in cells if cell not in numbers]
        if not names or not numbers:
            return list(map(find_class_id, cells))
        matches = set(match_cells(names))
        if not indices:  # a number may be the id of another class
            matches |= set(filter(None, map(find_class_id, numbers)))
        return list(matches) if len(matches) == 1 else [None]

    ids_by_role: dict[str, set[str]] = {"known": set(), "unknown": set()}
    rows = read_csv_rows(file)
    for row_index, (line_number, cells) in enumerate(rows):
        cells = list(filter(None, cells))
        has_role = len(cells) > 1 and cells[-1].lower() in ids_by_role
        role = cells.pop().lower() if has_role else "known"
        matches = match_cells(cells)
        location = f"'{to_printable(' '.join(cells))}' in line {line_number} of {file}"
        if not all(matches):
            if row_index > 0 or normalize_name(cells[0]) not in HEADER_TITLES:
                raise UTLError(
                    f"{location} does not match exactly one of the {len(class_ids)} classes. Use "
                    f"a class id, such as '{class_ids[0]}'."
                )
        elif len(rows) > 1 and len(set(matches)) > 1:  # a second column, such as a count
            raise UTLError(f"{location} matches several classes. Write one class per line.")
        else:
            ids_by_role[role].update(filter(None, matches))
    return ids_by_role["known"], ids_by_role["unknown"]
