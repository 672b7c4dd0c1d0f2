"""Loading the task, the backbone and the model of a finished run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, reject_other_kinds
from utl.data.benchmarks import get_benchmark
from utl.data.task import ALL_SHOTS, Task
from utl.encoders.backbone import Backbone
from utl.experiments.inference_loop import predict_task
from utl.experiments.results import RESULTS_FILE, SCORES_FILE, SCORES_FORMAT, Result, read_result
from utl.experiments.source_hashes import hash_source_files
from utl.learning.support_set import SupportSet
from utl.methods.base import Method, Problem
from utl.training.config_values import load_method_settings
from utl.vocabulary.word_filter import WordFilter

# The difference that rounding on other hardware may cause, in standard deviations of the scores.
SCORE_TOLERANCE = 0.05
MOVED_DATA_HINT = "Pass their location with --root, --data, --known, --names or --outliers."


def find_run(directory: Path) -> Path:
    """Return `directory` if it is a run directory, or else the only run directory under it."""
    if reject_other_kinds(directory, FileKind.BENCH_RUN) is None and directory.is_file():
        raise UTLError(f"{directory} is a file. Pass a run directory.")
    run_directories = sorted(path.parent for path in directory.rglob(RESULTS_FILE))
    if directory in run_directories:
        return directory
    if not run_directories:
        raise UTLError(f"There is no finished run in {directory}. Create one with utl bench.")
    if len(run_directories) > 1:
        raise UTLError(
            f"{directory} holds {len(run_directories)} runs. Pass one of them, such as "
            f"{run_directories[0]}"
        )
    return run_directories[0]


def find_task(result: Result, source: Mapping[str, Any]) -> Task:
    """Rebuild the task of `result`.

    `source` has the data arguments that the run recorded. Missing ones are derived from `result`.
    """
    if source.get("known"):
        dataset = re.sub(r"-(base|known-.+)$", "", result["dataset"])
        num_known = 0
    else:
        dataset = re.sub(r"-\d+known$", "", result["dataset"])
        num_known = len(result["classes"]) if dataset != result["dataset"] else 0
    shots = ALL_SHOTS if result["shots"] == "all" else result["shots"]
    try:
        benchmark = get_benchmark(source.get("dataset", dataset), source.get("names"))
        benchmark = benchmark.with_known_classes(
            source.get("num_known", num_known), source.get("known", "")
        )
        benchmark = benchmark.with_outliers(source.get("outliers", ()))
        splits = benchmark.choose_splits([result["split"]])
        (task,) = benchmark.make_tasks(source.get("root", ""), splits, [shots], [result["seed"]])
    except UTLError as error:
        raise UTLError(f"Cannot find the run's images. {MOVED_DATA_HINT} {error}") from error
    if task.fingerprint != result["fingerprint"]:
        raise UTLError(
            f"The classes or images of {dataset} differ from the run's. {MOVED_DATA_HINT}"
        )
    return task


def load_feature_extractor(
    result: Result, patches: bool, backbone_name: str | None, device: str
) -> FeatureExtractor:
    """Load the run's backbone, from `backbone_name` if it is set, and verify its fingerprint."""
    settings = result["settings"]
    name = backbone_name or result.get("pinned_backbone") or settings["MODEL.BACKBONE.NAME"]
    fingerprint = settings["WEIGHTS"]
    backbone = Backbone.load(name, device, settings.get("MODEL.PRECISION", "float32"), fingerprint)
    if backbone.fingerprint != fingerprint:
        raise UTLError(
            f"{name} has the fingerprint {backbone.fingerprint}, but the run's weights had "
            f"{fingerprint}. Pass those with --backbone."
        )
    return FeatureExtractor(backbone, patches)


def load_run_model(
    directory: Path,
    method: type[Method],
    state_dict: Any,
    task: Task,
    feature_extractor: FeatureExtractor,
) -> Method:
    """Return the run's model. If its code has changed, it must still reproduce the run's scores."""
    result = read_result(directory / RESULTS_FILE)
    support_set = SupportSet(task.train, feature_extractor, task.seed)
    problem = Problem(task.class_names, support_set, WordFilter(task.unknown), state_dict)
    with suppress(KeyError, RuntimeError):  # the new code may expect other tensor names or shapes
        model = method.build(problem, load_method_settings(result["settings"], method)).eval()
        code = hash_source_files(method, include_plugin=result["door"] != "bench")
        if not code.find_changed_files(result.get("sources", {})):
            return model
        batch_size = result["settings"].get("DATALOADER.TEST.BATCH_SIZE", 100)
        rule, stored_scores = next(
            iter(SCORES_FORMAT.read_json(directory / SCORES_FILE)["scores"].items())
        )
        scores = predict_task(model, task, feature_extractor, batch_size).scores[rule]
        tolerance = SCORE_TOLERANCE * np.std(stored_scores)
        if np.allclose(np.sort(scores), np.sort(stored_scores), rtol=0, atol=tolerance):
            return model
    raise UTLError(
        f"The code of {method.name} has changed, and no longer reproduces the scores in "
        f"{directory}. Run it again with utl bench."
    )
