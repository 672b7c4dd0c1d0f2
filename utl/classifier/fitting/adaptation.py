"""`utl predict --adapt`: retrain on the stored features, with the inputs as the unlabelled pool."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from utl.cache.prefetch import prefetch_batches
from utl.classifier.fitting.config import FitConfig
from utl.classifier.fitting.deduplication import drop_pool_duplicates, group_duplicates
from utl.classifier.fitting.encoding import subsample_pool
from utl.classifier.fitting.pipeline import retrain_model
from utl.classifier.fitting.recalibration import repeat_calibration
from utl.classifier.inputs.training_inputs import ClassNames
from utl.classifier.model import ImagePrediction, Model, isolate_torch_modes
from utl.classifier.samples import SampleTable
from utl.common.errors import UTLError
from utl.common.progress import track_progress
from utl.images.image_ref import ImageRef
from utl.images.perceptual_hash import MIN_DECODED_SIDE, compute_perceptual_hash

HASH_BATCH_SIZE = 256


def adapt_model(model: Model, pool: SampleTable) -> Model:
    """Retrain `model` on its stored features and on the encoded `pool`."""
    assert model.training_index is not None
    config = FitConfig.from_model(model)
    with isolate_torch_modes(model.backbone):
        samples = group_duplicates(model.training_index.to_samples(), config.options.exact)
        pool = drop_pool_duplicates(pool, samples, model.training_index, config.options.exact)
    classes = ClassNames(
        model.metadata.labels, model.metadata.class_names, model.metadata.class_directories
    )
    return repeat_calibration(retrain_model(model, samples, pool, classes, config), model)


def adapt_and_predict(
    model: Model, images: Sequence[ImageRef], top_k: int
) -> tuple[Model, Iterator[ImagePrediction | UTLError]]:
    """Return the model adapted to `images`, and the read errors followed by its predictions."""
    _check_adaptable(model)
    results = list(track_progress(model.predict_images(images), "Encoding", len(images), "image"))
    errors = [result for result in results if isinstance(result, UTLError)]
    encoded = [result for result in results if isinstance(result, ImagePrediction)]
    if not encoded:
        return model, iter(errors)
    readable_images = [result.image for result in encoded]
    features = torch.stack([result.features for result in encoded])
    pool = replace(SampleTable.from_inputs(readable_images), features=features)
    model = adapt_model(model, _add_signatures(subsample_pool(pool)))
    predictions = map(
        ImagePrediction, readable_images, model.predict_features(features, top_k), features
    )
    return model, iter([*errors, *predictions])


def _check_adaptable(model: Model) -> None:
    if model.training_index is None or model.training_index.features is None:
        raise UTLError("--adapt needs training features, which the model lacks. Run utl fit again.")
    if not model.find_method().uses_unlabelled:
        raise UTLError(f"The method {model.metadata.method} does not support --adapt. Fit utl+.")


def _add_signatures(pool: SampleTable) -> SampleTable:
    """Fill `signatures` without writing to the cache. Rows that became unreadable are dropped."""
    batches = prefetch_batches(
        lambda image: compute_perceptual_hash(image.open(MIN_DECODED_SIDE)),
        pool.images,
        HASH_BATCH_SIZE,
    )
    signatures = dict(result for results, _ in batches for result in results)
    pool = pool.select_rows([row for row, image in enumerate(pool.images) if image in signatures])
    return replace(pool, signatures=torch.from_numpy(np.stack(list(signatures.values()))))
