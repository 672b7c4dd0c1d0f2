"""The inputs of `utl update`, and the classes of the updated model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from utl.classifier.inputs.training_inputs import (
    ClassNames,
    TrainingInputs,
    merge_records,
    read_source,
)
from utl.classifier.inputs.validation import InputError
from utl.classifier.model import Label, ModelMetadata
from utl.classifier.sorting.clustering import get_class_name
from utl.common.errors import format_list
from utl.common.escaping import to_printable
from utl.data.class_names import NameIndex, resolve_class_names
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL
from utl.images.class_directories import decode_directory_name


def read_additions(
    metadata: ModelMetadata,
    sources: Sequence[Path],
    names: Path | Mapping[str, str] | None = None,
    columns: Sequence[str] = (),
) -> TrainingInputs:
    """Read `sources` as a fit does, except that they need no class. `names` names new classes."""
    records = merge_records([[], *(read_source(source, columns) for source in sources)])
    pool = [record.image for record in records if record.label == UNLABELLED_LABEL]
    records = [record for record in records if record.label != UNLABELLED_LABEL]
    directories = sorted({record.label for record in records} - {REJECT_LABEL})
    name_index = NameIndex(metadata.class_directories, metadata.labels)
    new_directories = [name for name in directories if _find_class(name_index, name) is None]
    new_labels = resolve_class_names(new_directories, names) if new_directories else []
    label_by_directory = dict(zip(new_directories, new_labels, strict=True))
    labels = [label_by_directory.get(directory, directory) for directory in directories]
    classes = ClassNames(labels, list(map(get_class_name, labels)), directories)
    return TrainingInputs.from_records(records, classes, pool)


def find_removed_classes(metadata: ModelMetadata, labels: Iterable[Label]) -> set[int]:
    """Return the class index of each of `labels`, which may be a directory, in any spelling."""
    name_index = NameIndex(metadata.labels, metadata.class_directories)
    class_indices = set()
    for label in labels:
        if (class_index := _find_class(name_index, str(label))) is None:
            summary = f"--remove '{to_printable(label)}' is no class of the model. Its classes are:"
            raise InputError(format_list(list(map(to_printable, metadata.labels)), summary))
        class_indices.add(class_index)
    return class_indices


def merge_classes(metadata: ModelMetadata, added: ClassNames) -> tuple[ClassNames, list[int]]:
    """Return the model's classes followed by the new ones, and the index of each of `added`."""
    name_index = NameIndex(metadata.class_directories, metadata.labels)
    labels = list(metadata.labels)
    names = list(metadata.class_names)
    directories = list(metadata.class_directories)
    class_indices = []
    for label, name, directory in zip(*added, strict=True):
        class_index = _find_class(name_index, directory, str(label))
        if class_index is None:
            class_index = len(labels)
            labels.append(label)
            names.append(name)
            directories.append(directory)
        class_indices.append(class_index)
    if isinstance(labels[0], int):
        integer_labels = {d: x for d, x in zip(directories, labels, strict=True) if type(x) is int}
        labels = list(assign_integer_labels(directories, integer_labels))
    else:
        labels = list(map(str, labels))
    return ClassNames(labels, names, directories), class_indices


def assign_integer_labels(directories: Sequence[str], labels: Mapping[str, int]) -> list[int]:
    """Return each directory's entry in `labels`, the number in its name, or an unused number."""
    assigned = {name: int(name) for name in directories if name.isdecimal()} | dict(labels)
    for directory in directories:
        assigned.setdefault(directory, 1 + max(0, *assigned.values()))
    return [assigned[directory] for directory in directories]


def _find_class(name_index: NameIndex, *spellings: str) -> int | None:
    indices = (name_index.find_index(decode_directory_name(name)) for name in spellings)
    return next((index for index in indices if index is not None), None)
