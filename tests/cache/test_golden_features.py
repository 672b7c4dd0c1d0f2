"""Cached features are invalidated only by a version constant, and these tests guard the constants.

If a test fails after an intended change to decoding, a transform, a tokenizer or a tower, change
the version constant that it names, and replace that version's golden values. Never update the
values alone: users' caches would then mix the old features with the new.
"""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file
from torch.testing import assert_close

from tests.release.inputs import make_clip_state_dict
from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.word_features import TEXT_ENCODING_VERSION
from utl.encoders.backbone import Backbone
from utl.images.image_ref import ImageRef
from utl.images.transforms import CENTER_CROP, PREPROCESSING_VERSION, RandomCrop

# Allows for another CPU or JPEG library.
TOLERANCE = 5e-4
# The first five dimensions of each feature, by version.
GOLDEN_IMAGE_FEATURES = {
    "bicubic1": {
        "rotated JPEG": [0.13611, -0.3208, 0.0615, 0.09532, -0.05906],
        "large bitmap": [0.14421, -0.31279, 0.06063, 0.11006, -0.0352],
        "transparent PNG": [0.09011, -0.24903, -0.01911, 0.04588, 0.01081],
        "12-bit PNG": [0.16166, -0.31284, 0.09206, 0.08315, -0.03337],
        "random crop 0": [0.14269, -0.31094, 0.0574, 0.09933, -0.03755],
        "random crop 1": [0.10593, -0.27103, 0.0651, 0.13616, -0.02116],
        "last patch": [-0.21594, -0.08057, -0.16516, -0.30298, -0.16211],
        "squash": [0.13441, -0.30268, 0.05892, 0.09511, -0.05221],
        "crop_fraction": [0.14422, -0.31323, 0.06875, 0.12336, -0.03815],
        "interpolation": [0.14258, -0.31128, 0.06381, 0.11902, -0.03991],
    }
}
GOLDEN_TEXT_FEATURES = {
    1: {
        "Crème_brûlée": [0.05834, -0.09917, -0.1638, 0.01955, 0.10978],
        "go-kart": [0.18585, -0.0725, -0.20991, 0.20218, 0.20562],
    }
}


@pytest.fixture(scope="module")
def deterministic_backbone(tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "clip.safetensors"
    save_file(make_clip_state_dict(), path)
    return Backbone.load(f"openai@{path}", "cpu")


def encode_file(pil_image, image_format, **options):
    buffer = io.BytesIO()
    pil_image.save(buffer, image_format, **options)
    return ImageRef(image_format, data=buffer.getvalue())


def compute_image_features(backbone):
    """Return one feature for each decoding path, transform and preprocessing option."""
    pixels = np.random.RandomState(0).randint(0, 256, (6, 8, 4), dtype=np.uint8)
    rgba_image = Image.fromarray(pixels).resize((320, 240))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large_image = rgba_image.convert("RGB").resize((1800, 1400))
    gray_image = Image.fromarray(13 * np.asarray(rgba_image, np.uint16)[..., 0])
    # A random crop is seeded by the content hash, which for an array depends on no compressor.
    array_image = ImageRef("array", np.asarray(rgba_image.convert("RGB")))
    images = {
        "rotated JPEG": encode_file(large_image, "JPEG", quality=95, exif=exif),
        "large bitmap": encode_file(large_image, "BMP"),
        "transparent PNG": encode_file(rgba_image, "PNG"),
        "12-bit PNG": encode_file(gray_image, "PNG"),
    }
    extractor = FeatureExtractor(backbone)
    features = dict(
        zip(images, extractor.encode_uncached(list(images.values()), CENTER_CROP), strict=True)
    )
    for seed in ("0", "1"):
        features[f"random crop {seed}"] = extractor.encode_uncached(
            [array_image], RandomCrop(seed)
        )[0]
    features["last patch"] = FeatureExtractor(backbone, patches=True).encode_uncached(
        [array_image]
    )[0, -1]
    model = backbone.image_encoders[0].model
    for option, value in [("squash", True), ("crop_fraction", 0.875), ("interpolation", "nearest")]:
        preprocessing = replace(model.config.preprocessing, **{option: value})
        variant = replace(model, config=replace(model.config, preprocessing=preprocessing))
        features[option] = FeatureExtractor(Backbone([variant], "cpu")).encode_uncached(
            [array_image]
        )[0]
    return features


def compute_text_features(backbone):
    words = ["Crème_brûlée", "go-kart"]
    return dict(zip(words, backbone.encode_names(words, "a {}."), strict=True))


def assert_matches_golden(features, golden_values):
    actual = {name: feature[:5] for name, feature in features.items()}
    expected = {name: torch.tensor(values) for name, values in golden_values.items()}
    assert_close(actual, expected, atol=TOLERANCE, rtol=0)


def test_image_features_match_the_preprocessing_version(deterministic_backbone):
    features = compute_image_features(deterministic_backbone)
    assert_matches_golden(features, GOLDEN_IMAGE_FEATURES[PREPROCESSING_VERSION])


def test_text_features_match_the_text_encoding_version(deterministic_backbone):
    features = compute_text_features(deterministic_backbone)
    assert_matches_golden(features, GOLDEN_TEXT_FEATURES[TEXT_ENCODING_VERSION])


def test_store_is_named_by_fingerprint_preprocessing_version_and_precision(
    deterministic_backbone, cache_directory
):
    name = f"eba12bfd1734262d-{PREPROCESSING_VERSION}-float32"
    assert (
        FeatureExtractor(deterministic_backbone).store.directory
        == cache_directory / "features" / name
    )
    patch_store = FeatureExtractor(deterministic_backbone, patches=True).store
    assert patch_store.directory == cache_directory / "features" / f"{name}-patches"
