"""The stages of `utl fit`, arranged so that one training serves many pools and reject sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from utl.classifier.fitting.calibration import calibrate_scores
from utl.classifier.fitting.config import FitConfig, FitOptions
from utl.classifier.fitting.deduplication import drop_identical, group_duplicates
from utl.classifier.fitting.encoding import encode_samples
from utl.classifier.fitting.out_of_fold import score_out_of_fold
from utl.classifier.fitting.training import TrainedMethod, train_method
from utl.classifier.inputs.training_inputs import ClassNames
from utl.classifier.samples import SampleTable
from utl.encoders.backbone import Backbone
from utl.images.image_ref import ImageRef
from utl.methods.ensemble import EnsembleMethod
from utl.metrics import UNKNOWN


class Predictor:
    """A head with its reject penalty and its threshold."""

    @torch.no_grad()
    def __init__(self, samples: SampleTable, trained: TrainedMethod, config: FitConfig) -> None:
        method = trained.method
        assert isinstance(method, EnsembleMethod)
        self.head = method.head()
        self.device = method.backbone.device
        out_of_fold = method.held_out(method.problem, config.run_config.fit)
        trained = trained._replace(classifier=self.head, out_of_fold=out_of_fold)
        scored, self.penalty = score_out_of_fold(samples, trained, "sum")
        self.threshold = calibrate_scores(scored, config.options).operating_point.threshold

    @torch.no_grad()
    def predict_features(self, features: Tensor) -> Predictions:
        features = features.to(self.device)
        logits, scores_by_rule = self.head(features)
        labels = logits.argmax(dim=1)
        scores = scores_by_rule["sum"]
        if self.penalty is not None:
            scores = scores - self.penalty(features, labels)
        return Predictions(labels.cpu().numpy(), scores.cpu().numpy())

    def compute_accept_rate(self, features: Tensor) -> float:
        return float(np.mean(self.predict_features(features).scores >= self.threshold))


class Predictions(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray


class StagedFit:
    """Trains on `images` by class name. `baseline` has no pool and no reject images."""

    def __init__(
        self, images: Mapping[str, Sequence[ImageRef]], backbone: Backbone, method: str
    ) -> None:
        self.backbone = backbone
        self.config = FitConfig.from_options(method, FitOptions(), backbone)
        names = list(images)
        self.images = [image for name in names for image in images[name]]
        self.labels = [label for label, name in enumerate(names) for _ in images[name]]
        self.samples = self._encode_images(self.images, self.labels)
        empty_pool = self.samples.select_rows([])
        classes = ClassNames(names, names, names)
        self.trained = train_method(self.samples, empty_pool, classes, backbone, self.config)
        assert isinstance(self.trained.method, EnsembleMethod)
        self.method = self.trained.method
        self.baseline = Predictor(self.samples, self.trained, self.config)

    def fit_pool(self, features: Tensor) -> Predictor:
        self.method.set_unlabelled(features)
        return Predictor(self.samples, self.trained, self.config)

    def fit_rejects(self, rejects: Sequence[ImageRef]) -> Predictor:
        labels = self.labels + [UNKNOWN] * len(rejects)
        samples = self._encode_images([*self.images, *rejects], labels)
        self.method.finalize()
        return Predictor(samples, self.trained, self.config)

    def fit_without_shot_offsets(self) -> Predictor:
        settings = self.method.settings
        self.method.settings = replace(settings, shot_offset=0.0)
        self.method.finalize()
        self.method.settings = settings
        return Predictor(self.samples, self.trained, self.config)

    def _encode_images(self, images: Sequence[ImageRef], labels: Sequence[int]) -> SampleTable:
        table = SampleTable.from_inputs(images, labels)
        table = encode_samples(table, self.backbone, levels=None, skip_broken=False)
        return group_duplicates(drop_identical(table), exact=False)
