"""The result files of a run, which are the same for `utl bench` and for Dassl."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import utl
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.common.files import hash_file, hash_json
from utl.common.serialization import FileFormat, NewerFormatError
from utl.data import unlabelled
from utl.data.task import ALL_SHOTS, Task
from utl.experiments.metric_breakdown import GroundTruth, compute_metric_breakdown
from utl.experiments.predictions import Predictions
from utl.experiments.source_hashes import HASH_LENGTH, SourceHashes, hash_task_inputs
from utl.metrics import METRICS

if TYPE_CHECKING:
    from utl.encoders.backbone import Backbone
    from utl.methods.base import Method
    from utl.training.run_config import RunConfig

RESULTS_FORMAT = FileFormat("results")
SCORES_FORMAT = FileFormat("run scores")
RESULTS_FILE = "results.json"
SCORES_FILE = "scores.json"
LOG_FILE = "log.txt"
STAGING_PREFIX = ".draft"  # of a run's subdirectory whose files will replace the run's
LIBRARIES = ("torch", "numpy", "pillow", "open_clip_torch", "timm")
# The stored values of notes["kind"], each with the attribute of `Method` that implies it.
METHOD_KINDS = {"transductive": "transductive", "stream": "adapts_to_stream", "adapted": "adapted"}
# The fields of results.json that every release has written, with their types.
REQUIRED_FIELDS = {
    **dict.fromkeys(("dataset", "method", "door", "backbone", "score", "augmentation"), str),
    **dict.fromkeys(("settings", "by_score"), dict),
    **dict.fromkeys(("split", "seed"), int),
    **dict.fromkeys(("fingerprint", "collection"), str | None),
    **dict.fromkeys(METRICS, int | float),
    "shots": int | str,
}

Result = dict[str, Any]  # the content of results.json


@dataclass(frozen=True)
class RunInfo:
    """What produced a result."""

    method: str
    entry_point: str  # "bench", "plugin", "stock" (an external trainer) or "imported"
    backbone: str
    score: str  # the score rule of the primary metrics
    augmentation: str
    settings: Mapping[str, Any]
    notes: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""  # one hash of all source files; empty if unknown
    sources: Mapping[str, str] = field(default_factory=dict)  # the hash of each file that it used
    # "method": the default of each setting. "benchmark": the defaults that differ on this one.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    pinned_backbone: str = ""  # `backbone` with its hub commits; empty if it has none

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the names that results.json and checkpoints store."""
        stored = {
            "method": self.method,
            "door": self.entry_point,
            "backbone": self.backbone,
            "score": self.score,
            "augmentation": self.augmentation,
            "settings": dict(self.settings),
            "notes": dict(self.notes),
            "code": self.code,
            "sources": dict(self.sources),
            "defaults": dict(self.defaults),
        }
        if self.pinned_backbone:
            stored["pinned_backbone"] = self.pinned_backbone
        return stored


def format_shots(shots: int) -> int | str:
    """Return the stored form of a shot count: the number, or "all"."""
    return "all" if shots == ALL_SHOTS else shots


