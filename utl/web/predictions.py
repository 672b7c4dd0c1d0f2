"""One model's predictions for the images of a review, and their JSON form for the page."""

from __future__ import annotations

from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from utl.classifier.console_output import get_unknown_label
from utl.classifier.fitting.original_set import OriginalSet, get_training_samples
from utl.classifier.fitting.refit import is_calibration_sample
from utl.classifier.inputs.training_inputs import CATCH_ALL_NAMES
from utl.classifier.model import Label, Model, Prediction, isolate_torch_modes
from utl.classifier.sorting.clustering import suggest_names
from utl.common.escaping import to_printable
from utl.data.class_names import NameIndex
from utl.data.records import REJECT_LABEL
from utl.images.image_ref import ImageRef
from utl.web.queues import build_queues
from utl.web.review_images import ReviewImages
from utl.web.threshold_curve import compute_threshold_curve

TOP_CLASS_COUNT = 3


class ReviewPredictions:
    """Predictions and review queues, keyed by image hash.

    The page and the annotation file identify a class by its directory name, and the prediction
    "unknown" by the label `(refuse)`.
    """

    def __init__(self, model: Model, review_images: ReviewImages, originals: OriginalSet) -> None:
        self.model = model
        self.review_images = review_images
        metadata = model.metadata
        self.class_ids: dict[Label | None, str] = {None: REJECT_LABEL}
        self.class_ids.update(zip(metadata.labels, metadata.class_directories, strict=True))
        self.class_index = NameIndex(metadata.class_directories, metadata.labels)

        keys = list(review_images.features)
        features = torch.stack(list(review_images.features.values()))
        self.by_key = dict(zip(keys, self.predict_features(features), strict=True))
        self.non_training_keys = [key for key in keys if key not in originals.samples]
        self.training_labels = {
            key: sample.label for key, sample in get_training_samples(model).items()
        }
        self._foreign_decision_count = sum(s.is_picked for s in originals.samples.values())
        self._calibration_keys = set(
            compress(keys, is_calibration_sample(model, features).tolist())
        )
        calibration = model.training_index and model.training_index.calibration
        self.calibration_keys = self._calibration_keys.union(  # also those outside the review
            calibration.index_by_key if calibration else ()
        )
        excluded_keys = self._calibration_keys.union(self.training_labels)
        candidates = {
            key: self.by_key[key] for key in self.non_training_keys if key not in excluded_keys
        }
        self.queues = build_queues(model, candidates, review_images.features)
        self._cluster_names: dict[int, str] = {}

    def suggest_cluster_name(self, cluster_index: int) -> str | None:
        """Return a name for a cluster of unknown images, or None without a text encoder.

        The first call for a cluster takes a second or two, so the page requests names lazily.
        """
        backbone = self.model.backbone
        if cluster_index not in self._cluster_names and backbone.has_text:
            keys = self.queues.groups[cluster_index]
            features = torch.stack([self.review_images.features[key] for key in keys])
            with isolate_torch_modes(backbone), torch.no_grad():
                (name,) = suggest_names(backbone, [features], self.model.metadata.class_names)
            self._cluster_names[cluster_index] = name
        return self._cluster_names.get(cluster_index)

    def predict_features(self, features: Tensor) -> list[Prediction]:
        """Predict `features` [images, dim], with top classes if the model has probabilities."""
        return self.model.predict_features(
            features, TOP_CLASS_COUNT if self.model.metadata.logit_factor else 0
        )

    def serialize_prediction(self, prediction: Prediction) -> dict[str, Any]:
        top_classes = [
            (self.class_ids[label], round(probability, 3)) for label, probability in prediction.top
        ]
        return {
            "prediction": self.class_ids[prediction.label],
            "score": prediction.score,
            "top": top_classes or [(self.class_ids[prediction.nearest], None)],
        }

    def get_predicted_class(self, key: str) -> str:
        return self.class_ids[self.by_key[key].label]

    def get_scores(self) -> list[float]:
        return [self.by_key[key].score for key in self.non_training_keys]

    def find_changes(self, previous: ReviewPredictions) -> dict[str, str]:
        """Return the class that `previous` predicted, for each image whose prediction changed."""
        return {
            key: previous.get_predicted_class(key)
            for key in self.non_training_keys
            if previous.get_predicted_class(key) != self.get_predicted_class(key)
        }

    def to_page_data(self) -> dict[str, Any]:
        """Return the model's part of the response to GET /api/model."""
        metadata = self.model.metadata
        label_issues = self._find_label_issues()
        warnings = list(self.review_images.warnings)
        if self._calibration_keys:
            warnings.append(
                f"{len(self._calibration_keys)} images were used by utl calibrate to set the "
                "threshold. They are excluded from the queues and from refitting."
            )
        if picked_count := self._foreign_decision_count:
            warnings.append(
                f"{picked_count} training images were labelled in another review list. A refit "
                "keeps them."
            )
        keys_by_score = sorted(self.non_training_keys, key=lambda key: self.by_key[key].score)
        classes = zip(
            metadata.class_directories, metadata.labels, metadata.class_names, strict=True
        )
        return {
            "notes": warnings,
            "classes": [
                (class_id, _format_class_title(label, class_name))
                for class_id, label, class_name in classes
            ],
            "unknown": get_unknown_label(metadata.labels),
            "threshold": metadata.threshold,
            "steps": compute_threshold_curve(self.model, self.get_scores()),
            "catch_all_names": sorted(
                {*CATCH_ALL_NAMES, "reject", "rejected", "refuse", "refused"}
            ),
            "images": self._serialize_images(self.by_key | label_issues),
            "queues": {
                **self.queues._asdict(),
                "suspects": list(label_issues),
                "all": keys_by_score,
            },
        }

    def _serialize_images(self, predictions: dict[str, Prediction]) -> dict[str, dict[str, Any]]:
        """Return each image's prediction, short path and, for a training image, its label."""
        records = {key: self.serialize_prediction(value) for key, value in predictions.items()}
        for key, image in self.review_images.images.items():
            records[key]["name"] = format_image_name(image)
            if image.box:
                records[key]["has_box"] = True
            if key in self.training_labels:
                records[key]["training_label"] = self.training_labels[key]
        return records

    def _find_label_issues(self) -> dict[str, Prediction]:
        """Return the out-of-fold predictions of the suspect training images in this review."""
        training_index = self.model.training_index
        if not training_index or training_index.suspect_indices is None:
            return {}
        assert training_index.suspect_classes is not None
        assert training_index.suspect_scores is not None
        keys = {
            index: key for key, index in training_index.index_by_key.items() if key in self.by_key
        }
        predictions = {}
        for sample_index, class_index, score in zip(
            training_index.suspect_indices.tolist(),
            training_index.suspect_classes.tolist(),
            training_index.suspect_scores.tolist(),
            strict=True,
        ):
            if sample_index in keys:
                nearest = self.model.metadata.labels[class_index]
                label = nearest if score >= self.model.metadata.threshold else None
                predictions[keys[sample_index]] = Prediction(label, nearest, score)
        return predictions


def format_image_name(image: ImageRef) -> str:
    """Return the directory name, the file name and any box."""
    return to_printable("/".join(Path(image.display_name).parts[-2:]))


def _format_class_title(label: Label, class_name: str) -> str:
    """Return `label`, or "class_name (label)" for an integer label that has a name."""
    is_named_integer = isinstance(label, int) and class_name != str(label)
    return to_printable(f"{class_name} ({label})" if is_named_integer else label)
