"""Outlier sets: directories or lists of test-only images that belong to no known class."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.data.image_lists import LIST_SUFFIX, is_image_list, read_image_list
from utl.images.class_directories import get_display_name
from utl.images.file_discovery import list_directory, warn_about_non_images
from utl.images.image_ref import ImageRef


def resolve_outlier_path(path: str | Path) -> Path:
    absolute_path = Path(os.path.abspath(os.path.expanduser(path)))
    if not path or not (absolute_path.is_dir() or is_image_list(absolute_path)):
        raise UTLError(
            f"Expected a directory of images or an image list ({LIST_SUFFIX}), got '{path}'."
        )
    return absolute_path


def read_outliers(
    paths: Iterable[str | Path], reserved_names: Iterable[str] = ()
) -> dict[str, list[ImageRef]]:
    """Return the images of each directory or list, by a unique name outside `reserved_names`."""
    by_real_path = {path.resolve(): path for path in map(resolve_outlier_path, paths)}
    sources = sorted(by_real_path.values())
    names = [_get_set_name(source) for source in sources]
    reserved_names = set(reserved_names)
    outlier_sets = {}
    for source, name in zip(sources, names, strict=True):
        if names.count(name) > 1 or name in reserved_names:
            name = _find_unique_suffix(source, sources)
        outlier_sets[name] = _read_images(source)
    return dict(sorted(outlier_sets.items()))


def _get_set_name(source: Path) -> str:
    if is_image_list(source):
        return to_printable(source.stem.removeprefix("test_") or source.stem)
    return get_display_name(source)


def _read_images(source: Path) -> list[ImageRef]:
    if is_image_list(source):  # as in OpenOOD, the labels of an outlier list are ignored
        return [entry.image for entry in read_image_list(source)]
    images, non_image_paths = list_directory(source)
    if not images:
        raise UTLError(f"There are no images in {source}. Pass another directory.")
    warn_about_non_images(non_image_paths)
    return images


def _find_unique_suffix(path: Path, paths: list[Path]) -> str:
    """Return the shortest unique suffix of at least two components, such as `2024/night`."""
    other_paths = [other_path for other_path in paths if other_path != path]
    length = 2
    while any(other_path.parts[-length:] == path.parts[-length:] for other_path in other_paths):
        length += 1
    return to_printable("/".join(path.parts[-length:]))