def describe_config(
    config: RunConfig, backbone: Backbone, benchmark: str, track: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `settings`, `defaults` and `notes`, from which the tables label a row."""
    from utl.training.overrides import (
        build_default_config,  # imports PyTorch, which the tables avoid
    )

    method = config.method
    settings = {**config.get_result_settings(backbone), **track}
    method_defaults = build_default_config(method).keys
    benchmark_defaults = build_default_config(method, benchmark).keys
    keys = [key for key in settings if key in method_defaults and key != unlabelled.SOURCE_KEY]
    defaults = {
        "method": {key: method_defaults[key] for key in keys},
        "benchmark": {
            key: benchmark_defaults[key]
            for key in keys
            if benchmark_defaults[key] != method_defaults[key]
        },
    }
    notes = {"device": str(backbone.device)}
    if kinds := [kind for kind, attribute in METHOD_KINDS.items() if getattr(method, attribute)]:
        notes["kind"] = ", ".join(kinds)
    return {"settings": settings, "defaults": json.loads(json.dumps(defaults)), "notes": notes}


def describe_run(
    config: RunConfig,
    model: Method,
    task: Task,
    entry_point: str,
    code: SourceHashes,
    benchmark: str,
) -> RunInfo:
    from utl.learning.batch_source import describe_crops  # imports PyTorch

    backbone = model.backbone
    description = describe_config(config, backbone, benchmark, task.track)
    return RunInfo(
        method=model.name,
        entry_point=entry_point,
        backbone=backbone.name,
        score=config.score_rule,
        augmentation=model.describe_augmentation(describe_crops(config.crops)),
        settings=description["settings"],
        notes=description["notes"] | dict(model.notes),
        code=code.hash,
        sources=code.collect_hashes(),
        defaults=description["defaults"],
        pinned_backbone="" if backbone.pinned_name == backbone.name else backbone.pinned_name,
    )


def describe_task(task: Task) -> Result:
    return {
        "dataset": task.dataset,
        "split": task.split,
        "split_count": task.split_count,
        "seed": task.seed,
        "shots": format_shots(task.shots),
        "fingerprint": task.fingerprint,
        "inputs": hash_task_inputs(task),
        "collection": task.dataset_fingerprint,
        "classes": task.class_names,
        "chosen_shots": task.get_shot_file_names(),
    }


def get_ground_truth(task: Task | None) -> GroundTruth | None:
    """Return the ground truth of the test images, or None if their classes are not available."""
    if not task or not task.test_classes:
        return None
    class_names = {category.id: category.name for category in (*task.known, *task.unknown)}
    return GroundTruth(task.test_classes, class_names, task.outliers)


def make_result(
    info: RunInfo,
    task_description: Result,
    predictions: Predictions,
    ground_truth: GroundTruth | None,
) -> Result:
    """Return the content of results.json. `task_description` is as from `describe_task`."""
    if info.score not in predictions.scores:
        raise UTLError(
            f"{info.method} returned the scores {', '.join(predictions.scores)}, but not "
            f"'{info.score}'. List the names that its classifier returns in its `score_rules`."
        )
    breakdown = compute_metric_breakdown(predictions, info.score, ground_truth)
    return {
        **breakdown["by_score"][info.score],
        "test_images": len(predictions.labels),
        "utl_version": utl.__version__,
        **info.to_dict(),
        "added_scores": predictions.post_hoc_rules,
        **task_description,
        **breakdown,
    }


def format_result_lines(result: Result) -> list[str]:
    """Return the metrics as log lines that CoOp's parse_test_res.py can parse."""
    primary_rule = result["score"]
    lines = ["=> result", f"* total: {result['test_images']:,}", f"* score: {primary_rule}"]
    lines += _format_metrics(result, [*METRICS, "aupr"])
    for rule, metrics in result["by_score"].items():
        lines += _format_metrics(metrics, [*METRICS[1:], "aupr"], f"_{rule}")
    if "outlier_mean" in result:
        names = ["auroc", "fpr95"]
        for set_name, metrics in result["by_outlier_set"][primary_rule].items():
            lines += _format_metrics(metrics, names, f"_on_{set_name}")
        lines += _format_metrics(result["outlier_mean"][primary_rule], names, "_outliers")
    return lines


def _format_metrics(
    metrics: Mapping[str, float], names: Sequence[str], suffix: str = ""
) -> list[str]:
    return [f"* {name}{to_printable(suffix)}: {metrics[name]:.2f}%" for name in names]


def get_test_image_names(task: Task) -> list[str]:
    """Return the test images' path suffixes, at the smallest depth that keeps them distinct."""
    paths = [Path(sample.image.name).parts for sample in task.test]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def reject_newer_format(file_format: FileFormat, path: Path) -> None:
    """Raise if a later release wrote `path`. A missing or damaged file may be replaced."""
    try:
        file_format.read_json(path)
    except UTLError as error:
        if isinstance(error, NewerFormatError):
            raise


def write_result(
    directory: Path,
    result: Result,
    predictions: Predictions,
    task: Task | None,
    files: Sequence[Path] = (),
) -> None:
    """Write scores.json, and then results.json with the hashes of scores.json and of `files`."""
    ground_truth = get_ground_truth(task)
    scores = {
        "images": get_test_image_names(task) if task else None,
        "classes": list(ground_truth.class_ids) if ground_truth else None,
        **predictions.to_dict(),
    }
    SCORES_FORMAT.write_json(directory / SCORES_FILE, scores, indent=None)
    file_hashes = {
        Path(os.path.relpath(path, directory)).as_posix(): hash_file(path)
        for path in (directory / SCORES_FILE, *files)
    }
    versions = {library: version(library) for library in LIBRARIES}
    content = result | {"libraries": versions, "files": file_hashes}
    RESULTS_FORMAT.write_json(directory / RESULTS_FILE, content)


def read_result(path: Path) -> Result:
    result = RESULTS_FORMAT.read_json(path)
    if not _is_complete(result):
        raise UTLError(f"{path} is not the result of a run, or is damaged.")
    return result


def read_results(*output_directories: Path) -> tuple[list[Result], list[UTLError]]:
    """Return the results under `output_directories`, and an error for each unreadable one.

    Each result gets its directory under the key "folder". Runs with one `code` hash that read
    different versions of a file get different `code` values, so that they are not averaged.
    """
    results: list[Result] = []
    errors = []
    paths = [
        path for directory in output_directories for path in sorted(directory.rglob(RESULTS_FILE))
    ]
    for path in {path.resolve(): path for path in paths}.values():  # directories may overlap
        if path.parent.name.startswith(STAGING_PREFIX):
            continue
        try:
            results.append(read_result(path) | {"folder": str(path.parent)})
        except UTLError as error:
            errors.append(error)
    file_versions = defaultdict(set)
    for result in results:
        for name, file_hash in result.get("sources", {}).items():
            file_versions[result["code"], name].add(file_hash)
    for result in results:
        differing_hashes = [
            file_hash
            for name, file_hash in result.get("sources", {}).items()
            if len(file_versions[result["code"], name]) > 1
        ]
        if differing_hashes:
            result["code"] = hash_json([result["code"], differing_hashes], HASH_LENGTH)
    return results, errors


def _is_complete(result: Result) -> bool:
    for key, expected_type in REQUIRED_FIELDS.items():
        if key not in result or not isinstance(result[key], expected_type):
            return False
    return result["score"] in result["by_score"] and all(
        isinstance(metrics, dict) and isinstance(metrics.get(name), int | float)
        for metrics in result["by_score"].values()
        for name in METRICS
    )
