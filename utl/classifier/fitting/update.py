"""`utl update`: a new fit on a model's stored features, with samples added or classes removed."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from utl.classifier.fitting.config import FitConfig
from utl.classifier.fitting.encoding import encode_samples, group_frames, subsample_pool
from utl.classifier.fitting.pipeline import FitResult, fit_encoded, validate_inputs
from utl.classifier.fitting.recalibration import repeat_calibration
from utl.classifier.inputs.training_inputs import ClassNames, TrainingInputs
from utl.classifier.inputs.update_inputs import find_removed_classes, merge_classes
from utl.classifier.model import Label, Model, isolate_torch_modes
from utl.classifier.samples import SampleTable
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import UTLError, format_list, raise_if_errors
from utl.common.escaping import to_printable
from utl.metrics import UNKNOWN

REFIT_HINT = "Run utl fit on the original images and the new ones."

logger = logging.getLogger(__name__)


def update_model(
    model: Model, additions: TrainingInputs, remove: Sequence[Label] = (), skip_broken: bool = False
) -> FitResult:
    """Fit again on the samples of `model` without the classes `remove`, and on `additions`.

    No original image is read. An added image that the model already holds gets the added label.
    """
    metadata = model.metadata
    removed_classes = find_removed_classes(metadata, remove)
    training_index = _get_complete_index(model, removed_classes)
    config = FitConfig.from_model(model)
    classes, class_indices = merge_classes(metadata, additions.classes)
    with isolate_torch_modes(model.backbone):
        added, added_pool = (
            encode_samples(table, model.backbone, metadata.levels, skip_broken, metadata.crop)
            for table in (additions.samples, subsample_pool(additions.pool))
        )
    stored = training_index.to_samples()
    assert training_index.feature_indices is not None
    stored = stored.select_rows(training_index.feature_indices.argsort())
    stored = stored.select_rows(~torch.isin(stored.labels, torch.tensor([*removed_classes])))
    samples = _merge_samples(stored, _map_labels(added, class_indices), classes)
    # A class that lost all its samples is dropped. An added class without any is an error.
    samples, classes = _select_classes(samples, classes, {*samples.labels.tolist(), *class_indices})
    pool = subsample_pool(_concatenate_tables(training_index.to_pool_samples(), added_pool))

    inputs = TrainingInputs(classes, samples, pool)
    validate_inputs(inputs, config)
    result = fit_encoded(inputs, model.backbone, metadata.levels, config)
    updated = result.model
    assert updated.training_index is not None
    new_index = updated.training_index
    if pool.signatures is None:  # the pool's features are no longer tied to its content hashes
        new_index = new_index.with_pool_keys(training_index, added_pool)
    updated = replace(
        updated,
        metadata=replace(updated.metadata, options=metadata.options),
        training_index=new_index,
    )
    return result._replace(model=repeat_calibration(updated, model))


def _get_complete_index(model: Model, removed_classes: Collection[int]) -> TrainingSetIndex:
    """Return the training index, or raise if it lacks the features of a remaining sample."""
    training_index = model.training_index
    if training_index is None or training_index.features is None:
        raise UTLError(
            "utl update needs the features of the training images, which models from before "
            f"release 0.4.0 do not store. {REFIT_HINT}"
        )
    names = ["reject images", *model.metadata.labels]  # indexed by label + 1
    total_counts = (training_index.labels + 1).bincount(minlength=len(names)).tolist()
    stored_labels = training_index.labels[training_index.feature_indices]
    stored_counts = (stored_labels + 1).bincount(minlength=len(names)).tolist()
    incomplete = [
        f"{to_printable(name)}: {stored_counts[index]} of {total_counts[index]}"
        for index, name in enumerate(names)
        if stored_counts[index] < total_counts[index] and index - 1 not in removed_classes
    ]
    if training_index.is_pool_subsampled:
        assert training_index.pool_features is not None and training_index.pool_keys is not None
        pool_counts = f"{len(training_index.pool_features)} of {len(training_index.pool_keys)}"
        incomplete.append(f"unlabelled images: {pool_counts}")
    raise_if_errors(
        incomplete,
        f"utl update needs the features of all training images. {REFIT_HINT} The model stores:",
    )
    return training_index


def _map_labels(samples: SampleTable, class_indices: Sequence[int]) -> SampleTable:
    """Replace each known label i with `class_indices[i]`."""
    lookup = torch.tensor([*class_indices, UNKNOWN])  # UNKNOWN indexes the last element
    return replace(samples, labels=lookup[samples.labels])


def _merge_samples(stored: SampleTable, added: SampleTable, classes: ClassNames) -> SampleTable:
    """Concatenate the tables. As among the sources of a fit, an image gets its later label."""
    if stored.signatures is None or added.signatures is None:
        if len(stored) and len(added) and (stored.signatures is None) != (added.signatures is None):
            logger.warning(
                "The update mixes images and features, so the model records no paths or hashes."
            )
        return _concatenate_tables(stored, added)
    row_by_key = {image.key: row for row, image in enumerate(stored.images)}
    added_rows = [row for row, image in enumerate(added.images) if image.key in row_by_key]
    stored_rows = [row_by_key[added.images[row].key] for row in added_rows]
    old, new = stored.select_rows(stored_rows), added.select_rows(added_rows)
    names = [*classes.labels, "reject"]
    relabelled = [
        to_printable(f"{image.display_name}: {names[old_label]} to {names[new_label]}")
        for image, old_label, new_label in zip(
            new.images, old.labels.tolist(), new.labels.tolist(), strict=True
        )
        if old_label != new_label
    ]
    if relabelled:
        logger.warning("%s", format_list(relabelled, "Relabelling these training images:"))
    # A reviewed training image still sets the threshold, unless it moves to a new class, or into
    # or out of the known classes.
    has_moved = (old.is_known != new.is_known) | ~torch.isin(new.labels, stored.labels)
    is_picked = added.is_picked.clone()
    is_picked[added_rows] &= old.is_picked | has_moved
    user_groups = added.user_groups.clone()
    user_groups[added_rows] = new.user_groups.where(new.user_groups != 0, old.user_groups)
    is_kept = torch.ones(len(stored), dtype=torch.bool)
    is_kept[stored_rows] = False
    added = replace(added, is_picked=is_picked, user_groups=user_groups)
    return group_frames(_concatenate_tables(stored.select_rows(is_kept), added))


def _concatenate_tables(first: SampleTable, second: SampleTable) -> SampleTable:
    """Join two encoded tables. The result has signatures only if every row has one."""
    if not len(first) or not len(second):
        return first if len(first) else second
    signatures = None
    if first.signatures is not None and second.signatures is not None:
        signatures = torch.cat([first.signatures, second.signatures])
    return SampleTable(
        images=[*first.images, *second.images],
        labels=torch.cat([first.labels, second.labels]),
        user_groups=torch.cat([first.user_groups, second.user_groups]),
        is_picked=torch.cat([first.is_picked, second.is_picked]),
        features=torch.cat([first.features, second.features]),
        signatures=signatures,
    )


def _select_classes(
    samples: SampleTable, classes: ClassNames, class_indices: set[int]
) -> tuple[SampleTable, ClassNames]:
    """Keep the classes in `class_indices`, in the order that a new fit gives them."""
    sort_keys = classes.labels if isinstance(classes.labels[0], int) else classes.directories
    order = sorted(class_indices - {UNKNOWN}, key=sort_keys.__getitem__)
    if not order:
        raise UTLError("--remove leaves no class. Keep one, or add images of a new class.")
    new_indices = {old_index: new_index for new_index, old_index in enumerate(order)}
    lookup = [new_indices.get(index, UNKNOWN) for index in range(len(classes.labels))]
    selected = ClassNames(
        [classes.labels[index] for index in order],
        [classes.names[index] for index in order],
        [classes.directories[index] for index in order],
    )
    return _map_labels(samples, lookup), selected
