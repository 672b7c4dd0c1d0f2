"""The scikit-learn estimator, with the operations of the classifier's commands."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.evaluation.calibration_inputs import append_rejects, read_calibration_samples
from utl.classifier.evaluation.evaluator import evaluate_model
from utl.classifier.evaluation.ground_truth import create_class_finder
from utl.classifier.fitting.config import BACKBONE_KEY, FitConfig, FitOptions, remove_model_keys
from utl.classifier.fitting.pipeline import FitResult, fit_model
from utl.classifier.fitting.recalibration import recalibrate_model
from utl.classifier.fitting.update import update_model
from utl.classifier.inputs.training_inputs import TrainingInputs
from utl.classifier.inputs.update_inputs import read_additions
from utl.classifier.inputs.validation import (
    InputError,
    expand_inputs,
    normalize_features,
    to_inputs,
    to_labels,
)
from utl.classifier.model import Label, Model, Prediction
from utl.classifier.samples import SampleTable
from utl.classifier.serialization import load_model, save_model
from utl.classifier.sorting.sorter import Sorter
from utl.classifier.threshold import DEFAULT_KEEP
from utl.common.errors import UTLError
from utl.common.optional_dependencies import require_extra
from utl.data.manifest import is_manifest
from utl.encoders.backbone import Backbone
from utl.images.boxes import Box
from utl.methods import get_installed_methods
from utl.methods.base import Method
from utl.metrics import UNKNOWN

FilePath = str | os.PathLike[str]

NOT_INSTALLED = "(not installed)"


class OpenSetClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Predicts the class of an image, or rejects the image as unknown.

    `X` holds paths, file contents, PIL images or arrays, each optionally in a pair (image, box),
    or is the backbone's features [images, dim]. Labels are strings, which the text encoder reads,
    or integers.

    Args:
        method: A method's name, file, module or class.
        backbone: A name, a weights file or a loaded `Backbone`.
        keep: The target fraction of known images to accept (the true-positive rate).
        false_accept: The target fraction of reject images to accept. It only raises the threshold.
        names: A mapping or a file from labels to the class names that the text encoder reads.
        unknown_label: The prediction for an unknown image. The default is None, or -1 for integers.
        settings: Config keys, such as {"OPTIM.MAX_EPOCH": 10}.
        fast: Predict as `utl predict --fast` does. It does not affect the fit.
        device, precision, seed, copies, levels, columns, skip_broken, crop: As in `utl fit`.

    Attributes:
        classes_: The sorted labels.
        threshold_: The lowest accepted score. It is writable.
        keep_, false_accept_, expected_: Out-of-fold rates at `threshold_`, overall and per class.
        suspects_: The possible label issues, as (path, kind, description).
        threshold_images_: After `calibrate`, the (path, nearest, score) that set the threshold.
        held_out_false_accept_: After `calibrate` without `reject`, the estimated false-accept rate.
    """

    def __init__(
        self,
        method: str | type[Method] = "utl+",
        *,
        backbone: FilePath | Backbone | None = None,
        keep: float = DEFAULT_KEEP,
        false_accept: float | None = None,
        names: Mapping[Any, str] | FilePath | None = None,
        unknown_label: Label | None = None,
        device: str = "auto",
        precision: str = "auto",
        seed: int = 1,
        settings: Mapping[str, Any] | None = None,
        copies: str = "near",
        levels: tuple[float, float] | None = None,
        columns: Sequence[str] = (),
        skip_broken: bool = False,
        fast: bool = False,
        crop: tuple[int, int, int, int] | None = None,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.keep = keep
        self.false_accept = false_accept
        self.names = names
        self.unknown_label = unknown_label
        self.device = device
        self.precision = precision
        self.seed = seed
        self.settings = settings
        self.copies = copies
        self.levels = levels
        self.columns = columns
        self.skip_broken = skip_broken
        self.fast = fast
        self.crop = crop

    def fit(
        self,
        X: Any,
        y: Iterable[Any] | None = None,
        *,
        groups: Any = None,
        reject: Any = None,
        unlabelled: Any = None,
    ) -> OpenSetClassifier:
        """Fit on `X` and `y`. Without `y`, `X` is one or more image directories or CSV manifests.

        Samples with the same value in `groups` share a fold. `reject` holds images to reject, and
        `unlabelled` an unlabelled pool. Each is a directory, or has the form of `X`.
        """
        config = self._build_config()
        inputs = self._read_inputs(X, y, groups, reject, unlabelled)
        return self._set_fit_result(fit_model(inputs, config))

    def update(
        self,
        X: Any = None,
        y: Iterable[Any] | None = None,
        *,
        remove: Label | Iterable[Label] | None = None,
        groups: Any = None,
    ) -> OpenSetClassifier:
        """Remove the classes `remove`, add `X`, and fit again on the model's stored features.

        `X`, `y` and `groups` are as in `fit`. Of the parameters, only `names`, `columns` and
        `skip_broken` apply: the others are those of the model's fit.
        """
        model = self._model
        if isinstance(remove, str | int | np.generic):
            remove = [remove]
        removed_labels = [] if remove is None else to_labels(remove)
        if X is None and (y is not None or not removed_labels):
            raise InputError("update requires X, or the labels of classes in `remove`.")
        names = self._get_names()
        if y is not None:
            labels = to_labels(y)
            if isinstance(names, Mapping) and {*map(str, names)}.isdisjoint(map(str, labels)):
                names = None  # they name only the model's other classes
            additions = TrainingInputs.from_arrays(to_inputs(X), labels, names, groups)
        else:
            sources = [] if X is None else _to_sources(X, groups, "update")
            additions = read_additions(model.metadata, sources, names, self.columns)
        result = update_model(model, additions, removed_labels, self.skip_broken)
        return self._set_fit_result(result)

    def calibrate(self, X: Any, *, reject: Any = None) -> OpenSetClassifier:
        """Set the threshold from known images of the deployment domain, which cover all classes.

        `X` may be a directory or a CSV manifest. `reject` holds unknown images of that domain.
        """
        model = self._model
        paths = _to_paths(X)
        rejects = () if reject is None else expand_inputs(reject)
        if len(paths) == 1 and (paths[0].is_dir() or is_manifest(paths[0])):
            samples = read_calibration_samples(model.metadata, paths[0], self.columns, rejects)
        else:
            samples = append_rejects(SampleTable.from_inputs(expand_inputs(X)), rejects)
        result = recalibrate_model(model, samples, skip_broken=self.skip_broken)
        self.threshold_images_ = result.threshold_images
        self.held_out_false_accept_ = result.held_out_false_accept
        return self._set_fitted_model(result.model)

    def predict(self, X: Any) -> np.ndarray:
        """Return labels [images], with `unknown_label` for an image below the threshold."""
        predictions = self._predict_inputs(X)
        unknown_label = self.unknown_label
        if unknown_label is not None and unknown_label in self.classes_.tolist():
            raise InputError(f"unknown_label {unknown_label!r} is a class. Pass another value.")
        has_integer_classes = self.classes_.dtype.kind == "i"
        is_integer = has_integer_classes and isinstance(unknown_label, numbers.Integral | None)
        if is_integer and unknown_label is None:
            unknown_label = UNKNOWN
        labels = [unknown_label if p.label is None else p.label for p in predictions]
        return np.array(labels, dtype=int if is_integer else object)

    def predict_nearest(self, X: Any) -> np.ndarray:
        """Return the known class with the highest logit [images], ignoring the threshold."""
        labels = [prediction.nearest for prediction in self._predict_inputs(X)]
        return np.array(labels, dtype=self.classes_.dtype)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return calibrated probabilities [images, classes], in the order of `classes_`."""
        predictions = self._predict_inputs(X, top_k=len(self._model.metadata.labels))
        labels = self.classes_.tolist()
        probabilities = [dict(prediction.top) for prediction in predictions]
        rows = [[by_label[label] for label in labels] for by_label in probabilities]
        return np.array(rows).reshape(-1, len(labels))

    def predict_top(self, X: Any, k: int = 3) -> list[list[tuple[Label, float]]]:
        """Return the `k` most probable (label, probability) pairs of each image."""
        if k < 1:
            raise InputError(f"k must be at least 1, got {k}.")
        return [list(prediction.top) for prediction in self._predict_inputs(X, top_k=k)]

    def score_samples(self, X: Any) -> np.ndarray:
        """Return scores [images], higher for known images. One below `threshold_` is unknown."""
        return np.array([prediction.score for prediction in self._predict_inputs(X)])

    def score(self, X: Any, y: Iterable[Any], sample_weight: Any = None) -> float:
        """Return the open-set accuracy: "unknown" is correct for a label of no known class.

        As in `evaluate`, a label matches a class by its directory name too, in any spelling.
        """
        predictions = self._predict_inputs(X)
        metadata = self._model.metadata
        labels = to_labels(y)
        if len(labels) != len(predictions):
            raise InputError(f"X has {len(predictions)} samples, and y has {len(labels)} values.")
        find_class = create_class_finder(metadata)
        class_by_label = {
            label: metadata.labels[class_index]
            for label in {*labels} - {None, UNKNOWN, self.unknown_label}
            if (class_index := find_class(str(label))) != UNKNOWN
        }
        class_by_label |= {label: label for label in metadata.labels}
        is_correct = [
            prediction.label == class_by_label.get(label)
            for prediction, label in zip(predictions, labels, strict=True)
        ]
        return float(np.average(is_correct, weights=sample_weight))

    def transform(self, X: Any) -> np.ndarray:
        """Return the backbone's features [images, dim], which the other methods accept as `X`."""
        return self._extract_features(X, fast=False).numpy()

    def evaluate(self, source: FilePath, unknown: Sequence[str] = ()) -> dict[str, Any]:
        """Return the output of `utl evaluate --format json` on a directory or a CSV manifest."""
        evaluation = evaluate_model(
            self._model, Path(source), self.columns, unknown, self.copies, self.skip_broken
        )
        return evaluation.to_dict()

    def sort_into(self, X: Any, folder: FilePath) -> dict[str, int]:
        """Copy each image to the subdirectory of `folder` for its prediction. Return the counts."""
        images = expand_inputs(X)
        if isinstance(images, Tensor):
            raise InputError("sort_into needs images, but X holds features.")
        model = self._model
        sorter = Sorter(model, Path(folder), images)
        feature_extractor = model.build_fast_extractor(encode_unknowns=True) if self.fast else None
        for result in model.predict_images(images, 0, feature_extractor):
            if isinstance(result, UTLError):
                raise result
            sorter.add_prediction(result)
        sorter.flush_unknowns()
        return dict(sorter.copy_counts)

    def to_onnx(self, path: FilePath, *, int8: bool = False, fixed_size: bool = False) -> None:
        """Export preprocessing, encoders, head and threshold to one file, as `utl onnx` does."""
        require_extra("onnx", "to_onnx")

        from utl.classifier.export.onnx_export import export_onnx

        export_onnx(self._model, Path(path), int8, fixed_size)

    def save(self, path: FilePath) -> None:
        """Write the model file that `utl fit` writes."""
        model = self._model
        (unknown_label,) = to_labels([self.unknown_label])
        options = {**model.metadata.options, "unknown_label": unknown_label}
        save_model(replace(model, metadata=replace(model.metadata, options=options)), Path(path))

    @classmethod
    def load(
        cls,
        path: FilePath,
        backbone: FilePath | Backbone | None = None,
        device: str = "auto",
        method: str | type[Method] | None = None,
    ) -> OpenSetClassifier:
        """Read a file from `save` or `utl fit`, and restore the parameters of its fit.

        Pass `backbone` if its weights file has moved, and `method` if that is not installed.
        """
        backbone = os.fspath(backbone) if isinstance(backbone, os.PathLike) else backbone
        model = load_model(Path(path), backbone, device, method)
        metadata = model.metadata
        options = metadata.options
        class_names = [
            *zip(metadata.labels, metadata.class_names, strict=True),
            *zip(metadata.class_directories, metadata.class_names, strict=True),
        ]
        if method is None:
            # `fit` imports a method that is not installed. A model file must not trigger an import.
            method = (
                metadata.method if metadata.method in get_installed_methods() else NOT_INSTALLED
            )
        classifier = cls(
            method,
            backbone=backbone or metadata.backbone,
            keep=options["keep"] or DEFAULT_KEEP,
            false_accept=options.get("false_accept"),
            names={label: name for label, name in class_names if str(label) != name} or None,
            unknown_label=options.get("unknown_label"),
            device=device,
            precision="auto" if isinstance(backbone, Backbone) else metadata.precision,
            seed=options.get("seed", 1),
            settings=remove_model_keys(options.get("keys", metadata.settings)) or None,
            copies=options.get("copies", "near"),
            levels=options.get("levels"),
            crop=metadata.crop,
        )
        return classifier._set_fitted_model(model)

    @property
    def threshold_(self) -> float:
        return self._model.metadata.threshold

    @threshold_.setter
    def threshold_(self, value: float) -> None:
        if np.isnan(value):
            raise InputError("threshold_ must be a number, got NaN.")
        self.model_ = self._model.with_threshold(float(value))

    @property
    def keep_(self) -> float | None:
        return self._model.metadata.keep

    @property
    def false_accept_(self) -> float | None:
        return self._model.metadata.false_accept

    @property
    def expected_(self) -> dict[Label, Mapping[str, Any]]:
        metadata = self._model.metadata
        return dict(zip(metadata.labels, metadata.class_metrics, strict=True))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self.model_

    def _set_fit_result(self, result: FitResult) -> OpenSetClassifier:
        self.suspects_ = [
            (issue.image.display_name, issue.kind, issue.description)
            for issue in result.label_issues
        ]
        return self._set_fitted_model(result.model)

    def _set_fitted_model(self, model: Model) -> OpenSetClassifier:
        self.model_ = model
        self.classes_ = np.array(sorted(model.metadata.labels))
        self.n_features_in_ = model.backbone.dim
        return self

    def _predict_inputs(self, X: Any, top_k: int = 0) -> list[Prediction]:
        return self._model.predict_features(self._extract_features(X, self.fast), top_k)

    def _extract_features(self, X: Any, fast: bool) -> Tensor:
        model = self._model
        inputs = to_inputs(X)
        if isinstance(inputs, Tensor):
            return normalize_features(inputs, model.backbone.dim)
        if not inputs:
            return torch.zeros(0, model.backbone.dim, dtype=torch.float32)
        feature_extractor = model.fast_extractor if fast else FeatureExtractor(model.backbone)
        return feature_extractor.encode_uncached(model.prepare_images(inputs))

    def _get_names(self) -> Path | Mapping[Any, str] | None:
        return Path(self.names) if isinstance(self.names, str | os.PathLike) else self.names

    def _read_inputs(
        self, X: Any, y: Iterable[Any] | None, groups: Any, reject: Any, unlabelled: Any
    ) -> TrainingInputs:
        names = self._get_names()
        reject_paths: list[Path] = []
        pool_paths: list[Path] = []
        if y is not None:
            inputs = TrainingInputs.from_arrays(to_inputs(X), to_labels(y), names, groups)
        else:
            sources = _to_sources(X, groups, "fit")
            reject_paths = _to_paths(reject)
            pool_paths = _to_paths(unlabelled)
            inputs = TrainingInputs.from_paths(
                sources, names, reject_paths, pool_paths, self.columns
            )
        if reject is not None and not reject_paths:
            inputs = inputs.with_rejects(expand_inputs(reject))
        if unlabelled is not None and not pool_paths:
            inputs = inputs.with_pool(expand_inputs(unlabelled))
        return inputs

    def _build_config(self) -> FitConfig:
        if not isinstance(self.seed, numbers.Integral):
            raise InputError(f"seed must be an integer, got {self.seed!r}.")
        loaded_backbone = self.backbone if isinstance(self.backbone, Backbone) else None
        if loaded_backbone and self.precision not in ("auto", loaded_backbone.precision):
            raise InputError(
                f"precision is {self.precision!r}, but backbone is loaded in "
                f"{loaded_backbone.precision}. Omit precision."
            )
        overrides = {
            BACKBONE_KEY: None if loaded_backbone else self.backbone,
            "MODEL.DEVICE": self.device,
            "MODEL.PRECISION": self.precision,
            **(self.settings or {}),
        }
        false_accept = None if self.false_accept is None else float(self.false_accept)
        is_keep_unset = false_accept is not None and self.keep == DEFAULT_KEEP
        options = FitOptions(
            keep=None if is_keep_unset else float(self.keep),
            false_accept=false_accept,
            seed=int(self.seed),
            copies=self.copies,
            levels=None if self.levels is None else (float(self.levels[0]), float(self.levels[1])),
            skip_broken=self.skip_broken,
            crop=None if self.crop is None else Box.parse_values(self.crop),
            overrides={key.upper(): value for key, value in overrides.items() if value is not None},
        )
        return FitConfig.from_options(self.method, options, loaded_backbone)


def _to_sources(X: Any, groups: Any, method_name: str) -> list[Path]:
    """Return the directories and manifests in `X`, for a call without `y`."""
    if groups is not None:
        raise InputError("groups requires y. In a CSV manifest, use the column `group`.")
    if not (sources := _to_paths(X)):
        raise InputError(
            f"{method_name} requires y to be passed, but the target y is None. Pass the labels as "
            "y, or pass a directory of class directories or a CSV manifest as X."
        )
    return sources


def _to_paths(value: Any) -> list[Path]:
    """Return `value` as paths if it is a path or a list of paths, or else []."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    return list(map(Path, items))
