"""The settings, data and code that produced a checkpoint, so that runs are never mixed up."""

from __future__ import annotations

import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from utl.common.errors import UTLError
from utl.common.files import hash_json
from utl.common.serialization import FileFormat
from utl.data.task import Task
from utl.data.unlabelled import SOURCE_KEY as UNLABELLED_KEY
from utl.experiments.resource_monitor import ResourceMonitor
from utl.experiments.results import RunInfo
from utl.experiments.source_hashes import SourceHashes, describe_changes, hash_task_inputs

type ProvenanceRecord = Mapping[str, Any]  # from `Provenance.to_record` of any release

PROVENANCE_FORMAT = FileFormat("checkpoint provenance files")
PROVENANCE_FILE = "origin.json"  # in the output directory of an external trainer
DEFAULT_PRECISION = {"MODEL.PRECISION": "float32"}  # a run records only other precisions


def describe_data(task: Task) -> dict[str, Any]:
    """Return the stored `data` field of a provenance record."""
    return {
        "title": f"{task.dataset} split {task.split} seed {task.seed}",
        "classes": task.class_names,
        "fingerprint": task.fingerprint,
        "inputs": hash_task_inputs(task),
    }


@dataclass
class Provenance:
    """The provenance of a trainer's current model. Resuming or loading a checkpoint updates it."""

    run: RunInfo
    data: Mapping[str, Any]  # from `describe_data`
    code: SourceHashes  # of this process
    monitor: ResourceMonitor | None = None

    def get_run_info(self) -> RunInfo:
        """Return `run`, with the hashes of all files that the code has read so far."""
        return replace(self.run, sources={**self.run.sources, **self.code.collect_hashes()})

    def to_record(self) -> dict[str, Any]:
        """Return the fields that are stored in a checkpoint or in origin.json."""
        return {
            "run": self.get_run_info().to_dict(),
            "data": self.data,
            "code": self.code.hash,
            "cost": self.monitor.get_cost() if self.monitor else None,
        }

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        self.run = replace(self.run, settings={**self.run.settings, **settings})

    def check_same_model(self, record: ProvenanceRecord, path: Path) -> None:
        """Raise `UTLError` if `record`, read from `path`, has another method or backbone."""
        saved_run = record["run"]
        if saved_run["method"] != self.run.method:
            raise UTLError(
                f"{path} was trained with the method {saved_run['method']}, but --trainer "
                f"selects {self.run.method}. Pass the trainer of the checkpoint."
            )
        current_weights = self.run.settings.get("WEIGHTS", self.run.backbone)
        if saved_run["settings"].get("WEIGHTS", saved_run["backbone"]) != current_weights:
            raise UTLError(
                f"{path} was trained with other backbone weights ({saved_run['backbone']}). Pass "
                "those with --backbone, or train in another --output-dir."
            )

    def resume_from(self, record: ProvenanceRecord, directory: str) -> None:
        """Continue the run in `record`. Raise `UTLError` if its settings, data or code differ."""
        saved_settings = DEFAULT_PRECISION | record["run"]["settings"]
        changed_keys = find_changed_keys(saved_settings, self.run.settings)
        differences = list(changed_keys)
        if any(self.data.get(field) != value for field, value in record["data"].items()):
            differences.append(f"the data (saved: {record['data']['title']})")
        if "sources" not in record["run"]:
            # Releases up to 0.3.0 stored no file hashes, so an edit of user code is undetectable.
            if record.get("code") and self.code.user_files:
                differences.append("the release of UTL")
        elif changed_files := self.code.find_changed_files(record["run"]["sources"]):
            differences.append(f"the code ({describe_changes(changed_files)})")
        if differences:
            message = (
                f"Cannot resume the run in {directory}: it differs in {', '.join(differences)}. "
                "Pass another --output-dir, or delete this one to restart."
            )
            if changed_keys:
                pairs = [f"{key} {shlex.quote(str(saved_settings[key]))}" for key in changed_keys]
                message += f" Saved settings: {' '.join(pairs)}"
            raise UTLError(message)
        self._merge_cost_and_code(record)

    def load_record(
        self, record: ProvenanceRecord, unknown_names: Collection[str], checkpoint_name: str
    ) -> None:
        """Take the settings in `record`, and mark how this evaluation differs from that run.

        `checkpoint_name` is empty for the checkpoint of the final epoch.
        """
        saved_run = record["run"]
        saved_data = record["data"]
        leaked_names = (set(saved_data["classes"]) & set(unknown_names)) - set(self.data["classes"])
        if leaked_names:
            raise UTLError(
                f"The model was trained on '{min(leaked_names)}' ({saved_data['title']}), which "
                "is an unknown class in this run. Pass the DATASET.SPLIT and --seed of training."
            )
        current_settings = DEFAULT_PRECISION | dict(self.run.settings)
        saved_pool = saved_run["settings"].get(UNLABELLED_KEY, "")
        current_pool = current_settings.get(UNLABELLED_KEY, "")
        if saved_pool != current_pool:
            raise UTLError(
                f"The model was trained with {UNLABELLED_KEY} '{saved_pool}', but this run has "
                f"'{current_pool}'. Pass the value of training."
            )
        test_settings = {key: value for key, value in current_settings.items() if _is_test_key(key)}
        settings = saved_run["settings"] | test_settings
        if checkpoint_name:
            settings["CHECKPOINT"] = checkpoint_name
        if saved_data["fingerprint"] != self.data["fingerprint"]:
            settings["TRAINED_ON"] = saved_data["title"]
        if (DEFAULT_PRECISION | settings)["MODEL.PRECISION"] != current_settings["MODEL.PRECISION"]:
            settings["TESTED_IN"] = current_settings["MODEL.PRECISION"]
        self.run = replace(
            self.run,
            settings=settings,
            backbone=saved_run["backbone"],
            augmentation=saved_run["augmentation"],
            notes=saved_run["notes"],
        )
        self._merge_cost_and_code(record)

    def _merge_cost_and_code(self, record: ProvenanceRecord) -> None:
        """Accumulate onto the saved cost. If the code changed, derive a hash from both versions."""
        if self.monitor:
            self.monitor.resume_from_checkpoint(record.get("cost"))
        code_hash = record["run"].get("code", "")
        sources = record["run"].get("sources", {})
        if self.code.find_changed_files(sources):
            code_hash = hash_json([code_hash, record.get("code"), self.code.hash], 12)
            sources = {}
        elif len(sources) == len(self.code.file_hashes):
            sources = {}  # the same files as `self.code`, possibly at other paths
        self.run = replace(self.run, code=code_hash, sources=sources)


def find_changed_keys(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return the training keys that are in both `saved` and `current`, with different values."""
    saved = _normalize_settings(saved)
    current = _normalize_settings(current)
    return [key for key, value in current.items() if saved.get(key, value) != value]


def _normalize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the training settings as JSON values. A file is represented by its hash."""
    training_settings = {
        key: settings.get(f"{key}_SHA256", value)
        for key, value in settings.items()
        if not _is_test_key(key) and not key.endswith(("_SHA256", "BACKBONE.NAME"))
    }
    return DEFAULT_PRECISION | dict(json.loads(json.dumps(training_settings)))


def _is_test_key(key: str) -> bool:
    return "TEST" in key.split(".")
