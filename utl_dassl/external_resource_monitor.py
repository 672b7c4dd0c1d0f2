"""Time and memory of an external trainer, and the distance scores from its image features."""

from __future__ import annotations

from typing import Any

import torch
from dassl.data.data_manager import build_data_loader
from dassl.data.transforms import build_transform
from torch import Tensor
from torch.nn import functional

from utl.experiments.resource_monitor import ResourceMonitor
from utl.scores import MAX_SUPPORT_SIZE, compute_distance_scores


class ExternalResourceMonitor(ResourceMonitor):
    """Captures features from `model.image_encoder` or `clip_model.visual`, CoOp's attributes."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.device, ["train", "test"])
        self.count_parameters(filter(None, trainer._optims.values()))
        self.trainer = trainer
        self._original_inference = trainer.model_inference
        self._feature_batches: list[Tensor] = []  # each [batch_size, dim]
        encoder = getattr(getattr(trainer, "model", None), "image_encoder", None)
        self.encoder = encoder or getattr(getattr(trainer, "clip_model", None), "visual", None)
        trainer.run_epoch = self.time_phase("train")(trainer.run_epoch)
        trainer.model_inference = self.model_inference
        trainer.evaluator.compute_distance_scores = self.compute_distance_scores

    def model_inference(self, *inputs: Any) -> Any:
        """Time the trainer's `model_inference`, and keep the encoder's output if it ran once."""
        outputs: list[Any] = []
        encoder = self.encoder or torch.nn.Identity()
        hook = encoder.register_forward_hook(lambda module, args, output: outputs.append(output))
        with hook, self.time_phase("test"):
            prediction = self._original_inference(*inputs)
        if len(outputs) == 1 and isinstance(outputs[0], Tensor) and outputs[0].ndim == 2:
            self._feature_batches.append(functional.normalize(outputs[0].float()).cpu())
        return prediction

    def compute_distance_scores(self) -> dict[str, list[float]]:
        """Score the images of the last evaluation. Return {} if a feature was not captured."""
        trainer = self.trainer
        test_count = len(trainer.evaluator.predictions.labels)
        test_batches = self._drain_feature_batches()
        if sum(map(len, test_batches)) < test_count or not hasattr(trainer, "dm"):
            return {}
        train_data = trainer.dm.dataset.train_x
        support_data = train_data[:: 1 + len(train_data) // MAX_SUPPORT_SIZE]
        loader = build_data_loader(
            trainer.cfg,
            data_source=support_data,
            batch_size=trainer.cfg.DATALOADER.TEST.BATCH_SIZE,
            tfm=build_transform(trainer.cfg, is_train=False),
            is_train=False,
        )
        for batch in loader:
            self.model_inference(trainer.parse_batch_test(batch)[0])
        support_features = torch.cat(self._drain_feature_batches())
        support_labels = torch.tensor([datum.label for datum in support_data])
        test_features = torch.cat(test_batches)[-test_count:]
        return compute_distance_scores(support_features, support_labels, [test_features])

    def _drain_feature_batches(self) -> list[Tensor]:
        batches = self._feature_batches
        self._feature_batches = []
        return batches
