"""Readers of detection formats: COCO JSON, YOLO's data.yaml and MegaDetector's JSON."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from utl.common.errors import UTLError
from utl.data.records import SourceRow, resolve_path
from utl.images.file_discovery import list_images

MAX_BYTES = 1_000_000_000  # COCO's instances_train2017.json has 470 MB
DEFAULT_DETECTION_THRESHOLD = 0.2  # typical for MegaDetector 5, if a file recommends none

logger = logging.getLogger(__name__)


def _read_text(file: Path) -> str:
    if file.stat().st_size > MAX_BYTES:
        raise UTLError(f"{file} is over the limit of {MAX_BYTES:,} bytes for an annotation file.")
    return file.read_text(encoding="utf-8-sig")


def read_json_rows(file: Path, require_labels: bool) -> list[SourceRow]:
    """Read a COCO file or, unless `require_labels` is set, MegaDetector's output."""
    try:
        content = json.loads(_read_text(file))
        if "detection_categories" not in content:
            return list(_iter_coco_rows(file, content))
        if require_labels:
            raise UTLError(
                f"{file} is MegaDetector's output, which has no class labels. Pass it to "
                "utl predict, or label its boxes with utl review."
            )
        return list(_iter_megadetector_rows(file, content))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UTLError(
            f"Cannot read {file} as COCO annotations (images, annotations, categories) or as "
            f"MegaDetector's output: {error!r}."
        ) from error


def _iter_coco_rows(file: Path, content: Mapping[str, Any]) -> Iterator[SourceRow]:
    """`bbox` is [x, y, width, height] in pixels. A crowd region is not one object."""
    class_names = {category["id"]: str(category["name"]) for category in content["categories"]}
    images = {image["id"]: image for image in content["images"]}
    base = _find_coco_directory(file, [image["file_name"] for image in content["images"][:100]])
    annotations = [item for item in content["annotations"] if not item.get("iscrowd")]
    if crowd_count := len(content["annotations"]) - len(annotations):
        logger.info("Skipping the %d crowd annotations of %s", crowd_count, file)
    for index, annotation in enumerate(annotations):
        image = images[annotation["image_id"]]
        x, y, width, height = map(float, annotation["bbox"])
        has_size = image.get("width") and image.get("height")
        yield SourceRow(
            f"annotation {annotation.get('id', index)}",
            resolve_path(base, image["file_name"]),
            class_names[annotation["category_id"]],
            box=(x, y, x + width, y + height),
            declared_size=(int(image["width"]), int(image["height"])) if has_size else None,
        )


def _find_coco_directory(file: Path, file_names: list[str]) -> str:
    """Return the image directory, which COCO's format does not record."""
    parent = file.absolute().parent
    subset = file.stem.rpartition("_")[2]  # instances_val2017.json belongs to val2017/
    directories = [parent, parent / "images", parent / "data", parent.parent / "images" / subset]
    directories += [parent.parent / subset, parent.parent / "images", parent.parent]

    def count_files(directory: Path) -> int:
        return sum(Path(resolve_path(str(directory), name)).is_file() for name in file_names)

    directory = max(directories, key=count_files)
    return str(file.parent if directory == parent else directory)


def _iter_megadetector_rows(file: Path, content: Mapping[str, Any]) -> Iterator[SourceRow]:
    """`bbox` is [x, y, width, height] in fractions of the image size."""
    detector = content.get("info", {}).get("detector_metadata") or {}
    threshold = float(detector.get("typical_detection_threshold", DEFAULT_DETECTION_THRESHOLD))
    logger.info("Using the detections of %s with a confidence of at least %g", file, threshold)
    for image in content["images"]:
        if image.get("failure"):
            logger.warning("Skipping %s, on which the detector failed", image["file"])
        for index, detection in enumerate(image.get("detections") or (), start=1):
            if detection["conf"] >= threshold:
                x, y, width, height = map(float, detection["bbox"])
                yield SourceRow(
                    f"detection {index}",
                    resolve_path(str(file.parent), image["file"]),
                    box=(x, y, x + width, y + height),
                    is_normalized=True,
                )


def read_yolo_rows(file: Path, subset: str) -> list[SourceRow]:
    """Read the subset "train", or "test", for which `val` is used if the file has no `test`."""
    try:
        # Every scalar stays text, or the class `no` would be False.
        config = yaml.load(_read_text(file), yaml.BaseLoader)
        names = config["names"]
        items = names.items() if isinstance(names, dict) else enumerate(names)
        class_names = {int(index): name for index, name in items}
        key = subset if config.get(subset, "") not in ("", "null", "~", []) else "val"
        entries = config[key if subset == "test" else subset]
        logger.info("Using the subset '%s' of %s", key, file)
        root = file.parent / config.get("path", "")
        if not root.is_dir():  # it was relative to the data directory of the training tool
            root = file.parent
        return [
            row
            for entry in (entries if isinstance(entries, list) else [entries])
            for image_path in _list_yolo_images(root, entry)
            for row in _iter_yolo_boxes(image_path, class_names)
        ]
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
        raise UTLError(
            f"Cannot read {file} as YOLO's data.yaml (names, train, val): {error!r}."
        ) from error


def _list_yolo_images(root: Path, entry: str) -> list[str]:
    """`entry` is a directory, or a text file of paths. Roboflow prefixes it with a false ../."""
    path = root / entry
    if not path.exists():
        path = root / entry.removeprefix("../")
    if path.is_dir():
        return [image.name for image in list_images(path)]
    lines = filter(None, map(str.strip, _read_text(path).splitlines()))
    return [resolve_path(str(path.parent), line) for line in lines]


def _iter_yolo_boxes(image_path: str, class_names: Mapping[int, str]) -> Iterator[SourceRow]:
    """A line is `class x_center y_center width height`, or `class` and a polygon, in fractions."""
    parts = list(Path(image_path).absolute().with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    label_file = Path(*parts)
    if not label_file.is_file():  # a background image
        return
    for line_number, line in enumerate(_read_text(label_file).splitlines(), start=1):
        if not line.strip():
            continue
        location = f"line {line_number} of {label_file}"
        try:
            class_index, *values = map(float, line.split())
            label = class_names[class_index]  # type: ignore[index]  # 1.0 equals 1
            box = _parse_yolo_box(values)
        except (ValueError, KeyError) as error:
            raise UTLError(
                f"Cannot read {location}. Expected a class index from 0 to {max(class_names)}, "
                "and a box or a polygon in fractions from 0 to 1."
            ) from error
        yield SourceRow(location, image_path, label, box=box, is_normalized=True)


def _parse_yolo_box(values: list[float]) -> tuple[float, float, float, float]:
    if len(values) % 2 or len(values) < 4 or not all(-1 <= value <= 2 for value in values):
        raise ValueError(values)
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
