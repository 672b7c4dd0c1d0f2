"""Class names: from directory names, or from a CSV file that maps directories to names."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from utl.common.csv_reader import Row, find_header, read_csv_rows, select_cells
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.name_normalization import normalize_name, normalize_whitespace
from utl.images.class_directories import decode_directory_name

COLUMN_TITLES = {
    "folder": ("folder", "folder name", "directory", "wnid", "synset", "code", "class id", "id"),
    "name": ("name", "class name", "words", "label"),
}
# A name such as n01443537 or class_3, which means nothing to a text encoder.
OPAQUE_NAME = re.compile(r"(class|category|label|id|[a-z])?[\W_]*\d[\d\W_]*", re.IGNORECASE)
FORMAT_HINT = "Each line holds a directory name and a class name, such as: n01443537,goldfish"
HEADER_HINT = "If there are more columns, title these two 'folder' and 'name'."

logger = logging.getLogger(__name__)


class NameIndex:
    """Looks up a class index by exact name, or else by a normalized name that is unambiguous."""

    def __init__(self, *name_lists: Iterable[object]) -> None:
        """Each of `name_lists` has one name per class, such as its directory or its label."""
        self._exact: dict[str, int] = {}
        self._normalized: dict[str, set[int]] = {}
        for names in name_lists:
            for index, name in enumerate(map(str, names)):
                self._exact.setdefault(normalize_whitespace(name), index)
                self._normalized.setdefault(normalize_name(name), set()).add(index)

    def find_index(self, name: str) -> int | None:
        matches = self._normalized.get(normalize_name(name), set())
        return self._exact.get(
            normalize_whitespace(name), min(matches) if len(matches) == 1 else None
        )


def resolve_class_names(
    directories: Sequence[str], names: Path | Mapping[str, str] | None
) -> list[str]:
    """Return the class name for each directory name: its entry in `names`, or else itself."""
    mapping = read_names(names, directories) if isinstance(names, Path) else names or {}
    unmapped = [directory for directory in directories if not mapping.get(directory)]
    if mapping and unmapped:
        message = "These classes have no entry in --names, and keep their directory names: %s"
        logger.warning(message, to_printable(", ".join(unmapped)))
    class_names = [
        mapping.get(directory) or normalize_whitespace(decode_directory_name(directory))
        for directory in directories
    ]
    if opaque_names := [name for name in class_names if OPAQUE_NAME.fullmatch(name)]:
        logger.warning(
            "Class names such as '%s' are input to the text encoder, and do not describe their "
            "images. Pass descriptive names with --names FILE. %s",
            to_printable(opaque_names[0]),
            FORMAT_HINT,
        )
    first_directories: dict[str, str] = {}
    for directory, class_name in zip(directories, class_names, strict=True):
        first_directory = first_directories.setdefault(normalize_name(class_name), directory)
        if first_directory != directory:
            raise UTLError(
                f"The classes '{first_directory}' and '{directory}' are both named "
                f"'{class_name}'. Use the same spelling to merge them, or rename one."
            )
    return class_names


def read_names(path: Path, directories: Sequence[str]) -> dict[str, str]:
    """Return the class names that the file `path` assigns to `directories`. Skip other rows."""
    rows = read_csv_rows(path)
    lookup = NameIndex(directories)
    if header_match := find_header(path, rows, COLUMN_TITLES):
        header, columns_by_field = header_match
        rows = rows[rows.index(header) + 1 :]
        columns = list(columns_by_field.values())
        column_count = len(header.cells)
        if normalize_name(header.cells[columns[0]]) == "id":
            _check_id_column(path, header, rows, columns, lookup)
    else:
        rows = [Row(row.line, list(filter(None, row.cells))) for row in rows]
        columns = [0, 1]
        column_count = 2
    mapping: dict[str, str] = {}
    for row in rows:
        if (
            len(row.cells) <= columns[0]
            or (index := lookup.find_index(row.cells[columns[0]])) is None
        ):
            continue
        directory = directories[index]
        try:
            class_name = normalize_whitespace(select_cells(path, row, columns, column_count)[1])
        except UTLError as error:
            raise UTLError(f"{error} {HEADER_HINT}") from error
        if class_name and mapping.setdefault(directory, class_name) != class_name:
            raise UTLError(
                f"{path} maps the directory {directory} to both '{mapping[directory]}' and "
                f"'{class_name}'. Keep one row per directory."
            )
    if not mapping:
        raise UTLError(
            f"{path} names none of the class directories, such as '{directories[0]}'. "
            f"{FORMAT_HINT}. {HEADER_HINT}"
        )
    return mapping


def _check_id_column(
    path: Path, header: Row, rows: Sequence[Row], used_columns: Sequence[int], lookup: NameIndex
) -> None:
    """Raise if another column also matches the directories: `id` may be just a row number."""
    for column, title in enumerate(header.cells):
        cells = [row.cells[column] for row in rows if column < len(row.cells)]
        is_match = bool(cells) and all(lookup.find_index(cell) is not None for cell in cells)
        if column not in used_columns and is_match:
            raise UTLError(
                f"In {path}, the columns 'id' and '{title}' both match the directory names. Title "
                "the correct one 'folder'."
            )
