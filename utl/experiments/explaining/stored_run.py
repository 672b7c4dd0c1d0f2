"""`utl.load_run`: the trained method of a run directory or a Dassl checkpoint, without its data."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from utl.common.dynamic_import import is_user_file
from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, reject_other_kinds
from utl.experiments import dassl_checkpoints
from utl.experiments.explaining.run_loader import find_run, load_feature_extractor
from utl.experiments.results import RESULTS_FILE, Result, read_result
from utl.experiments.run_writer import MODEL_FILE, RUN_MODEL_FORMAT
from utl.experiments.source_hashes import hash_source_files
from utl.learning.support_set import SupportSet
from utl.methods import get_installed_methods, load_methods
from utl.methods.base import Method, Problem
from utl.training.config_values import load_method_settings
from utl.vocabulary.word_filter import WordFilter

RUN_KINDS = (FileKind.BENCH_RUN, FileKind.RUN_MODEL, FileKind.CHECKPOINT)

type FilePath = str | os.PathLike[str]

logger = logging.getLogger(__name__)


class StoredRun(NamedTuple):
    record: Result  # results.json, or the fields of it that a checkpoint has
    state_dict: dict[str, Tensor]
    data_source: dict[str, Any]  # the arguments of `find_task`; empty if they were not stored


def load_run(
    path: FilePath,
    *,
    method: FilePath | type[Method] | None = None,
    backbone: FilePath | None = None,
    device: str = "auto",
) -> Method:
    """Return the trained method of a run, in evaluation mode and without gradients.

    Args:
        path: A run directory of `utl bench` or of Dassl, a directory that holds one run, or a
            checkpoint of one of UTL's Dassl trainers. The run's images are not needed.
        method: The FILE.py, module or class of a method that is not installed.
        backbone: The run's weights file, if it has moved.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    record, state_dict, _ = read_stored_run(Path(path).expanduser())
    source = os.fspath(method) if isinstance(method, os.PathLike) else method
    method_class = resolve_method(record, source)
    backbone_name = None if backbone is None else os.fspath(backbone)
    extractor = load_feature_extractor(record, method_class.patches, backbone_name, device)
    state_dict = {  # copied, as the tensors map a file that a later run may replace
        key: tensor.to(extractor.backbone.device, copy=True) for key, tensor in state_dict.items()
    }
    support_set = SupportSet([], extractor, record.get("seed", 1))
    problem = Problem(record["classes"], support_set, WordFilter(), state_dict)
    try:
        model = method_class.build(problem, load_method_settings(record["settings"], method_class))
    except (KeyError, RuntimeError) as error:
        raise UTLError(
            f"The state dict in {path} does not match the current code of {method_class.name}. "
            f"Restore that code, or repeat the run. Cause: {error}"
        ) from error
    _warn_if_user_code_changed(method_class, record)
    model.notes = dict(record.get("notes", {}))
    return model.eval().requires_grad_(False)


def read_stored_run(path: Path) -> StoredRun:
    """Read what `path` stores. It has one of the forms that `load_run` accepts."""
    if not path.exists():
        raise UTLError(f"{path} does not exist. Pass a run directory or a Dassl checkpoint.")
    kind = reject_other_kinds(path, *RUN_KINDS)
    if path.is_file():
        if kind is FileKind.RUN_MODEL or path.name == RESULTS_FILE:
            return read_stored_run(path.parent)
        if kind is None:
            raise UTLError(f"{path} is damaged, or is not a run's model or a Dassl checkpoint.")
        return _read_checkpoint(path)
    if path.name == dassl_checkpoints.MODEL_NAME:
        path = path.parent
    latest_file_name = dassl_checkpoints.find_latest_file_name(path)
    if latest_file_name and not (path / RESULTS_FILE).is_file():  # unfinished, or not tested
        return _read_checkpoint(dassl_checkpoints.get_checkpoint_path(path, latest_file_name))

    directory = find_run(path)
    result = read_result(directory / RESULTS_FILE)
    if result["door"] == "bench":
        state_dict, metadata = RUN_MODEL_FORMAT.read_tensors(directory / MODEL_FILE)
        return StoredRun(result, state_dict, metadata.get("data", {}))
    if result["door"] != "plugin":
        raise UTLError(
            f"{directory} is a run of {result['method']}, which is not one of UTL's methods. "
            f"{FileKind.COOP_CHECKPOINT.usage}"
        )
    file_name = result["settings"].get("CHECKPOINT")
    file_name = file_name or dassl_checkpoints.find_latest_file_name(directory)
    if not file_name:
        raise UTLError(
            f"{directory} has no checkpoint. Pass the directory of the training run or, for a "
            "training-free method, a run of utl bench."
        )
    checkpoint = _read_checkpoint(dassl_checkpoints.get_checkpoint_path(directory, file_name))
    return StoredRun(result, checkpoint.state_dict, {})


def _read_checkpoint(path: Path) -> StoredRun:
    checkpoint = dassl_checkpoints.load_checkpoint(path)
    record = checkpoint["run"] | {"classes": checkpoint["data"]["classes"]}
    return StoredRun(record, checkpoint["state_dict"], {})


def resolve_method(record: Result, source: str | type[Method] | None) -> type[Method]:
    """Look up the run's method by name. Only `source`, which the user passed, is ever imported."""
    candidates = load_methods([source]) if source else get_installed_methods().values()
    for method in candidates:
        if method.name == record["method"]:
            return method
    raise UTLError(
        f"This is a run of {record['method']}. Pass that method's file or module with --method, "
        "or with method= in Python."
    )


def _warn_if_user_code_changed(method: type[Method], record: Result) -> None:
    recorded_hashes = set(record.get("sources", {}).values())
    code = hash_source_files(method, include_engine=False)
    for name, file_hash in code.file_hashes.items():
        if recorded_hashes and file_hash not in recorded_hashes and is_user_file(Path(name)):
            logger.warning("%s differs from the code that trained this run.", name)
