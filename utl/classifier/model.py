"""A fitted classifier: a backbone, a head, a threshold, and what the fit recorded."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.cascade import create_fast_extractor
from utl.classifier.reject_penalty import CHUNK_SIZE, RejectPenalty
from utl.classifier.threshold import OperatingPoint, OutOfFoldScores
from utl.classifier.training_index import TrainingSetIndex
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.devices import disable_reduced_precision
from utl.images.bit_depth import IntensityRange
from utl.images.boxes import Box
from utl.images.image_ref import ImageRef
from utl.learning.ensemble_head import EnsembleHead
from utl.learning.heads import HEAD_CLASSES
from utl.metrics import UNKNOWN

if TYPE_CHECKING:
    from utl.methods.base import Classifier, Method

Label = str | int

THUMBNAIL_SIZE = 256  # the longer side, in pixels
NEIGHBOR_COUNT = 3


class Prediction(NamedTuple):
    """The prediction for one sample."""

    label: Label | None  # None if `score` is below the threshold
    nearest: Label  # the known class with the highest logit
    score: float
    top: Sequence[tuple[Label, float]] = ()  # the most probable classes, with their probabilities


class ImagePrediction(NamedTuple):
    """A prediction with the image and the features that it was computed from."""

    image: ImageRef
    prediction: Prediction
    features: Tensor  # [dim]


class LabelIssue(NamedTuple):
    """An image whose label disagrees with its prediction, or with the label of a duplicate."""

    kind: str
    image: ImageRef
    label: str
    description: str
    features: Tensor  # [dim]


@contextmanager
def isolate_torch_modes(backbone: Backbone) -> Iterator[None]:
    """Disable the caller's `no_grad`, `inference_mode` and autocast inside the block."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        disable_reduced_precision(backbone.device),
    ):
        yield


