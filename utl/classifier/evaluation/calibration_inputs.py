"""Reading the known and reject images of `utl calibrate`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from utl.classifier.evaluation.ground_truth import create_class_finder, read_test_samples
from utl.classifier.inputs.training_inputs import ClassNames, TrainingInputs
from utl.classifier.inputs.validation import Inputs, find_images
from utl.classifier.model import ModelMetadata
from utl.classifier.samples import NO_LABEL, SampleTable
from utl.common.errors import UTLError, raise_if_errors
from utl.common.escaping import to_printable
from utl.data.manifest import read_manifest
from utl.data.records import REJECT_LABEL, UNLABELLED_LABEL
from utl.data.sources import resolve_source
from utl.metrics import UNKNOWN


def read_calibration_samples(
    metadata: ModelMetadata, source: Path, columns: Sequence[str] = (), rejects: Inputs = ()
) -> SampleTable:
    """Read a manifest or a directory of known images, whose labels are optional.

    `rejects` are appended. They may lie inside `source`.
    """
    source = resolve_source(source, columns)
    if source.is_dir():
        samples = _read_directory(metadata, source)
    else:
        samples = _read_manifest(metadata, source, columns)
    if samples.is_picked.any():
        raise UTLError(
            f"{source} has images that were picked for review, which would bias the threshold. "
            "Pass a random sample of known images."
        )
    samples = _drop_files(samples, rejects)
    unknown_names = {
        to_printable(samples.directories[row])
        for row in (~samples.is_known).nonzero()[:, 0].tolist()
        if samples.directories[row] != REJECT_LABEL
    }
    raise_if_errors(
        sorted(unknown_names), "These are not known classes. Remove them, or pass them to --reject:"
    )
    return append_rejects(samples, rejects)


def append_rejects(samples: SampleTable, rejects: Inputs) -> SampleTable:
    """Return the table of `samples` and `rejects`, which are both images or both features."""
    if not samples.is_known.any():
        raise UTLError("The calibration set has no known images. Pass images of each class.")
    if not len(rejects):
        return samples
    return TrainingInputs(ClassNames((), (), ()), samples, samples).with_rejects(rejects).samples


def _read_directory(metadata: ModelMetadata, root: Path) -> SampleTable:
    find_class = create_class_finder(metadata)
    images = find_images(root)
    parents = {Path(image.name).relative_to(root).parent for image in images}
    if all(find_class(name) == UNKNOWN for parent in parents for name in parent.parts):
        return SampleTable.from_inputs(images)
    return read_test_samples(root, metadata)


def _read_manifest(metadata: ModelMetadata, file: Path, columns: Sequence[str]) -> SampleTable:
    find_class = create_class_finder(metadata)
    records = read_manifest(file, columns, require_labels=False)
    records = [record for record in records if record.label != UNLABELLED_LABEL]
    samples = SampleTable.from_inputs(
        [record.image for record in records],
        [find_class(record.label) if record.label else NO_LABEL for record in records],
        [record.group for record in records],
        [record.is_picked for record in records],
    )
    return replace(samples, directories=[record.label for record in records])


def _drop_files(samples: SampleTable, rejects: Inputs) -> SampleTable:
    """Return `samples` without the files in `rejects`."""
    if isinstance(rejects, Tensor):
        return samples
    reject_ids = {(os.path.realpath(image.name), image.box) for image in rejects if image.is_file}
    is_kept = [(os.path.realpath(i.name), i.box) not in reject_ids for i in samples.images]
    return samples.select_rows(torch.tensor(is_kept, dtype=torch.bool))
