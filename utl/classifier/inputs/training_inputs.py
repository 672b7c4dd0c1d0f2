"""The inputs of a fit: class names, labelled and reject samples, and the unlabelled pool."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utl.classifier.inputs.validation import (
    InputError,
    Inputs,
    find_images,
    normalize_features,
    to_labels,
)
from utl.classifier.model import Label
from utl.classifier.samples import SampleTable
from utl.classifier.sorting.clustering import get_class_name
from utl.common.errors import UTLError, raise_if_errors
from utl.common.escaping import to_printable
from utl.common.name_normalization import normalize_name
from utl.data.class_names import NameIndex, read_names, resolve_class_names
from utl.data.csv_manifest import normalize_group_name
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL, ImageRecord
from utl.data.sources import check_single_class, resolve_source
from utl.images.boxes import Box
from utl.images.class_directories import decode_directory_name, read_classes
from utl.metrics import UNKNOWN

# Normalized class names that suggest a heterogeneous class.
CATCH_ALL_NAMES = {
    *("unknown", "unknowns", "other", "others", "misc", "miscellaneous", "none", "noneoftheabove"),
    *("rejects", "negatives", "outliers", "ood"),
}
ALL_PICKED_MESSAGE = (
    "Images that were picked for review are a biased sample, and too few other images remain to "
    "set the threshold. Also pass the model's training images. If you reviewed all of your images, "
    "remove the column 'picked for review' from the manifest."
)

logger = logging.getLogger(__name__)


class ClassNames(NamedTuple):
    """The three names of each class."""

    labels: Sequence[Label]  # returned by predictions
    names: Sequence[str]  # read by the text encoder
    directories: Sequence[str]  # the directory's name, or the label in a manifest

    def warn_about_catch_all_classes(self) -> None:
        for directory, label in zip(self.directories, self.labels, strict=True):
            if {normalize_name(directory), normalize_name(str(label))} & CATCH_ALL_NAMES:
                logger.warning(
                    "'%s' is trained as a class. A heterogeneous class raises the false-accept "
                    "rate, so if these images should be rejected, pass them with --reject.",
                    to_printable(directory),
                )


class TrainingInputs(NamedTuple):
    classes: ClassNames
    samples: SampleTable  # labelled and reject samples
    pool: SampleTable  # unlabelled samples

    @classmethod
    def from_paths(
        cls,
        sources: Sequence[Path],
        names: Path | Mapping[str, str] | None = None,
        reject_paths: Sequence[Path] = (),
        pool_paths: Sequence[Path] = (),
        columns: Sequence[str] = (),
    ) -> TrainingInputs:
        """Read `sources`, each a manifest or a directory of class directories.

        A reject or pool directory may lie among the class directories. A source inside a pool
        directory keeps its labels.
        """
        sources = [resolve_source(source, columns) for source in sources]
        source_records = [_read_records(source, columns) for source in sources]
        unpicked = [
            [record for record in group if not record.is_picked] for group in source_records
        ]
        picked = [[record for record in group if record.is_picked] for group in source_records]
        records = merge_records(unpicked)
        if not records:
            raise UTLError(ALL_PICKED_MESSAGE)
        for path in reject_paths:
            records = _drop_classes_inside(records, path)
            if not records:
                raise UTLError(
                    f"--reject {path} contains all classes. Pass a directory of other images."
                )
            for source in sources:
                if source.is_dir() and _is_inside(source, path):
                    raise UTLError(f"--reject {path} contains the source {source}. Move one.")
            records += [ImageRecord(image, REJECT_LABEL) for image in find_images(path)]
        pool = [record.image for record in records if record.label == UNLABELLED_LABEL]
        for path in pool_paths:
            declared_labels = {
                record.label
                for source, group in zip(sources, source_records, strict=True)
                if source.is_file() or _is_inside(source, path)
                for record in group
            }
            records = _drop_classes_inside(records, path, declared_labels) or records
            pool += find_images(path)
        _check_layouts(sources, source_records, {record.label for record in records})
        # Annotations of a review override the other sources, in any order of `sources`.
        records = merge_records([records, *picked])
        records = [record for record in records if record.label != UNLABELLED_LABEL]
        directories = sorted({record.label for record in records} - {REJECT_LABEL})
        if not directories:
            raise UTLError(f"No image in {sources[0]} has a class label. Label some images.")
        labels = resolve_class_names(directories, names)
        classes = ClassNames(labels, list(map(get_class_name, labels)), directories)
        return cls.from_records(records, classes, pool)

    @classmethod
    def from_records(
        cls, records: Sequence[ImageRecord], classes: ClassNames, pool: Inputs
    ) -> TrainingInputs:
        """Convert `records`, each labelled with one of `classes.directories` or as a reject."""
        class_indices = {directory: index for index, directory in enumerate(classes.directories)}
        class_indices = {REJECT_LABEL: UNKNOWN} | class_indices
        samples = SampleTable.from_inputs(
            [record.image for record in records],
            [class_indices[record.label] for record in records],
            [record.group for record in records],
            [record.is_picked for record in records],
        )
        return cls(classes, samples, SampleTable.from_inputs(pool))

    @classmethod
    def from_arrays(
        cls,
        inputs: Inputs,
        labels: Sequence[Any],
        names: Path | Mapping[Any, str] | None = None,
        groups: Iterable[Any] | None = None,
    ) -> TrainingInputs:
        """Convert a label, and optionally a group, per input. None, NaN and "" mean no group."""
        group_values = [None] * len(labels) if groups is None else to_labels(groups)
        for parameter, values in (("y", labels), ("groups", group_values)):
            if len(values) != len(inputs) or not values:
                raise InputError(
                    f"X has {len(inputs)} samples, and {parameter} has {len(values)} values. "
                    "Pass one value per sample."
                )
        if {type(label) for label in labels} not in ({str}, {int}) or UNKNOWN in labels:
            raise InputError(
                "Unknown label type: y must be all strings, or all integers other than -1, which "
                "means unknown. Pass images to reject as `reject`."
            )
        class_indices = {label: index for index, label in enumerate(sorted(set(labels)))}
        directories = list(map(str, class_indices))
        if not all(map(str.strip, directories)):
            raise InputError("y has a blank label. Name that class, or remove its samples.")
        name_mapping = read_names(names, directories) if isinstance(names, Path) else names or {}
        name_by_directory = {str(label): name for label, name in name_mapping.items()}
        if name_by_directory and name_by_directory.keys().isdisjoint(directories):
            raise InputError(f"No key of names is a label of y, such as {labels[0]!r}.")
        class_names = [name_by_directory.get(directory, directory) for directory in directories]
        samples = SampleTable.from_inputs(
            inputs,
            [class_indices[label] for label in labels],
            list(map(normalize_group_name, group_values)),
        )
        classes = ClassNames(list(class_indices), class_names, directories)
        return cls(classes, samples, SampleTable.from_inputs(()))

    def with_rejects(self, rejects: Inputs) -> TrainingInputs:
        """Return a copy with `rejects` appended to the samples."""
        if not len(rejects):
            raise UTLError("`reject` is empty. Pass images, or omit it.")
        samples = self.samples
        if samples.is_encoded != isinstance(rejects, Tensor):
            raise UTLError("X and `reject` must both be images, or both be features.")
        inputs: Inputs
        if isinstance(rejects, Tensor):
            reject_features = normalize_features(rejects, samples.features.shape[1])
            inputs = torch.cat([samples.features, reject_features])
        else:
            inputs = [*samples.images, *rejects]
        samples = SampleTable.from_inputs(
            inputs,
            samples.labels.tolist() + [UNKNOWN] * len(rejects),
            samples.user_groups.tolist() + [0] * len(rejects),
            samples.is_picked.tolist() + [False] * len(rejects),
        )
        return self._replace(samples=samples)

    def with_pool(self, pool: Inputs) -> TrainingInputs:
        if not len(pool):
            raise InputError("`unlabelled` is empty. Pass images, or omit it.")
        return self._replace(pool=SampleTable.from_inputs(pool))


def read_source(source: Path, columns: Sequence[str] = ()) -> list[ImageRecord]:
    """Return the records of a manifest, or of a directory of class directories."""
    source = resolve_source(source, columns)
    records = _read_records(source, columns)
    if source.is_dir():
        check_single_class(source, records)
    return records


def _check_layouts(
    sources: Sequence[Path], source_records: Sequence[list[ImageRecord]], labels: Collection[str]
) -> None:
    """Check each directory that adds one class, unless another source confirms that class."""
    for index, (source, records) in enumerate(zip(sources, source_records, strict=True)):
        other_sources = [*source_records[:index], *source_records[index + 1 :]]
        other_labels = {record.label for group in other_sources for record in group}
        kept_records = [record for record in records if record.label in labels]
        if source.is_dir() and any(record.label not in other_labels for record in kept_records):
            check_single_class(source, kept_records)


def _is_inside(path: Path, directory: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())


def _read_records(source: Path, columns: Sequence[str]) -> list[ImageRecord]:
    if source.is_file():
        return read_manifest(source, columns, subset="train")
    images_by_class = read_classes(source)
    empty_directories = [source / name for name, images in images_by_class.items() if not images]
    raise_if_errors(
        empty_directories, "These directories have no images. Add some, or remove them:"
    )
    return [
        ImageRecord(image, name) for name, images in images_by_class.items() for image in images
    ]


def merge_records(sources: Sequence[list[ImageRecord]]) -> list[ImageRecord]:
    """Merge `sources`. A class keeps its first spelling, and a file gets its last label."""
    merged = sources[0]
    for source in filter(None, sources[1:]):
        records = [record for record in source if not record.is_skipped]
        labels = list(dict.fromkeys(record.label for record in merged))
        name_index = NameIndex(labels, map(decode_directory_name, labels))
        label_indices = {
            label: name_index.find_index(label) for label in {r.label for r in records}
        }
        old_entries = [(_get_sample_id(record), record) for record in merged]
        new_entries = [(_get_sample_id(record), record) for record in records]
        old_by_path = dict(old_entries)
        new_paths = {path for path, _ in new_entries}
        merged = [record for path, record in old_entries if path not in new_paths]
        for path, record in new_entries:
            label_index = label_indices[record.label]
            if label_index is not None:
                record = record._replace(label=labels[label_index])
            if old := old_by_path.get(path):
                # A reviewed training image still sets the threshold, or the lowest scores would be
                # missing, unless it moves to a new class, or into or out of the known classes.
                has_moved = label_index is None or _get_role(old.label) != _get_role(record.label)
                is_picked = record.is_picked and (old.is_picked or has_moved)
                record = record._replace(group=record.group or old.group, is_picked=is_picked)
            merged.append(record)
    return merged


def _get_sample_id(record: ImageRecord) -> tuple[str, Box | None]:
    return os.path.realpath(record.image.name), record.image.box


def _get_role(label: str) -> str:
    return label if label in (REJECT_LABEL, UNLABELLED_LABEL) else "known"


def _drop_classes_inside(
    records: list[ImageRecord], directory: Path, exempt_labels: Collection[str] = ()
) -> list[ImageRecord]:
    """Drop the labels whose images are all in `directory`. Return [] if no class remains."""
    parents = {(record.label, os.path.dirname(record.image.name)) for record in records}
    labels = {label for label, parent in parents if not _is_inside(Path(parent), directory)}
    labels.update(exempt_labels)
    if not labels - {REJECT_LABEL, UNLABELLED_LABEL}:
        return []
    return [record for record in records if record.label in labels]
