"""`--sort-into`: copy images to one directory per prediction, in the layout that a fit reads."""

from __future__ import annotations

import io
import logging
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch

from utl.classifier.model import ImagePrediction, Label, Model
from utl.classifier.sorting.clustering import (
    CLUSTER_DIRECTORY_PATTERN,
    cluster_features,
    format_cluster_directory,
    suggest_names,
)
from utl.common.errors import UTLError
from utl.common.files import check_writable, write_atomically
from utl.images.class_directories import encode_directory_name
from utl.images.decoding import open_header
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef
from utl.metrics import UNKNOWN

OUTLIER_DIRECTORY = "unlabelled"  # for unknown images in no cluster. A fit skips this directory
MAX_NAME_BYTES = 200

logger = logging.getLogger(__name__)


class Sorter:
    """Copies images, and boxes as PNG crops, into `output_directory`. No file is overwritten.

    It skips the model's reject images, and any image that is already below `output_directory`, so
    that a second run preserves the user's corrections.
    """

    def __init__(self, model: Model, output_directory: Path, images: Sequence[ImageRef]) -> None:
        if os.path.lexists(output_directory) and not output_directory.is_dir():
            raise UTLError(f"--sort-into {output_directory} is not a directory. Pass another path.")
        check_writable(output_directory / uuid.uuid4().hex)
        self.model = model
        self.output_directory = output_directory
        self.copy_counts: Counter[str] = Counter()  # per subdirectory
        self.skipped_count = 0
        self._class_directories = _assign_class_directories(model.metadata.labels)
        # Reuse a class's training directory if the output already has one of that name.
        existing_names = {path.name for path in output_directory.glob("*/")}
        existing_names -= set(self._class_directories.values())
        for label, directory in zip(
            model.metadata.labels, model.metadata.class_directories, strict=True
        ):
            if directory in existing_names:
                self._class_directories[label] = directory
        self._skipped_keys = self._find_sorted_keys(images) if output_directory.is_dir() else set()
        if training_index := model.training_index:
            for key, index in training_index.index_by_key.items():
                if training_index.labels[index] == UNKNOWN:
                    self._skipped_keys.add(key)
        self._collision_counts: Counter[Path] = Counter()
        self._pending_unknowns: list[ImagePrediction] = []

    def add_prediction(self, result: ImagePrediction) -> None:
        """Copy a known image now, or queue an unknown one for `flush_unknowns`."""
        label = result.prediction.label
        if self._is_skipped(result.image):
            self.skipped_count += 1
        elif label is None:
            self._pending_unknowns.append(result._replace(features=result.features.clone()))
        else:
            self._copy_image(result.image, self._class_directories[label])

    def _is_skipped(self, image: ImageRef) -> bool:
        if image.key in self._skipped_keys:
            return True
        if not (image.box and self._skipped_keys):
            return False
        return ImageRef(image.name, data=_encode_crop(image)).key in self._skipped_keys

    def flush_unknowns(self) -> None:
        """Cluster the queued unknown images, and copy them."""
        if not self._pending_unknowns:
            return
        metadata = self.model.metadata
        backbone = self.model.backbone
        features = torch.stack([result.features for result in self._pending_unknowns])
        clusters = cluster_features(features, metadata.class_distance)
        names: Sequence[str | None] = [None] * len(clusters)
        if clusters and backbone.has_text:
            logger.info("Naming %d clusters of unknown images", len(clusters))
            names = suggest_names(backbone, [features[i] for i in clusters], metadata.class_names)
        directories = [OUTLIER_DIRECTORY] * len(features)
        for number, indices, name in zip(
            count(self._get_max_cluster_number() + 1), clusters, names
        ):
            for index in indices:
                directories[index] = to_directory_name(format_cluster_directory(number, name))
        for result, directory in zip(self._pending_unknowns, directories, strict=True):
            self._copy_image(result.image, directory)
        self._pending_unknowns = []

    def _find_sorted_keys(self, images: Sequence[ImageRef]) -> set[str]:
        """Return the content hashes of the images that are already sorted.

        One of the input `images` may itself be below the output directory. It counts as sorted
        only if it is in the subdirectory of a prediction, or duplicates an input from outside.
        """
        inputs = {os.path.realpath(image.name): image for image in images if image.is_file}
        directories = {OUTLIER_DIRECTORY, *self._class_directories.values()}
        sorted_images: list[ImageRef] = []
        unsorted_inputs: list[ImageRef] = []
        for image in list_images(self.output_directory):
            directory = Path(image.name).relative_to(self.output_directory).parts[0]
            is_input = inputs.pop(os.path.realpath(image.name), None) is not None
            is_sorted = directory in directories or CLUSTER_DIRECTORY_PATTERN.fullmatch(directory)
            if is_input and not is_sorted:
                unsorted_inputs.append(image)
            else:
                sorted_images.append(image)
        keys = _hash_images(sorted_images)
        if unsorted_inputs:
            keys |= _hash_images(unsorted_inputs) & _hash_images(inputs.values())
        return keys

    def _get_max_cluster_number(self) -> int:
        existing_names = [path.name for path in self.output_directory.glob("*")]
        names = [*self._class_directories.values(), *existing_names]
        matches = filter(None, map(CLUSTER_DIRECTORY_PATTERN.fullmatch, names))
        return max((int(match[1]) for match in matches), default=0)

    def _copy_image(self, image: ImageRef, directory: str) -> None:
        source = Path(image.name)
        stem = _truncate_name(source.stem).lstrip(".") or "image"
        suffix = source.suffix if image.is_file else _detect_suffix(image)
        if image.box:
            stem = "_".join([stem, *map(str, image.box)])
            suffix = ".png"
        preferred_path = self.output_directory / directory / f"{stem}{suffix}"
        path = preferred_path
        while os.path.lexists(path):
            self._collision_counts[preferred_path] += 1
            number = self._collision_counts[preferred_path] + 1
            path = preferred_path.with_stem(f"{preferred_path.stem} ({number})")
        write_atomically(path, _encode_crop(image) if image.box else image.read_bytes())
        if image.is_file:
            stat = source.stat()
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        self.copy_counts[directory] += 1


def _encode_crop(image: ImageRef) -> bytes:
    buffer = io.BytesIO()
    image.open().save(buffer, "PNG")
    return buffer.getvalue()


def _hash_images(images: Iterable[ImageRef]) -> set[str]:
    """Return the content hashes of the readable `images`."""
    keys = set()
    for image in images:
        with suppress(UTLError):
            keys.add(image.key)
    return keys


def _detect_suffix(image: ImageRef) -> str:
    """Return the file suffix for the content of an in-memory image."""
    if image.array is not None:
        return ".ppm"
    with open_header(io.BytesIO(image.read_bytes())) as pil_image:
        return f".{str(pil_image.format).lower()}"


def _truncate_name(name: str) -> str:
    name = name[:MAX_NAME_BYTES]
    while len(os.fsencode(name)) > MAX_NAME_BYTES:
        name = name[:-1]
    return name


def to_directory_name(label: str) -> str:
    return encode_directory_name(_truncate_name(label))


def _assign_class_directories(labels: Sequence[Label]) -> dict[Label, str]:
    """Return a directory name per label, distinct even on a case-insensitive file system."""
    directories = {}
    name_counts = Counter[str]()
    for label in labels:
        name = to_directory_name(str(label))
        name_counts[name.casefold()] += 1
        number = name_counts[name.casefold()]
        directories[label] = name if number == 1 else f"{name} ({number})"
    return directories
