"""Matching the directories or labels of test images to a model's known classes."""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from utl.classifier.model import ModelMetadata
from utl.classifier.samples import SampleTable
from utl.common.errors import UTLError, raise_if_errors
from utl.common.name_normalization import normalize_name
from utl.data.class_names import NameIndex
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL
from utl.data.sources import resolve_source
from utl.images.class_directories import decode_directory_name, read_classes
from utl.images.image_ref import ImageRef
from utl.metrics import UNKNOWN
from utl.vocabulary.wordnet import get_stems

type ClassFinder = Callable[[str], int]

TYPO_SIMILARITY = 0.75  # two names with at least this difflib ratio may differ by a typo

logger = logging.getLogger(__name__)


def create_class_finder(metadata: ModelMetadata) -> ClassFinder:
    """Return a function from a directory or label, in any spelling, to its class or UNKNOWN."""
    name_index = NameIndex(metadata.class_directories, metadata.labels)

    def find_class(name: str) -> int:
        class_index = name_index.find_index(decode_directory_name(name))
        return UNKNOWN if class_index is None else class_index

    return find_class


def read_test_samples(
    source: Path,
    metadata: ModelMetadata,
    columns: Sequence[str] = (),
    unknown_names: Sequence[str] = (),
) -> SampleTable:
    """Read a manifest, or a directory with class directories at any depth.

    The directories or labels in `unknown_names` are unknown even if they match a class.
    """
    source = resolve_source(source, columns)
    declared_unknown = {*unknown_names, REJECT_LABEL}
    find_class = create_class_finder(metadata)
    if source.is_file():
        samples = _read_manifest(source, columns, find_class, declared_unknown)
        sample_paths: list[Sequence[str]] = [[label] for label in samples.directories]
    else:
        samples = _read_directory(source, find_class, declared_unknown)
        sample_paths = [_get_parent_names(image, source) for image in samples.images]
    is_unknown = (~samples.is_known).tolist()
    unmatched_names = {
        name
        for path in compress(sample_paths, is_unknown)
        if declared_unknown.isdisjoint(path)
        for name in path
    }
    absent_classes = set(range(len(metadata.labels))) - set(samples.labels.tolist())
    absent_names = {metadata.class_directories[index] for index in absent_classes}
    absent_names |= {str(metadata.labels[index]) for index in absent_classes}
    _check_for_typos(sorted(unmatched_names), sorted(absent_names))
    return samples


def _read_manifest(
    file: Path, columns: Sequence[str], find_class: ClassFinder, declared_unknown: set[str]
) -> SampleTable:
    records = [
        record for record in read_manifest(file, columns) if record.label != UNLABELLED_LABEL
    ]
    names = [record.label for record in records]
    samples = SampleTable.from_inputs(
        [record.image for record in records],
        [UNKNOWN if name in declared_unknown else find_class(name) for name in names],
        [record.group for record in records],
        [record.is_picked for record in records],
    )
    if picked_count := int(samples.is_picked.sum()):
        logger.warning("%d images were picked for review, so the sample is biased.", picked_count)
    return replace(samples, directories=names)


def _read_directory(root: Path, find_class: ClassFinder, declared_unknown: set[str]) -> SampleTable:
    images_by_directory = read_classes(root)
    top_level_classes = {
        find_class(name): name
        for name, images in images_by_directory.items()
        if images and name not in declared_unknown
    }
    all_images: list[ImageRef] = []
    labels: list[int] = []
    directories: list[str] = []
    for name, images in images_by_directory.items():
        all_images += images
        label = UNKNOWN if name in declared_unknown else find_class(name)
        if label != UNKNOWN or name in declared_unknown:  # as in a fit, subdirectories inherit it
            labels += [label] * len(images)
            directories += [name] * len(images)
            continue
        paths = [_get_parent_names(image, root) for image in images]
        label_by_path = {
            path: _find_nested_class(path, find_class, top_level_classes)
            for path in dict.fromkeys(paths)
        }
        has_nested_classes = set(label_by_path.values()) != {UNKNOWN}
        labels += [label_by_path[path] for path in paths]
        directories += ["/".join(path) if has_nested_classes else name for path in paths]
    return replace(SampleTable.from_inputs(all_images, labels), directories=directories)


def _get_parent_names(image: ImageRef, root: Path) -> tuple[str, ...]:
    return Path(image.name).parent.relative_to(root).parts


def _find_nested_class(
    path: Sequence[str], find_class: ClassFinder, top_level_classes: dict[int, str]
) -> int:
    """Return the class that a component of `path` names, or UNKNOWN. Raise if it is ambiguous."""
    matches = {find_class(name): name for name in path}
    matches.pop(UNKNOWN, None)
    if len(matches) > 1:
        raise UTLError(
            f"The directory {'/'.join(path)} names two known classes, "
            f"{' and '.join(matches.values())}. Move its images to the directory of one."
        )
    for label, name in matches.items():
        if label in top_level_classes:
            raise UTLError(
                f"{'/'.join(path)} is ambiguous: the class {name} also has the directory "
                f"{top_level_classes[label]}. Move the images there, or pass --unknown {path[0]}."
            )
    return next(iter(matches), UNKNOWN)


def _check_for_typos(unmatched_names: Iterable[str], absent_names: Sequence[str]) -> None:
    similar_pairs = [
        f"'{name}' and '{class_name}'"
        for name in unmatched_names
        for class_name in absent_names
        if _are_similar(name, class_name)
    ]
    raise_if_errors(
        similar_pairs,
        "These names match no known class, but resemble one that has no test images. Rename each, "
        "or declare it unknown with --unknown NAME:",
    )


def _are_similar(first: str, second: str) -> bool:
    """Return whether the names may be variants or typos. Names with different numbers are not."""
    numbers = [list(map(int, re.findall(r"\d+", name))) for name in (first, second)]
    if all(numbers) and numbers[0] != numbers[1]:
        return False
    words = [get_stems(re.sub(r"[\W_]+", ",", name)) for name in (first, second)]
    if all(words) and (words[0] <= words[1] or words[1] <= words[0]):
        return True
    matcher = difflib.SequenceMatcher(None, normalize_name(first), normalize_name(second))
    return matcher.quick_ratio() >= TYPO_SIMILARITY and matcher.ratio() >= TYPO_SIMILARITY
