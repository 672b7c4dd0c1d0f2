"""The layout with one directory per class, optionally below the subsets train/, val/ and test/."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.name_normalization import normalize_name
from utl.images.file_discovery import (
    is_hidden,
    is_image,
    is_system_directory,
    list_directory,
    list_entries,
    warn_about_non_images,
)
from utl.images.image_ref import ImageRef

SUBSET_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
# `test_set` and `train2017` are subsets, but `test_tube` and `train station` are classes.
SUBSET_AFFIXES = "set|data|dataset|split|images?|imgs?|seg"
# The normalized names of the directories to which annotation tools export unlabelled images.
UNLABELLED_NAMES = {"nolabel", "nolabels", "unlabeled", "unlabelled", "unannotated"}
WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)

logger = logging.getLogger(__name__)


def parse_subset_name(directory_name: str) -> str | None:
    """Return "train", "val" or "test" if `directory_name` names that subset, or else None."""
    letters = re.sub(r"[\W\d_]", "", directory_name.lower())
    for subset, aliases in SUBSET_ALIASES.items():
        if re.fullmatch(f"({SUBSET_AFFIXES})?({'|'.join(aliases)})({SUBSET_AFFIXES})*", letters):
            return subset
    return None


def find_subsets(directory: Path) -> dict[str, Path]:
    """Return the "train", "val" and "test" subdirectories, or {} if the children are classes.

    A single subset name, such as `train` among vehicles, is a class, unless it has subdirectories
    and no sibling has images.
    """
    children = _list_subdirectories(directory)
    matches: dict[str, list[Path]] = {}
    for child in children:
        if subset := parse_subset_name(child.name):
            matches.setdefault(subset, []).append(child)
    if len(matches) == 1:
        ((match, *_),) = matches.values()
        siblings = (child for child in children if child != match and _is_class_name(child.name))
        if not _list_subdirectories(match) or any(list_directory(path).images for path in siblings):
            return {}
    for subset, paths in matches.items():
        if len(paths) > 1:
            raise UTLError(
                f"Both {paths[0]} and {paths[1]} match the subset '{subset}'. Move or rename one."
            )
    return {subset: matches[subset][0] for subset in SUBSET_ALIASES if subset in matches}


def read_classes(directory: Path) -> dict[str, list[ImageRef]]:
    """Return the images under each subdirectory, by its name. Log a warning for skipped files."""
    if subsets := find_subsets(directory):
        names = ", ".join(f"{path.name}/" for path in subsets.values())
        uses = {"train": "to fit on", "val": "to evaluate on", "test": "to evaluate on"}
        choices = ", or ".join(f"{path} {uses[subset]}" for subset, path in subsets.items())
        raise UTLError(
            f"Expected one subdirectory per class in {directory}, got the subsets of a data set "
            f"({names}). Pass {choices}."
        )
    images_by_class: dict[str, list[ImageRef]] = {}
    non_image_paths: list[str] = []
    top_level_images: list[str] = []
    for entry in list_entries(directory):
        if entry.is_symlink() and not os.path.exists(entry):
            raise UTLError(f"{entry.path} is a broken symlink. Fix or remove it.")
        if not entry.is_dir():
            (top_level_images if is_image(entry) else non_image_paths).append(entry.path)
        elif _is_class_name(entry.name):
            images_by_class[entry.name], skipped_paths = list_directory(Path(entry.path))
            non_image_paths += skipped_paths
        else:
            logger.warning("Skipping %s, which is not a class", to_printable(entry.path))
    if not any(images_by_class.values()):
        raise UTLError(
            f"{directory} has no subdirectory with images. Expected {directory}/<class>/a.jpg."
        )
    warn_about_non_images(non_image_paths)
    if top_level_images:
        message = "Skipping the images outside any class directory: %d, such as %s"
        logger.warning(message, len(top_level_images), to_printable(top_level_images[0]))
    return images_by_class


def is_generic_name(name: str) -> bool:
    """Return whether a directory name, such as `train` or `images`, describes no content."""
    return bool(parse_subset_name(name) or re.fullmatch(SUBSET_AFFIXES, name.lower()))


def get_display_name(directory: Path) -> str:
    """Return the name of `directory` in tables. A generic one is prefixed with its parent's."""
    if is_generic_name(directory.name):
        return to_printable(f"{directory.parent.name}-{directory.name}")
    return to_printable(directory.name)


def encode_directory_name(label: str) -> str:
    """Return a portable directory name for `label`, with unsafe characters percent-encoded."""
    unsafe_pattern = r'[<>:"/\\|?*\x00-\x1f]|[. ]$'
    if is_hidden(label) or not _is_class_name(label) or WINDOWS_DEVICE_NAME.fullmatch(label):
        unsafe_pattern += "|^[ -~]"  # a reserved name has its first character encoded
    return re.sub(unsafe_pattern, lambda match: f"%{ord(match[0]):02X}", label)


def decode_directory_name(directory_name: str) -> str:
    """Invert `encode_directory_name`. A name that it cannot produce is returned unchanged."""
    label = unquote(directory_name)
    return label if encode_directory_name(label) == directory_name else directory_name


def list_class_directories(directory: Path) -> list[Path]:
    return [child for child in _list_subdirectories(directory) if _is_class_name(child.name)]


def _is_class_name(name: str) -> bool:
    return (
        not is_system_directory(name) and normalize_name(name.strip("()")) not in UNLABELLED_NAMES
    )


def _list_subdirectories(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise UTLError(
            f"There is no directory {directory}. Pass one with a subdirectory per class."
        )
    return [Path(entry.path) for entry in list_entries(directory) if os.path.isdir(entry)]
