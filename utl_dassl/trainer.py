"""The Dassl trainer that runs any UTL method on cached image features."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from dassl.data.datasets import build_dataset
from dassl.engine import TrainerX
from torch import Tensor
from yacs.config import CfgNode

from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.data.unlabelled import with_unlabelled
from utl.encoders.backbone import Backbone
from utl.experiments import dassl_checkpoints
from utl.experiments.dassl_checkpoints import MODEL_NAME, Checkpoint
from utl.experiments.inference_loop import InferenceLoop
from utl.experiments.resource_monitor import ResourceMonitor
from utl.experiments.results import describe_run
from utl.experiments.source_hashes import hash_source_files
from utl.images.image_ref import Sample
from utl.learning.support_set import Batch
from utl.methods.base import Method
from utl.scores import Decision
from utl.training.config_keys import CONFIG_KEYS
from utl.training.config_values import (
    get_key_prefix,
    get_method_defaults,
    load_method_settings,
    to_config_values,
)
from utl.training.loop import StageTrainer
from utl.training.run_config import RunConfig
from utl_dassl.config_conversion import build_run_config, get_benchmark_name
from utl_dassl.evaluator import OpenSetEvaluator
from utl_dassl.provenance import Provenance, describe_data
from utl_dassl.stored_backbone import load_checkpoint_backbone
from utl_dassl.task_adapter import build_task, set_task, to_samples


@dataclass
class FeatureLoader:
    """Replaces a DataLoader. Yields batches of features [batch_size, dim] and labels."""

    batch_count: int
    iter_batches: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Batch]:
        return self.iter_batches()


class MethodTrainer(TrainerX):
    """Runs the stages of `method` in Dassl's loop. Epoch numbers continue across stages."""

    method: ClassVar[type[Method]]
    run_config: RunConfig
    checkpoint_path: Path | None = None  # the file that holds the current weights, if any

    def check_cfg(self, cfg: CfgNode) -> None:
        self.run_config = build_run_config(cfg, self.method)

    def load_backbone(self) -> Backbone:
        """Return the frozen encoders. An override may return `Backbone.from_model(model)`."""
        return load_checkpoint_backbone(self.cfg, self.run_config)

    def build_data_loader(self) -> None:
        dataset = build_dataset(self.cfg)
        self.task = with_unlabelled(
            build_task(self.cfg, dataset), self.run_config.track, self.run_config.num_unlabelled
        )
        set_task(self.cfg, self.task)
        self.run_config.check_task(self.task)
        self.feature_extractor = FeatureExtractor(self.load_backbone(), self.method.patches)
        self._check_input_size()
        if not self.cfg.TEST.NO_TEST:  # so that an unreadable test image raises before training
            self.feature_extractor.populate_cache(self.task.images)
        self.device = self.feature_extractor.backbone.device
        self.problem = self.run_config.build_problem(self.task, self.feature_extractor)
        source = self.problem.batch_source
        self.train_loader_x = FeatureLoader(len(source), lambda: source.iter_batches(self.epoch))
        self.train_loader_u = None
        self.val_loader = self._build_val_loader(to_samples(dataset.val)) if dataset.val else None
        self.num_classes = dataset.num_classes
        self.lab2cname = dataset.lab2cname
        self.num_source_domains = 0

    def _check_input_size(self) -> None:
        """The default, 224, is accepted for any backbone, as all of CoOp's config files set it."""
        input_size = tuple(self.cfg.INPUT.SIZE)
        backbone_size = (self.feature_extractor.backbone.resolution,) * 2
        if input_size not in (CONFIG_KEYS["INPUT.SIZE"].default, backbone_size):
            raise UTLError(
                f"INPUT.SIZE is {input_size}, but the backbone expects {backbone_size}. "
                "Remove the key."
            )

    def _build_val_loader(self, samples: Sequence[Sample]) -> FeatureLoader:
        batch_size = self.run_config.test_batch_size
        images = [sample.image for sample in samples]
        labels = torch.tensor([sample.label for sample in samples])

        def iter_batches() -> Iterator[Batch]:
            feature_batches = self.feature_extractor.iter_cached_batches(images, batch_size)
            return map(Batch, feature_batches, labels.split(batch_size))

        return FeatureLoader(math.ceil(len(samples) / batch_size), iter_batches)

    def build_model(self) -> None:
        code = hash_source_files(self.method, *_find_overriding_classes(type(self)))
        self.monitor = ResourceMonitor(self.device, self.run_config.encoding_phases)
        with self.monitor.time_phase("train"):
            training_state = self.run_config.create_training_state(self.problem)
        self.model = training_state.model
        self.stages = training_state.trainers
        self.max_epoch = training_state.epoch_count
        self.monitor.count_parameters(stage.optimizer for stage in self.stages)
        self.register_model(MODEL_NAME, self.model)
        self.test_loader = self._build_test_loop()
        benchmark_name = get_benchmark_name(self.cfg)
        run = describe_run(self.run_config, self.model, self.task, "plugin", code, benchmark_name)
        if re.sub(r"@\w+", "", run.backbone) == self.run_config.backbone != run.backbone:
            # It was loaded at a checkpoint's hub commit, and keeps the configured name.
            run = replace(run, backbone=self.run_config.backbone, pinned_backbone=run.backbone)
        self.provenance = Provenance(run, describe_data(self.task), code, self.monitor)
        print("Effective settings (omitted keys have the method's defaults):")
        for key, value in run.settings.items():
            print(f"  {key}: {value}")
        print(f"Augmentation: {run.augmentation}")

    def _build_test_loop(self) -> InferenceLoop:
        batch_size = self.run_config.test_batch_size
        return InferenceLoop(self.model, self.task, self.feature_extractor, batch_size)

    def _get_stage(self, epoch: int) -> StageTrainer:
        return next(stage for stage in self.stages if epoch in stage.epochs)

    def before_epoch(self) -> None:
        self.checkpoint_path = None
        self.stage = self._get_stage(self.epoch)
        self.stage.start_epoch(self.epoch)
        self._optims[MODEL_NAME] = self.optim = self.stage.optimizer
        self._scheds[MODEL_NAME] = self.sched = self.stage.scheduler

    def run_epoch(self) -> None:
        self.problem.batch_source.prepare()
        with self.monitor.time_phase("train"):
            super().run_epoch()

    def forward_backward(self, batch: Batch) -> dict[str, float]:
        terms = self.stage.forward_backward(batch)
        if self.batch_idx + 1 == self.num_batches:
            self.update_lr()
        return terms

    def test(self, split: str | None = None) -> float:
        with self.monitor.time_phase("train"):
            self.model.finalize()
        self.test_loader = self._build_test_loop()  # `load_model` may have replaced the model
        if isinstance(self.evaluator, OpenSetEvaluator):
            self.evaluator.provenance = self.provenance
            self.evaluator.streams = self.test_loader.streams
            self.evaluator.compute_distance_scores = self.test_loader.compute_distance_scores
            path = self.checkpoint_path
            self.evaluator.files = [path] if path and path.is_relative_to(self.output_dir) else []
        return float(super().test(split))

    def parse_batch_test(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.features.to(self.device), batch.labels.to(self.device)

    def model_inference(self, features: Tensor) -> Decision | Tensor:
        """Map features [batch_size, dim] to a `Decision`, or to logits for other evaluators."""
        with self.monitor.time_phase("test"):
            decision = self.test_loader.classify_batch(features)
        return decision if isinstance(self.evaluator, OpenSetEvaluator) else decision.logits

    def save_model(
        self,
        epoch: int,
        directory: str,
        is_best: bool = False,
        val_result: float | None = None,
        model_name: str = "",
    ) -> None:
        checkpoint = {
            "state_dict": self.model.state_dict(),
            "epoch": epoch + 1,
            "optimizer": self.stage.optimizer.state_dict(),
            "scheduler": self.stage.scheduler.state_dict(),
            "val_result": val_result,
            "best_result": float(self.best_result),
            "max_epoch": self.max_epoch,
            **self.provenance.to_record(),
        }
        file_name = model_name or dassl_checkpoints.format_file_name(epoch + 1)
        self.checkpoint_path = dassl_checkpoints.save_checkpoint(directory, file_name, checkpoint)
        print(f"Checkpoint saved to {self.checkpoint_path}")

    def resume_model_if_exist(self, directory: str) -> int:
        """Restore the latest checkpoint in `directory`, and return its epoch count, or 0."""
        file_name = dassl_checkpoints.find_latest_file_name(directory)
        if not file_name and self.cfg.RESUME and self.stages:
            raise UTLError(f"--resume is {directory}, which has no checkpoint. Check the path.")
        if not file_name:
            return 0
        checkpoint = self._read_checkpoint(directory, file_name)
        self.provenance.resume_from(checkpoint, directory)
        stage = self._get_stage(checkpoint["epoch"] - 1)
        with self._report_state_mismatch():
            self.model.load_state_dict(checkpoint["state_dict"])
            stage.optimizer.load_state_dict(checkpoint["optimizer"])
        stage.scheduler.load_state_dict(checkpoint["scheduler"])
        self.best_result = checkpoint["best_result"]
        print(f"Resuming after epoch {checkpoint['epoch']}")
        return int(checkpoint["epoch"])

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        """Rebuild the model from a checkpoint, with the settings and the basis stored in it."""
        if not self.stages:
            print(f"{self.method.name} is training-free, so no checkpoint is loaded.")
            return
        if not directory:
            raise UTLError("--model-dir is empty. Pass the output directory of a trained run.")
        file_name = self._select_checkpoint(directory, epoch)
        checkpoint = self._read_checkpoint(directory, file_name)
        is_best = file_name == dassl_checkpoints.BEST_FILE
        is_final = not is_best and checkpoint["epoch"] == checkpoint["max_epoch"]
        unknown_names = [category.name for category in self.task.unknown]
        self.provenance.load_record(checkpoint, unknown_names, "" if is_final else file_name)
        settings = self.provenance.run.settings
        method_settings = load_method_settings(settings, self.method)
        has_other_classes = checkpoint["data"]["classes"] != self.task.class_names
        if has_other_classes and not self.method.supports_other_classes(method_settings):
            raise UTLError(
                f"{self.method.name} has per-class parameters, and this checkpoint has the classes "
                f"of {checkpoint['data']['title']}. Evaluate on those classes, or retrain."
            )
        problem = replace(self.problem, saved=checkpoint["state_dict"])
        with self._report_state_mismatch():
            self.model = self.method.build(problem, method_settings)
        self._models[MODEL_NAME] = self.model
        print(f"Loaded {file_name} from {directory} (epoch {checkpoint['epoch']})")
        for key in get_method_defaults(self.method):
            if settings[key] != self.run_config.keys[key]:
                print(f"  {key}: {settings[key]} (from the checkpoint)")

    def _select_checkpoint(self, directory: str, epoch: int | None) -> str:
        if epoch is not None:
            return dassl_checkpoints.format_file_name(epoch)
        if self.cfg.TEST.FINAL_MODEL == "best_val":
            return dassl_checkpoints.BEST_FILE
        return dassl_checkpoints.find_latest_file_name(directory) or dassl_checkpoints.POINTER_FILE

    def _read_checkpoint(self, directory: str, file_name: str) -> Checkpoint:
        """Load and validate a checkpoint. Missing settings come from `earlier_settings`."""
        self.checkpoint_path = dassl_checkpoints.get_checkpoint_path(directory, file_name)
        checkpoint = dassl_checkpoints.load_checkpoint(self.checkpoint_path)
        self.provenance.check_same_model(checkpoint, self.checkpoint_path)
        settings = checkpoint["run"]["settings"]
        settings |= to_config_values(
            load_method_settings(settings, self.method), get_key_prefix(self.method)
        )
        return checkpoint

    @contextmanager
    def _report_state_mismatch(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, RuntimeError, ValueError) as error:
            raise UTLError(
                f"The state dict in {self.checkpoint_path} does not match the current code of "
                f"{self.method.name} on these classes. Retrain in another --output-dir. "
                f"Cause: {error}"
            ) from error


def _find_overriding_classes(trainer_class: type) -> list[type]:
    """Return the subclasses of `MethodTrainer` in the MRO that define at least one function."""
    return [
        cls
        for cls in trainer_class.__mro__
        if cls not in MethodTrainer.__mro__ and any(map(inspect.isroutine, vars(cls).values()))
    ]
