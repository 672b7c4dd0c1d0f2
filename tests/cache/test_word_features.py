"""The cache of word features."""

import pytest
import torch
from torch.testing import assert_close
from word_features import write_quantized_features

from tests.encoders import models
from utl.cache.word_features import get_bundled_path, get_word_features
from utl.encoders.backbone import Backbone
from utl.encoders.text_encoder import TextEncoder

WORDS = ["cat", "oak", "go-kart", "anvil", "pop bottle"]


@pytest.fixture
def encoded_words(monkeypatch):
    """The list of all words that are passed to a text encoder."""
    words = []
    encode_names = TextEncoder.encode_names

    def record_and_encode(self, names, template):
        words.extend(names)
        return encode_names(self, names, template)

    monkeypatch.setattr(TextEncoder, "encode_names", record_and_encode)
    return words


def test_only_words_that_are_not_bundled_are_encoded_and_only_once(
    backbone, encoded_words, tmp_path, monkeypatch
):
    monkeypatch.setattr("utl.cache.word_features.BUNDLED_DIRECTORY", tmp_path)
    expected = backbone.encode_names(WORDS, "a {}.")
    write_quantized_features(get_bundled_path(backbone, "a {}."), WORDS[1:4], expected[1:4])
    encoded_words.clear()
    for _ in range(2):
        features = get_word_features(backbone, WORDS, "a {}.")
        assert torch.cosine_similarity(features, expected).min() > 0.9999
    assert encoded_words == ["cat", "pop bottle"]
    assert torch.equal(get_word_features(backbone, WORDS, "{}"), backbone.encode_names(WORDS, "{}"))


def test_new_encoding_version_invalidates_cached_features(backbone, encoded_words, monkeypatch):
    get_word_features(backbone, WORDS, "{}")
    monkeypatch.setattr("utl.cache.word_features.TEXT_ENCODING_VERSION", -1)
    for _ in range(2):
        get_word_features(backbone, WORDS, "{}")
    assert encoded_words == WORDS * 2


def test_features_of_a_slow_tower_are_cached_in_chunks(encoded_words, monkeypatch):
    monkeypatch.setattr("utl.cache.word_features.WORDS_PER_CHUNK", 2)
    clip = models.build_clip(
        models.make_clip_config(text={"no_causal_mask": True, "pool_type": "last"})
    )
    backbone = Backbone.from_model(clip, device="cpu")
    get_word_features(backbone, WORDS[:2], "{}")
    features = get_word_features(backbone, WORDS, "{}")
    assert encoded_words == WORDS
    assert_close(features, backbone.encode_names(WORDS, "{}"))
