"""Exporting image lists and importing per-image scores, for code that cannot import UTL."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from utl.common.errors import UTLError
from utl.common.serialization import FileFormat
from utl.data.task import Task
from utl.experiments.metric_breakdown import GroundTruth
from utl.experiments.predictions import Predictions
from utl.experiments.results import Result, RunInfo, describe_task, get_ground_truth, make_result
from utl.images.image_ref import Sample

LISTS_FORMAT = FileFormat("image lists")
IMPORTED_SCORES_FORMAT = FileFormat("scores files")
RUN_FIELDS = ("fingerprint", "dataset", "split", "seed", "shots", "classes")
LISTS_FIELDS = (*RUN_FIELDS, "collection", "train", "test")

type JsonObject = Mapping[str, Any]


def check_lists_file(path: Path) -> None:
    """Raise if `path` is not writable, or is an existing file of another format."""
    LISTS_FORMAT.check_replaceable(path, *LISTS_FIELDS)


def export_lists(task: Task, path: Path) -> None:
    """Write the training and test image lists of `task` to `path`.

    A scores file refers to its lists by path, so the lists of another task are never overwritten.
    """
    check_lists_file(path)
    if path.is_file() and path.stat().st_size:
        existing_lists = _read_lists(path)
        if existing_lists["fingerprint"] != task.fingerprint:
            raise UTLError(
                f"{path} holds the lists of another run ({_format_task(existing_lists)}), whose "
                "scores would be attributed to this one. Pass a separate file for each run to -o."
            )
    content = describe_task(task)
    content["train"] = _serialize_samples(task.train)
    content["test"] = _serialize_samples(task.test)
    if ground_truth := get_ground_truth(task):
        for image, class_id in zip(content["test"], ground_truth.class_ids, strict=True):
            image["class"] = class_id
        for set_name, indices in ground_truth.outlier_indices.items():
            for index in indices:
                content["test"][index]["outlier_set"] = set_name
        content["class_names"] = ground_truth.class_names
    LISTS_FORMAT.write_json(path, content)


def _serialize_samples(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    return [{"path": str(image.as_file()), "label": label} for image, label in samples]


def _read_lists(path: Path) -> dict[str, Any]:
    lists = LISTS_FORMAT.read_json(path)
    if missing_fields := [name for name in LISTS_FIELDS if name not in lists]:
        raise UTLError(f"{path} was not written by utl export: it has no `{missing_fields[0]}`.")
    return lists


def _format_task(lists: JsonObject) -> str:
    return "{dataset}, {shots} shots, split {split}, seed {seed}".format_map(lists)


def import_scores(path: Path) -> Result:
    """Return the result for the scores file `path`. docs/dassl.md defines its format."""
    content = IMPORTED_SCORES_FORMAT.read_json(path)
    try:
        lists = _read_lists(path.parent / content["lists"])
        rows = _align_rows(path, content, lists)
        rule = _get_text_field(content, "score", "own").lower()
        predictions = Predictions(
            labels=[image["label"] for image in lists["test"]],
            predicted_labels=[int(row["prediction"]) for row in rows],
            scores={rule: [float(row["score"]) for row in rows]},
        )
        info = RunInfo(
            method=_get_text_field(content, "method"),
            entry_point="imported",
            backbone=_get_text_field(content, "backbone", "not given"),
            score=rule,
            augmentation=_get_text_field(content, "augmentation", "not given"),
            settings=dict(content.get("settings") or {}),
            code=str(content.get("code") or ""),
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise UTLError(
            f"{path} is not a valid scores file: {cause}. It needs `method`, `lists` (a file from "
            "utl export) and `images`, each with `path`, `prediction` and `score`."
        ) from error
    if mismatch := _find_mismatch(content, lists, rows):
        raise UTLError(
            f"{path} does not match {content['lists']} ({_format_task(lists)}): {mismatch}. Set "
            "`lists` to the file that the scores were computed from, and copy its `fingerprint`."
        )
    task_description = {name: lists[name] for name in (*RUN_FIELDS, "collection")}
    ground_truth = _read_ground_truth(lists)
    scores = {"classes": ground_truth and list(ground_truth.class_ids)} | predictions.to_dict()
    return make_result(info, task_description, predictions, ground_truth) | {"scores": scores}


def _get_text_field(content: JsonObject, name: str, default: str = "") -> str:
    """Return a stripped string field. Raise KeyError if it is blank and has no `default`."""
    text = str(content.get(name) or "").strip() or default
    if not text:
        raise KeyError(name)
    return text


def _align_rows(path: Path, content: JsonObject, lists: JsonObject) -> list[JsonObject]:
    """Validate the rows of a scores file, and return them in the order of the test list."""
    test_images = lists["test"]
    test_paths = {image["path"] for image in test_images}
    # File systems differ in the Unicode normalization of file names.
    listed_paths = {normalize(form, name): name for name in test_paths for form in ("NFC", "NFD")}
    listed_paths |= {name: name for name in test_paths}
    rows = {listed_paths.get(row["path"], row["path"]): row for row in content["images"]}
    row_count = len(content["images"])
    if set(rows) != test_paths or row_count not in (len(test_paths), len(test_images)):
        first_difference = min(test_paths ^ set(rows), default="a duplicate row")
        raise UTLError(
            f"{path} must score each of the {len(test_images)} test images in {content['lists']} "
            f"once, got {row_count} rows. The first difference: {first_difference}."
        )
    known_labels = range(len(lists["classes"]))
    for row in rows.values():
        if row["prediction"] not in known_labels:
            raise UTLError(
                f"Each `prediction` in {path} must be a known class, from 0 to {known_labels[-1]}, "
                f"got {row['prediction']!r}. Predict the nearest class for a rejected image too: "
                "only the score decides rejection."
            )
    return [rows[image["path"]] for image in test_images]


def _read_ground_truth(lists: JsonObject) -> GroundTruth | None:
    if "class_names" not in lists:  # lists exported by release 0.2.1
        return None
    outlier_indices = defaultdict(list)
    for index, image in enumerate(lists["test"]):
        if "outlier_set" in image:
            outlier_indices[image["outlier_set"]].append(index)
    class_ids = [image["class"] for image in lists["test"]]
    return GroundTruth(class_ids, lists["class_names"], outlier_indices)


def _find_mismatch(content: JsonObject, lists: JsonObject, rows: Sequence[JsonObject]) -> str:
    """Describe the first optional field of a scores file that contradicts its lists, if any."""
    for name in RUN_FIELDS:
        if str(content.get(name, lists[name])) != str(lists[name]):
            return f"its `{name}` is {content[name]}"
    for row, image in zip(rows, lists["test"], strict=True):
        if row.get("label", image["label"]) != image["label"]:
            return f"its `label` of {image['path']} is {row['label']}, expected {image['label']}"
    return ""
