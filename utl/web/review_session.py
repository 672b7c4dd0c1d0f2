"""The state of one `utl review`: its images, its decisions and its current model."""

from __future__ import annotations

import logging
import os
import queue
import re
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.console_output import format_picked_summary, format_threshold_summary
from utl.classifier.fitting.original_set import OriginalSet
from utl.classifier.fitting.refit import refit_model
from utl.classifier.model import Model
from utl.classifier.serialization import save_model
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.images.image_ref import ImageRef
from utl.web.annotations import AnnotationFile
from utl.web.decisions import Decisions
from utl.web.file_index import is_valid_cell
from utl.web.predictions import ReviewPredictions
from utl.web.review_images import ReviewImages
from utl.web.threshold_curve import apply_threshold

JOB_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a timeout
REFIT_TITLE = "Refitting"

logger = logging.getLogger(__name__)


class ReviewSession:
    """Request handlers call this from worker threads, and queue long jobs.

    The main thread runs those jobs in `run_next_job`, where Ctrl-C can interrupt them.
    """

    def __init__(
        self,
        model: Model,
        model_path: Path,
        annotations: AnnotationFile,
        threshold: float | None = None,
    ) -> None:
        """`model` is the content of `model_path`. A `threshold` replaces its own, unsaved."""
        self.initial_model = model if threshold is None else apply_threshold(model, threshold)
        self.annotations = annotations
        self.status: dict[str, Any] = {"busy": "Reading images", "model": None}
        self.page_data: dict[str, Any] = {}  # the response to GET /api/model
        self._initial_model_path = model_path
        self._stored_threshold = model.metadata.threshold
        self._neighbors: dict[str, ImageRef] = {}  # the training images returned so far
        self._jobs = queue.Queue[Callable[[], None]]()
        self._submit_lock = threading.Lock()
        self._backbone_lock = threading.Lock()

    @property
    def predictions(self) -> ReviewPredictions:
        return self.decisions.predictions

    def load_images(self, images: Sequence[ImageRef], directories: Sequence[Path] = ()) -> None:
        """Encode and predict `images`. Most routes respond with 503 until this returns.

        An image that is moved later is searched for in `directories`.
        """

        def report_progress(done: int, total: int) -> None:
            self.status |= {"busy": "Encoding images", "done": done, "total": total}

        self.review_images = ReviewImages(self.initial_model, images, report_progress)
        self.status |= {"busy": "Building the queues", "total": None}
        model = _relocate_training_images(self.initial_model, self.review_images.all_images)
        self.initial_model = model
        self._track_files(directories)
        with self.annotations.lock_and_refresh():
            listed_keys = set(self.annotations.rows_by_key)
        self._originals = OriginalSet.from_reviewed_model(
            model, self._initial_model_path, self.annotations.path, listed_keys
        )
        predictions = ReviewPredictions(model, self.review_images, self._originals)
        self.decisions = Decisions(self.annotations, predictions, self._originals)
        self._publish_predictions(
            predictions, self._initial_model_path, self._stored_threshold, self._find_newer_model()
        )

    def _track_files(self, directories: Sequence[Path]) -> None:
        """Track the input files, and the training files that they are copies of."""
        paths = [image.name for image in self.review_images.all_images]
        if index := self.initial_model.training_index:
            training_keys = [key for key in self.review_images.images if key in index.index_by_key]
            paths = [
                index.paths[index.index_by_key[key]] for key in training_keys if index.paths
            ] + paths
        self.annotations.crop = self.initial_model.metadata.crop
        self.annotations.files.search_directories = directories
        self.annotations.files.update_paths(path for path in paths if path and is_valid_cell(path))

    def _publish_predictions(
        self,
        predictions: ReviewPredictions,
        model_path: Path,
        stored_threshold: float,
        notes: Sequence[str] = (),
        report: Mapping[str, Any] | None = None,
    ) -> None:
        page_data = predictions.to_page_data()
        page_data |= {
            "file": to_printable(model_path.name),
            "list": to_printable(self.annotations.path.name),
            "saved_threshold": stored_threshold,
            "notes": [*notes, *page_data["notes"]],
            "report": report,
        }
        self.decisions.predictions = predictions
        self.page_data = page_data
        self.status |= {"busy": None, "model": uuid.uuid4().hex}

    def get_image(self, key: str) -> ImageRef | None:
        """Return an input image or a neighbor, at its current path if it has moved."""
        image = self.review_images.images.get(key) or self._neighbors.get(key)
        return image and (self.annotations.files.locate_image(image) or image)

    def find_neighbors(self, image: ImageRef, features: Tensor) -> list[dict[str, Any]]:
        """Return the training images nearest to `features` [dim], and make them servable."""
        predictions = self.predictions
        neighbors = predictions.model.find_neighbors(features, image)
        self._neighbors |= {neighbor.key: neighbor for neighbor, _ in neighbors}
        return [
            {"id": neighbor.key, "label": predictions.class_ids[label]}
            for neighbor, label in neighbors
        ]

    def suggest_cluster_name(self, cluster_index: int) -> str | None:
        with self._backbone_lock:
            return self.predictions.suggest_cluster_name(cluster_index)

    def predict_upload(self, image: ImageRef) -> dict[str, Any]:
        """Return the prediction and the neighbors of `image`, without caching its features."""
        with self._backbone_lock:
            predictions = self.predictions
            model = predictions.model
            (image,) = model.prepare_images([image])
            features = FeatureExtractor(model.backbone).encode_uncached([image])
        (prediction,) = predictions.predict_features(features)
        neighbors = self.find_neighbors(image, features[0])
        return predictions.serialize_prediction(prediction) | {"neighbors": neighbors}

    def submit_refit(self) -> None:
        """Queue a refit, unless one is running."""
        self._submit_job(REFIT_TITLE, self._refit_model)

    def submit_threshold(self, threshold: float) -> None:
        model = apply_threshold(self.predictions.model, threshold)
        self._submit_job("Saving", lambda: self._save_and_activate_model(model))

    def _submit_job(self, title: str, job: Callable[[], None]) -> None:
        with self._submit_lock:
            running_title = self.status["busy"]
            if running_title == title == REFIT_TITLE:
                return
            if running_title:
                raise UTLError(f"Not started, as another job was running ({running_title}).")
            self.status |= {"busy": title, "error": None, "job": uuid.uuid4().hex}
            self._jobs.put(job)

    def run_next_job(self) -> None:
        """Run one queued job, or return after JOB_POLL_SECONDS. Errors go to `status`."""
        try:
            with suppress(queue.Empty):
                job = self._jobs.get(timeout=JOB_POLL_SECONDS)
                job()
        except Exception as error:
            logger.error("Error: %s", error, exc_info=not isinstance(error, UTLError))
            self.status |= {"busy": None, "error": str(error)}

    def _refit_model(self) -> None:
        """Fit on the original set and the list. The other input images are the unlabelled pool."""
        records, images = self.decisions.collect_refit_inputs()
        model = _relocate_training_images(self.initial_model, images)
        pool = [image for image in images if image.key not in self.predictions.calibration_keys]
        # The current model's options have the rate of a saved threshold.
        metadata = replace(model.metadata, options=self.predictions.model.metadata.options)
        with self._backbone_lock:
            model = refit_model(replace(model, metadata=metadata), records, pool, self._originals)
        self._save_and_activate_model(self._originals.record_review(model, self.annotations.path))

    def _save_and_activate_model(self, model: Model) -> None:
        path = next(
            path for path in map(self._get_output_path, count(1)) if not os.path.lexists(path)
        )
        save_model(model, path)
        logger.info("Saved %s", to_printable(path))
        summary = (
            [format_threshold_summary(model), *format_picked_summary(model)]
            if model.out_of_fold_scores
            else []
        )
        predictions = ReviewPredictions(model, self.review_images, self._originals)
        report = {
            "saved": to_printable(path),
            "notes": summary,
            "previous": predictions.find_changes(self.predictions),
        }
        self._publish_predictions(predictions, path, model.metadata.threshold, report=report)

    def _get_output_path(self, number: int) -> Path:
        """Return MODEL-reviewed-NUMBER in the annotation file's directory."""
        stem = re.sub(r"-reviewed-\d+$", "", self._initial_model_path.stem)
        suffix = self._initial_model_path.suffix
        return self.annotations.path.with_name(f"{stem}-reviewed-{number}{suffix}")

    def _find_newer_model(self) -> list[str]:
        """Return a note if a review has saved a model after the one that this review opened."""
        paths = [
            self._initial_model_path,
            *takewhile(Path.is_file, map(self._get_output_path, count(1))),
        ]
        newest_path = max(paths, key=lambda path: path.stat().st_mtime_ns)
        if newest_path == self._initial_model_path:
            return []
        note = f"{newest_path.name} is newer than this model. To use it, pass it to utl review."
        return [to_printable(note)]


def _relocate_training_images(model: Model, images: Sequence[ImageRef]) -> Model:
    index = model.training_index
    return replace(model, training_index=index and index.with_relocated_files(images))
