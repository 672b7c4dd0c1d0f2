"""The encode stage: each image is decoded once, for its features and its perceptual hash."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace

import torch

from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.file_hashes import UNREADABLE_IMAGES_MESSAGE
from utl.cache.populate import create_perceptual_hash_field, populate_fields
from utl.classifier.inputs.validation import normalize_features
from utl.classifier.samples import SampleTable, hash_groups
from utl.common.errors import raise_if_errors
from utl.common.escaping import to_printable
from utl.encoders.backbone import Backbone
from utl.images.bit_depth import IntensityRange
from utl.images.boxes import Box
from utl.images.image_ref import compute_shared_range
from utl.learning.support_set import subsample_evenly

MAX_POOL_SIZE = 20_000

logger = logging.getLogger(__name__)


def find_levels(samples: SampleTable) -> IntensityRange | None:
    """Return the intensity range of the images with more than 8 bits, if there are any."""
    return None if samples.is_encoded else compute_shared_range(samples.images)


def subsample_pool(pool: SampleTable) -> SampleTable:
    """Return at most `MAX_POOL_SIZE` evenly spaced rows of `pool`."""
    if len(pool) <= MAX_POOL_SIZE:
        return pool
    logger.info("Using %d of the %d unlabelled images, evenly spaced", MAX_POOL_SIZE, len(pool))
    return pool.select_rows(subsample_evenly(torch.arange(len(pool)), MAX_POOL_SIZE))


def encode_samples(
    samples: SampleTable,
    backbone: Backbone,
    levels: IntensityRange | None,
    skip_broken: bool,
    crop: Box | None = None,
) -> SampleTable:
    """Fill `features` and `signatures`. Features that the user passed are only normalized.

    An unreadable image raises an error, or with `skip_broken` its row is dropped. `crop` applies
    to the images without a box. The boxes of one frame become a group, unless the user set one.
    """
    if not len(samples):
        return replace(samples, features=torch.zeros(0, backbone.dim))
    if samples.is_encoded:
        return replace(samples, features=normalize_features(samples.features, backbone.dim))
    images = [image.with_levels(levels).with_crop(crop) for image in samples.images]
    feature_extractor = FeatureExtractor(backbone)
    feature_fields = feature_extractor.get_cache_fields()
    signature_field = create_perceptual_hash_field(feature_fields[0].min_side)
    errors = populate_fields(
        images, [*feature_fields, signature_field], feature_extractor.batch_size
    )
    if not skip_broken or len(errors) == len(images):
        raise_if_errors(
            [*dict.fromkeys(map(str, errors.values()))],
            f"{UNREADABLE_IMAGES_MESSAGE} (--skip-broken skips them)",
        )
    for error in errors.values():
        logger.warning("Skipped. %s", to_printable(error))
    readable_rows = [row for row, image in enumerate(images) if image not in errors]
    samples = replace(samples, images=images).select_rows(readable_rows)
    return replace(
        group_frames(samples),
        features=feature_extractor.read_cached(samples.images),
        signatures=signature_field.read(samples.images),
    )


def group_frames(samples: SampleTable) -> SampleTable:
    """Give the boxes of a frame that has several one user group, unless they have a group."""
    frame_key_by_key = {image.key: image.frame.key for image in samples.images if image.box}
    box_counts = Counter(frame_key_by_key.values())
    frame_keys = [image.frame.key for image in samples.images]
    groups = hash_groups([f"frame {key}" if box_counts[key] > 1 else "" for key in frame_keys])
    return replace(samples, user_groups=samples.user_groups.where(samples.user_groups != 0, groups))
