"""Provenance and checkpoint validation for external trainers, which a checkout defines itself.

Dassl resumes from any checkpoint in OUTPUT_DIR, and its checkpoints record no settings. The plugin
records them in origin.json, in the same directory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from dassl.engine import TRAINER_REGISTRY, TrainerX
from yacs.config import CfgNode

from utl.common.file_kinds import FileKind
from utl.common.files import hash_file, hash_json
from utl.experiments import dassl_checkpoints
from utl.experiments.results import Result, RunInfo, format_shots
from utl.experiments.source_hashes import hash_source_files
from utl.training.config_keys import Scope, is_training_key, select_keys
from utl_dassl.compatibility_patches import read_only_tensors
from utl_dassl.config_node import flatten_config, get_overridden_defaults
from utl_dassl.external_resource_monitor import ExternalResourceMonitor
from utl_dassl.periodic_checkpoints import PeriodicCheckpointer
from utl_dassl.plugin_keys import get_plugin_keys
from utl_dassl.provenance import (
    PROVENANCE_FILE,
    PROVENANCE_FORMAT,
    Provenance,
    ProvenanceRecord,
    describe_data,
    find_changed_keys,
)
from utl_dassl.task_adapter import get_task

UNKNOWN_SETTINGS = {"CHECKPOINT": "of unknown settings"}  # stored in results.json
AUGMENTATION_KEYS = ("INPUT.TRANSFORMS", *select_keys(scope=Scope.AUGMENTATION))
EXTERNAL_KINDS = (FileKind.EXTERNAL_CHECKPOINT, FileKind.COOP_CHECKPOINT)


def build_external_provenance(cfg: CfgNode, class_names: Mapping[int, str]) -> Provenance:
    """Describe a run from `cfg`. The score rule is left empty until the trainer returns scores."""
    trainer_name = cfg.TRAINER.NAME
    is_registered = trainer_name in TRAINER_REGISTRY.registered_names()
    trainer_class = TRAINER_REGISTRY.get(trainer_name) if is_registered else object
    is_training_free = is_registered and not has_training_hooks(trainer_class)
    settings = _get_settings(cfg, is_training_free)
    defaults = settings | get_overridden_defaults(cfg)
    method_defaults = {key: defaults[key] for key in settings if key.startswith("TRAINER.")}
    code = hash_source_files(trainer_class, include_engine=False)
    run = RunInfo(
        method=trainer_name,
        entry_point="stock",
        backbone=cfg.MODEL.BACKBONE.NAME,
        score="",
        augmentation="none" if is_training_free else _describe_augmentation(cfg),
        settings=settings,
        notes={"device": "cuda" if cfg.USE_CUDA and torch.cuda.is_available() else "cpu"},
        code=code.hash,
        defaults={"method": method_defaults},
    )
    if task := get_task(cfg):
        return Provenance(run, describe_data(task), code)
    dataset = describe_external_dataset(cfg, class_names)
    data = {
        "title": "{dataset} split {split} seed {seed}".format(**dataset),
        "classes": dataset["classes"],
        "fingerprint": hash_json(dataset),
    }
    return Provenance(run, data, code)


def _get_settings(cfg: CfgNode, is_training_free: bool) -> dict[str, Any]:
    """Return the keys of `cfg` that can affect the model, and the hash of a weights file."""
    excluded_keys = {
        *select_keys(scope=Scope.ARGUMENT),
        *select_keys(affects_result=False),
        *get_plugin_keys(),
    }
    settings = {
        key: value
        for key, value in flatten_config(cfg).items()
        if key not in excluded_keys and not (is_training_free and is_training_key(key))
    }
    weights_path = Path(cfg.MODEL.BACKBONE.NAME).expanduser()
    if weights_path.is_file():
        settings["WEIGHTS"] = hash_file(weights_path)
    return settings


def _describe_augmentation(cfg: CfgNode) -> str:
    transforms = [transform for transform in cfg.INPUT.TRANSFORMS if transform != "normalize"]
    if cfg.INPUT.NO_TRANSFORM or not transforms:
        return "none"
    if transforms == ["random_resized_crop", "random_flip"]:
        return "fresh crops"
    return ", ".join(transforms)


def describe_external_dataset(cfg: CfgNode, class_names: Mapping[int, str]) -> Result:
    """Describe a dataset without a `Task`. Its images are inaccessible, so hashes are None."""
    return {
        "dataset": cfg.DATASET.NAME,
        "split": cfg.DATASET.SPLIT,
        "seed": cfg.SEED,
        "shots": format_shots(cfg.DATASET.NUM_SHOTS),
        "classes": [class_name for _, class_name in sorted(class_names.items())],
        **dict.fromkeys(("fingerprint", "collection", "chosen_shots")),
    }


def has_training_hooks(trainer_class: type) -> bool:
    """Return whether `trainer_class` overrides a training method. ZeroshotCLIP does not."""
    hooks = ("train", "run_epoch", "forward_backward")
    return any(getattr(trainer_class, hook) is not getattr(TrainerX, hook) for hook in hooks)


class CheckpointGuard:
    """Wraps the save, resume and load methods of `trainer` with the checks of `MethodTrainer`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.task = get_task(trainer.cfg)
        self.monitor = ExternalResourceMonitor(trainer)
        self.provenance = build_external_provenance(trainer.cfg, trainer.lab2cname)
        self.provenance.monitor = self.monitor
        trainer.evaluator.provenance = self.provenance
        self.checkpointer = PeriodicCheckpointer(trainer)
        self._original_save = trainer.save_model
        self._original_resume = trainer.resume_model_if_exist
        self._original_load = trainer.load_model
        trainer.save_model = self.save_model
        trainer.resume_model_if_exist = self.resume_model_if_exist
        trainer.load_model = self.load_model
        if not has_training_hooks(type(trainer)):
            trainer.max_epoch = 0

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._original_save(*args, **kwargs)
        self._write_record()

    def resume_model_if_exist(self, directory: str) -> int:
        """Return the number of completed epochs in `directory`."""
        has_checkpoint = any(Path(directory).glob(f"*/{dassl_checkpoints.POINTER_FILE}"))
        if has_checkpoint:
            record = self._read_record(directory)
            if record:
                self.provenance.resume_from(record, directory)
            if not record or UNKNOWN_SETTINGS.items() <= record["run"]["settings"].items():
                self._mark_unverified(UNKNOWN_SETTINGS)
        self._write_record()
        epoch = int(self._original_resume(directory)) if has_checkpoint else 0
        self.checkpointer.restore_state(directory, epoch)
        return epoch

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        if directory and (record := self._read_record(directory)):
            self._load_record(record, epoch)
            self._original_load(directory, epoch)
            return
        if self.trainer.get_model_names():
            if directory:  # CoOp loads with strict=False, so another kind would be ignored
                dassl_checkpoints.reject_other_model_directory(Path(directory), *EXTERNAL_KINDS)
            self._mark_unverified(UNKNOWN_SETTINGS if directory else {"CHECKPOINT": "none"})
        with read_only_tensors():
            self._original_load(directory, epoch)

    def _load_record(self, record: ProvenanceRecord, epoch: int | None) -> None:
        saved_settings = record["run"]["settings"]
        current_settings = self.provenance.run.settings
        file_name = (
            dassl_checkpoints.BEST_FILE
            if epoch is None
            else dassl_checkpoints.format_file_name(epoch)
        )
        is_final = epoch == saved_settings.get("OPTIM.MAX_EPOCH")
        unknown_names = [category.name for category in self.task.unknown] if self.task else []
        self.provenance.load_record(record, unknown_names, "" if is_final else file_name)
        # The model was built from the current config, so the result records the differing keys.
        changed_settings = {
            key: current_settings[key]
            for key in find_changed_keys(saved_settings, current_settings)
            if key.startswith(("TRAINER.", "INPUT."))
        }
        if changed_settings:
            self.provenance.add_settings({"TESTED_WITH": changed_settings})

    def _mark_unverified(self, settings: Mapping[str, str]) -> None:
        """Record that the weights may not come from this config, nor from its training keys."""
        run = self.provenance.run
        test_settings = {
            key: value
            for key, value in run.settings.items()
            if not is_training_key(key) and key not in AUGMENTATION_KEYS
        }
        self.provenance.run = replace(run, settings=test_settings, augmentation="unknown")
        self.provenance.add_settings(settings)
        self.monitor.resume_from_checkpoint(None)

    def _write_record(self) -> None:
        path = Path(self.trainer.output_dir, PROVENANCE_FILE)
        PROVENANCE_FORMAT.write_json(path, self.provenance.to_record())

    def _read_record(self, directory: str) -> ProvenanceRecord | None:
        path = Path(directory, PROVENANCE_FILE)
        if not path.is_file():
            return None
        record = PROVENANCE_FORMAT.read_json(path)
        self.provenance.check_same_model(record, path.parent)
        return record