def _encode_jpeg(pil_image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    pil_image.save(buffer, "JPEG", quality=80, comment="")
    return buffer.getvalue()


@dataclass(frozen=True)
class ModelMetadata:
    """The JSON header of a model file. `serialization` maps the fields to their stored keys."""

    method: str
    settings: Mapping[str, Any]  # the method's config keys
    score_rule: str
    head_kind: str | None  # None if the tensors are the method's state dict
    labels: Sequence[Label]  # per class: the label that a prediction returns
    class_names: Sequence[str]  # per class: the name that the text encoder reads
    class_directories: Sequence[
        str
    ]  # per class: the name of its directory or its label in a manifest
    threshold: float
    keep: float | None  # true-positive rate. None if the threshold moved and no scores are stored
    false_accept: float | None  # false-positive rate on reject images
    class_metrics: Sequence[Mapping[str, Any]]  # per class: images, accuracy, kept, and intervals
    backbone: str
    fingerprint: str  # of the backbone's weights
    precision: str
    logit_factor: float | None  # inverse softmax temperature. None in format version 1
    class_distance: float | None  # typical feature distance between two images of one class
    levels: IntensityRange | None  # intensity range of images with more than 8 bits per channel
    options: Mapping[str, Any]  # `FitOptions.to_dict`
    review: Mapping[str, Any] | None = None  # what a review changed: see `fitting.original_set`

    @property
    def crop(self) -> Box | None:
        """The region of every image that has no box of its own."""
        crop = self.options.get("crop")
        return Box(*crop) if crop else None

    def with_operating_point(
        self, operating_point: OperatingPoint, scores: OutOfFoldScores
    ) -> ModelMetadata:
        """Return a copy with `operating_point`, and the per-class rates of `scores` at it."""
        class_sizes = [class_metrics["images"] for class_metrics in self.class_metrics]
        return replace(
            self,
            threshold=operating_point.threshold,
            keep=operating_point.tpr,
            false_accept=operating_point.fpr,
            class_metrics=scores.compute_class_metrics(class_sizes, operating_point.threshold),
        )


@dataclass(frozen=True)
class Model:
    metadata: ModelMetadata
    tensors: Mapping[str, Tensor]  # state dict of the head or of the method, on the CPU
    backbone: Backbone
    penalty: Mapping[str, Tensor] | None = None  # state dict of the `RejectPenalty`
    out_of_fold_scores: OutOfFoldScores | None = None
    training_index: TrainingSetIndex | None = None
    method: type[Method] | None = None  # needed only if the method is not installed

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties from a pickle, as `classifier` may be a lambda."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def decide(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [images, classes] and scores [images] of `features` on the device."""
        logits, scores_by_rule = self.classifier(features)
        scores = scores_by_rule[self.metadata.score_rule].double()
        if self._reject_penalty is not None:
            scores = scores - self._reject_penalty(features, logits.argmax(dim=1))
        return logits, scores

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return class probabilities [images, classes], conditional on the image being known."""
        return (self.get_logit_factor() * logits.double()).softmax(dim=1)

    def get_logit_factor(self) -> float:
        """Return the inverse softmax temperature, or raise if the model has none."""
        if self.metadata.logit_factor is None:
            raise UTLError(
                "The model was fitted by UTL 0.2 and has no calibrated probabilities. "
                "Run utl fit again."
            )
        return self.metadata.logit_factor

    def predict_features(self, features: Tensor, top_k: int = 0) -> list[Prediction]:
        """Predict from `features` [images, dim]. A score equal to the threshold is accepted."""
        if not len(features):
            return []
        predictions = []
        for chunk in features.split(CHUNK_SIZE):
            with isolate_torch_modes(self.backbone), torch.no_grad():
                logits, scores = self.decide(chunk.to(self.backbone.device))
            class_indices = logits.argmax(dim=1).tolist()
            rankings = self._rank_classes(logits, top_k)
            for index, score, ranking in zip(class_indices, scores.tolist(), rankings, strict=True):
                nearest = self.metadata.labels[index]
                label = nearest if score >= self.metadata.threshold else None
                predictions.append(Prediction(label, nearest, score, ranking))
        return predictions

    def predict_images(
        self,
        images: Iterable[ImageRef],
        top_k: int = 0,
        feature_extractor: FeatureExtractor | None = None,
    ) -> Iterator[ImagePrediction | UTLError]:
        """Yield a prediction per image, or an error if it is unreadable. Nothing is cached."""
        for batch in (feature_extractor or FeatureExtractor(self.backbone)).iter_encoded_batches(
            self.prepare_images(images)
        ):
            yield from batch.errors
            predictions = self.predict_features(batch.features, top_k)
            yield from map(ImagePrediction, batch.images, predictions, batch.features)

    def prepare_images(self, images: Iterable[ImageRef]) -> list[ImageRef]:
        """Return `images` with the intensity range and the crop that the model was fitted with."""
        metadata = self.metadata
        return [image.with_levels(metadata.levels).with_crop(metadata.crop) for image in images]

    def render_thumbnail(self, image: ImageRef, side: int = THUMBNAIL_SIZE) -> bytes:
        """Return a JPEG of `image` in the model's intensity range, at most `side` pixels wide."""
        pil_image = self.prepare_images([image])[0].open(side).copy()
        pil_image.thumbnail((side, side))
        return _encode_jpeg(pil_image)

    def render_frame(self, image: ImageRef, side: int = THUMBNAIL_SIZE) -> bytes | None:
        """Return a JPEG of the whole frame with the box outlined, or None without a box."""
        (image,) = self.prepare_images([image])
        if image.box is None or (size := image.read_size()) is None:
            return None
        pil_frame = image.frame.open(side).copy()
        pil_frame.thumbnail((side, side))
        xmin, ymin, xmax, ymax = image.box.clip_to(size).scale_to(size, pil_frame.size)
        drawing = ImageDraw.Draw(pil_frame)
        drawing.rectangle((xmin - 3, ymin - 3, xmax + 2, ymax + 2), outline="black", width=3)
        drawing.rectangle((xmin - 2, ymin - 2, xmax + 1, ymax + 1), outline="yellow", width=2)
        return _encode_jpeg(pil_frame)

    def find_neighbors(
        self, features: Tensor, image: ImageRef
    ) -> list[tuple[ImageRef, Label | None]]:
        """Return the training images nearest to `features` [dim], with their labels.

        `image` itself and missing files are omitted. A reject image has the label None.
        """
        training_index = self.training_index
        if training_index is None:
            return []
        neighbors: list[tuple[ImageRef, Label | None]] = []
        for index in training_index.find_nearest(features, NEIGHBOR_COUNT + 1):
            neighbor = training_index.find_image(index)
            if neighbor and neighbor.key != image.key:
                class_index = int(training_index.labels[index])
                label = None if class_index == UNKNOWN else self.metadata.labels[class_index]
                neighbors.append((neighbor, label))
        return neighbors[:NEIGHBOR_COUNT]

    def with_threshold(self, threshold: float) -> Model:
        """Return a copy with `threshold`, and with the rates recomputed for it."""
        metadata = self.metadata
        if threshold == metadata.threshold:
            return self
        if self.out_of_fold_scores is None:
            expected = [
                {**row, "kept": None, "kept_interval": None} for row in metadata.class_metrics
            ]
            metadata = replace(metadata, threshold=threshold, keep=None, class_metrics=expected)
        else:
            operating_point = self.out_of_fold_scores.get_operating_point(threshold)
            metadata = metadata.with_operating_point(operating_point, self.out_of_fold_scores)
        return replace(self, metadata=metadata)

    @cached_property
    def classifier(self) -> Classifier:
        """The head. An ensemble head imports neither `utl.methods` nor the text encoder."""
        head_kind = self.metadata.head_kind
        if head_kind is None:
            return self._rebuild_method()
        if head_kind not in HEAD_CLASSES:
            self.find_method()  # importing a method registers its head
        if head_kind not in HEAD_CLASSES:
            raise UTLError(
                f"The method {self.metadata.method} no longer defines the head '{head_kind}'. "
                "Run utl fit again."
            )
        return HEAD_CLASSES[head_kind].from_tensors(self.tensors).to(self.backbone.device)

    @cached_property
    def fast_extractor(self) -> FeatureExtractor:
        """The cached result of `build_fast_extractor`."""
        return self.build_fast_extractor()

    def build_fast_extractor(self, encode_unknowns: bool = False) -> FeatureExtractor:
        """Return a faster feature extractor that gives nearly the same predictions.

        With `encode_unknowns`, images below the threshold get the features of both encoders.
        """
        supports_cascade = (
            self.metadata.head_kind == EnsembleHead.kind and len(self.metadata.labels) > 1
        )
        return create_fast_extractor(
            self.backbone,
            self.training_index,
            self.classifier if supports_cascade else None,
            self.decide,
            self.metadata.threshold,
            encode_unknowns,
        )

    def find_method(self) -> type[Method]:
        from utl.methods import get_installed_methods

        method = self.method or get_installed_methods().get(self.metadata.method)
        if method is None:
            raise UTLError(
                f"The model was fitted with the method '{self.metadata.method}', which is not "
                "installed. Pass its file or module with --method."
            )
        return method

    @cached_property
    def _reject_penalty(self) -> RejectPenalty | None:
        return RejectPenalty(self.penalty).to(self.backbone.device) if self.penalty else None

    def _rank_classes(self, logits: Tensor, top_k: int) -> list[list[tuple[Label, float]]]:
        """Return the `top_k` most probable (label, probability) pairs of each image."""
        if not top_k:
            return [[] for _ in range(len(logits))]
        # A stable sort agrees with argmax on ties.
        order = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
        probabilities = self.compute_probabilities(logits).gather(1, order).tolist()
        labels = [[self.metadata.labels[index] for index in row] for row in order.tolist()]
        return [list(zip(*row, strict=True)) for row in zip(labels, probabilities, strict=True)]

    @torch.no_grad()
    def _rebuild_method(self) -> Classifier:
        """Build the method from its stored state dict, and return its classifier."""
        from utl.learning.support_set import SupportSet
        from utl.methods.base import Problem
        from utl.training.config_values import load_method_settings
        from utl.vocabulary.word_filter import WordFilter

        method = self.find_method()
        metadata = self.metadata
        state_dict = {key: tensor.to(self.backbone.device) for key, tensor in self.tensors.items()}
        support_set = SupportSet(
            [], FeatureExtractor(self.backbone), metadata.options.get("seed", 1)
        )
        problem = Problem(metadata.class_names, support_set, WordFilter(), state_dict)
        settings = load_method_settings(metadata.settings, method)
        return method.build(problem, settings).eval().classifier()
