"""Shared code of the benchmark readers: case-insensitive lookup, and completeness checks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from utl.common.errors import UTLError
from utl.data.task import ImageDataset, ImagesByClass
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef
from utl.vocabulary.word_filter import Category


def list_subdirectories(directory: Path) -> dict[str, Path]:
    """Return the subdirectories by lower-case name, or {} if `directory` does not exist."""
    children = sorted(directory.iterdir()) if directory.is_dir() else []
    return {child.name.lower(): child for child in children if child.is_dir()}


def find_directory(parent: Path, *relative_paths: str) -> Path | None:
    """Return the first of the lower-case `relative_paths` that exists in any letter case."""
    subdirectories = list_subdirectories(parent)
    for relative_path in relative_paths:
        name, _, remainder = relative_path.partition("/")
        match = subdirectories.get(name)
        if match and remainder:
            match = find_directory(match, remainder)
        if match:
            return match
    return None


def find_file(parent: Path, name: str) -> Path | None:
    """Return the file in `parent` whose lower-case name is `name`."""
    children = sorted(parent.iterdir()) if parent.is_dir() else []
    return next((path for path in children if path.name.lower() == name and path.is_file()), None)


def read_fields(path: Path) -> list[list[str]]:
    """Return the whitespace-separated fields of each non-blank line."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.split() for line in lines if line.strip()]


def read_class_directories(
    parent: Path | None, class_ids: Mapping[str, str]
) -> dict[str, list[ImageRef]]:
    """Return the images by class id. `class_ids` maps lower-case directory names to class ids."""
    children = list_subdirectories(parent) if parent else {}
    return {
        class_ids[name]: list_images(child) for name, child in children.items() if name in class_ids
    }


def make_missing_error(name: str, root: Path, instructions: str, layout: Sequence[str]) -> UTLError:
    """Return the error for a data set that is missing and that UTL cannot download."""
    return UTLError(
        f"{name} is not in {root} (--root or $DATA). {instructions}. {_format_layout(layout)}"
    )


def make_incomplete_error(directory: Path, cause: str, layout: Sequence[str] = ()) -> UTLError:
    """Return the error for missing files. Omit `layout` for a data set that UTL can download."""
    if layout:
        fix = _format_layout(layout)
    else:
        fix = "Extract it again, or move the directory away to have it downloaded."
    return UTLError(f"The data in {directory} is incomplete: {cause}. {fix}")


def _format_layout(layout: Sequence[str]) -> str:
    return "\n  ".join(["Under the data root, UTL expects:", *layout])


def require_classes(
    directory: Path,
    subset: str,
    images: ImagesByClass,
    class_ids: Iterable[str],
    layout: Sequence[str],
) -> None:
    """Raise if one of `class_ids` has no image in `images`, the data set's `subset`."""
    if empty_ids := [class_id for class_id in class_ids if not images.get(class_id)]:
        cause = f"{len(empty_ids)} of its classes have no {subset} images, such as {empty_ids[0]}"
        raise make_incomplete_error(directory, cause, layout)


def make_balanced_dataset(
    directory: Path, categories: Sequence[Category], train: ImagesByClass, test: ImagesByClass
) -> ImageDataset:
    """Return a data set whose classes have equal sizes. A smaller class means missing files."""
    for subset, images in (("training", train), ("test", test)):
        counts = {category.id: len(images.get(category.id, [])) for category in categories}
        smallest_id = min(counts, key=lambda class_id: counts[class_id])
        max_count = max(counts.values())
        if not max_count:
            raise make_incomplete_error(directory, f"it has no {subset} images")
        if counts[smallest_id] < max_count:
            cause = (
                f"class {smallest_id} has {counts[smallest_id]} {subset} images and others have "
                f"{max_count}"
            )
            raise make_incomplete_error(directory, cause)
    ordered_test = {category.id: test[category.id] for category in categories}
    return ImageDataset(categories, train, ordered_test)
