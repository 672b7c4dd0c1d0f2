"""OpenOOD's image lists: text files with one `path label` line per image."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.images.image_ref import ImageRef

LIST_SUFFIX = ".txt"
# In OpenOOD's data directory, LISTS_DIRECTORY/<benchmark>/ is beside the IMAGE_DIRECTORIES.
LISTS_DIRECTORY = "benchmark_imglist"
IMAGE_DIRECTORIES = ("images_classic", "images_largescale")
LINE_PATTERN = re.compile(r"(?P<path>.*\S)\s+(?P<label>-?[0-9]{1,9})")


class ListEntry(NamedTuple):
    line_number: int
    image: ImageRef
    label: int


def is_image_list(path: Path) -> bool:
    return path.suffix.lower() == LIST_SUFFIX and path.is_file()


def read_image_list(list_file: Path) -> list[ListEntry]:
    """Return the distinct entries of `list_file`. Only the first image is checked to exist."""
    try:
        lines = list_file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise UTLError(f"Cannot read {list_file} ({error}). Save it in UTF-8.") from error
    line_numbers: dict[tuple[str, int], int] = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if match := LINE_PATTERN.fullmatch(line):
            line_numbers.setdefault((match["path"], int(match["label"])), line_number)
        elif line:
            raise UTLError(
                f"Line {line_number} of {list_file}: expected an image's path and an integer "
                f"label, such as 'images/1.jpg -1', got '{to_printable(line[:200])}'."
            )
    if not line_numbers:
        raise UTLError(f"The image list {list_file} is empty. Expected `path label` lines.")
    first_path, _ = next(iter(line_numbers))
    base_directory = _find_base_directory(list_file, first_path)
    return [
        ListEntry(line_number, ImageRef(os.path.join(base_directory, path)), label)
        for (path, label), line_number in line_numbers.items()
    ]


def _find_base_directory(list_file: Path, image_path: str) -> Path:
    """Return the directory to which `image_path`, an entry of `list_file`, is relative."""
    candidates = [list_file.parent]
    if list_file.parent.parent.name.lower() == LISTS_DIRECTORY:
        candidates = [list_file.parents[2] / name for name in IMAGE_DIRECTORIES]
    for directory in candidates:
        if os.path.isfile(directory / image_path):
            return directory
    raise UTLError(
        f"{list_file} lists {to_printable(image_path)}, which is not in "
        f"{' or '.join(map(str, candidates))}. Extract the images there, or link to them."
    )
