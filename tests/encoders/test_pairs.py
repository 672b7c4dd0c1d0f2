"""Backbones with several encoders, and their feature stores."""

import copy
import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.synthetic_datasets import make_noise
from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.feature_store import make_cache_key
from utl.cache.prefetch import get_thread_count
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.image_encoder import ImageEncoder
from utl.encoders.text_encoder import TextEncoder
from utl.images import decoding
from utl.images.image_ref import ImageRef
from utl.images.transforms import CENTER_CROP, RandomCrop

IMAGES = [ImageRef(str(seed), make_noise(seed, size=48)[:40]) for seed in range(11)]
SIGLIP = "hf-hub:tiny/siglip"
DINO = "timm:tiny/dino"


@pytest.fixture
def pair(siglip, dino):
    return Backbone.load(f"{SIGLIP}+{DINO}", "cpu")


def create_extractor(backbone_name):
    return FeatureExtractor(Backbone.load(backbone_name, "cpu"))


@pytest.mark.parametrize("transform", [CENTER_CROP, RandomCrop("0")], ids=str)
def test_pair_concatenates_features_and_decodes_each_file_once(
    pair, transform, tmp_path, monkeypatch
):
    for image in IMAGES:
        image.open().save(tmp_path / f"{image.name}.png")
    files = [ImageRef(str(tmp_path / f"{image.name}.png")) for image in IMAGES]
    encoder_features = [
        create_extractor(name).encode_uncached(files, transform) for name in (SIGLIP, DINO)
    ]
    monkeypatch.setattr(decoding, "decode_image", decode := mock.Mock(wraps=decoding.decode_image))
    features = FeatureExtractor(pair).get_cached_features(files, transform)
    assert decode.call_count == len(files)
    assert_close(features, torch.cat(encoder_features, dim=1) / math.sqrt(2))
    assert_close(pair.split(features), encoder_features)
    text_features = pair.encode_names(["cat"], "{}")
    expected_logits = pair.logit_scale * encoder_features[0] @ text_features.T
    assert_close(pair.logits(features, text_features), expected_logits)


def test_pair_encodes_only_the_images_missing_from_each_store(pair, monkeypatch):
    expected = FeatureExtractor(pair).encode_uncached(IMAGES)
    create_extractor(SIGLIP).populate_cache(IMAGES[:7])
    create_extractor(DINO).populate_cache(IMAGES[5:9])
    image_counts = {SIGLIP: 0, DINO: 0}
    encode = ImageEncoder.encode

    def count_and_encode(self, pixels, patches):
        image_counts[self.name] += len(pixels)
        return encode(self, pixels, patches)

    monkeypatch.setattr(ImageEncoder, "encode", count_and_encode)
    assert_close(FeatureExtractor(pair).get_cached_features(IMAGES), expected)
    create_extractor(f"{DINO}+{SIGLIP}").populate_cache(IMAGES)
    assert image_counts == {SIGLIP: 4, DINO: 7}


def test_unsupported_operations_on_a_pair_raise(pair):
    with pytest.raises(UTLError, match=r"pixels.*\b2\b.*\b1\b"):
        pair.encode_pixels(torch.zeros(1, 3, 32, 32))
    with pytest.raises(UTLError, match=r"3, 32, 32\].*3, 40, 40\]"):
        pair.encode_pixels([torch.zeros(1, 3, 40, 40)] * 2)
    with pytest.raises(UTLError, match=f"patches.*{DINO}"):
        FeatureExtractor(pair, patches=True)
    with pytest.raises(UTLError, match=DINO):
        Backbone.load(f"{DINO}+{SIGLIP}", "cpu").encode_names(["cat"], "{}")


def test_image_encoding_does_not_build_the_text_tower(pair, monkeypatch):
    monkeypatch.setattr(TextEncoder, "tower", property(lambda _: pytest.fail("built the tower")))
    assert FeatureExtractor(pair).encode_uncached(IMAGES[:1]).shape == (1, pair.dim)


def test_deep_copy_shares_the_backbone(pair):
    assert copy.deepcopy(pair) is pair


def test_exported_encoder_returns_the_same_features(pair):
    pixels = torch.randn(3, 3, 32, 32)
    for encoder in pair.image_encoders:
        program = torch.export.export(encoder.exportable(), (pixels,))
        assert "mkldnn" not in program.graph_module.code
        assert_close(program.module()(pixels), encoder.encode(pixels))


def test_batches_are_lazy_and_continue_after_unreadable_files(backbone, tmp_path):
    missing_files = [ImageRef(str(tmp_path / f"{index}.jpg")) for index in range(9)]
    image_iterator = iter(missing_files + IMAGES * 3)
    batches = FeatureExtractor(backbone).iter_encoded_batches(image_iterator)
    first_batch = next(batches)
    assert first_batch.images == []
    assert first_batch.features.shape == (0, 32)
    assert len(first_batch.errors) == 8
    second_batch = next(batches)
    assert second_batch.images == IMAGES[:7]
    assert "8.jpg" in str(*second_batch.errors)
    assert_close(second_batch.features, FeatureExtractor(backbone).encode_uncached(IMAGES[:7]))
    assert next(image_iterator, None) is not None


def test_features_cached_under_another_decoding_are_not_returned(backbone, tmp_path):
    Image.fromarray(make_noise(0, size=200)).save(
        tmp_path / "large.jpg"
    )  # decoded at half its size
    Image.fromarray(make_noise(0)[..., 0].astype(np.float32) / 255).save(tmp_path / "float.tiff")
    images = [ImageRef(str(tmp_path / name)) for name in ("large.jpg", "float.tiff")]
    extractor = FeatureExtractor(backbone)
    extractor.store.add(
        [make_cache_key(image.key, CENTER_CROP) for image in images], torch.ones(2, 32)
    )
    assert_close(extractor.get_cached_features(images), extractor.encode_uncached(images))


def test_decoder_thread_count_is_the_core_count_per_local_rank(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(24), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # as under torchrun
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert get_thread_count() == 6
