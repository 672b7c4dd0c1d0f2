"""A cache of the text features of long word lists, per text encoder.

SigLIP 2 takes eight times as long per prompt as CLIP, so its features of the default negative
words are bundled with UTL.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from utl.common.errors import UTLError
from utl.common.files import RESOURCES, get_cache_directory, hash_json
from utl.common.progress import track_progress
from utl.common.serialization import FileFormat
from utl.common.timer import pause_timer
from utl.encoders.backbone import Backbone

WORD_FEATURES_FORMAT = FileFormat("word features")
BUNDLED_DIRECTORY = RESOURCES / "word_features"
# Increment it, and regenerate the bundled files, whenever a change to a tokenizer or a text tower
# changes the features. tests/cache/test_golden_features.py detects that.
TEXT_ENCODING_VERSION = 1
# Words per cache file for a slow tower, so that an interrupted run loses a minute or two at most.
WORDS_PER_CHUNK = 1000

logger = logging.getLogger(__name__)


def get_word_features(backbone: Backbone, words: Sequence[str], template: str) -> Tensor:
    """Return the features [words, text.dim] of `words` in `template`, on `backbone.device`."""
    features_by_word = _read_bundled_features(get_bundled_path(backbone, template))
    if not features_by_word.keys() & words:
        return encode_words_cached(backbone, words, template).to(backbone.device)
    if missing_words := [word for word in words if word not in features_by_word]:
        missing_features = encode_words_cached(backbone, missing_words, template)
        features_by_word |= dict(zip(missing_words, missing_features, strict=True))
    return torch.stack([features_by_word[word] for word in words]).to(backbone.device)


@pause_timer()
def encode_words_cached(backbone: Backbone, words: Sequence[str], template: str) -> Tensor:
    """Return CPU features [words, text.dim], from the cache directory if they are there."""
    if backbone.text.shares_prefix or len(words) <= WORDS_PER_CHUNK:
        return _load_or_encode(backbone, words, template)
    chunks = track_progress(
        list(batched(words, WORDS_PER_CHUNK)), "Encoding words", unit="thousand"
    )
    return torch.cat([_load_or_encode(backbone, chunk, template) for chunk in chunks])


def _load_or_encode(backbone: Backbone, words: Sequence[str], template: str) -> Tensor:
    encoder_key = f"{backbone.text.model.fingerprint}-{backbone.text_precision}"
    path = (
        get_cache_directory()
        / "words"
        / f"{encoder_key}-{hash_json([template, list(words)])}.safetensors"
    )
    with suppress(UTLError):  # the file is missing or corrupt
        tensors, metadata = WORD_FEATURES_FORMAT.read_tensors(path)
        if metadata.get("encoding_version", 1) == TEXT_ENCODING_VERSION:
            return tensors["features"]
    logger.info("Encoding %s words, once for this backbone", f"{len(words):,}")
    features = backbone.encode_names(words, template).cpu()
    WORD_FEATURES_FORMAT.write_tensors(
        path, {"features": features}, {"encoding_version": TEXT_ENCODING_VERSION}
    )
    return features


def get_bundled_path(backbone: Backbone, template: str) -> Path:
    """Return the path of the bundled features for `backbone` and `template`. It may not exist."""
    file_name = f"{backbone.text.model.fingerprint}-{hash_json(template, 8)}.safetensors"
    return BUNDLED_DIRECTORY / file_name


def _read_bundled_features(path: Path) -> dict[str, Tensor]:
    """Dequantize the int8 features that basis/word_features.py writes. Return them by word."""
    if not path.is_file():
        return {}
    tensors, metadata = WORD_FEATURES_FORMAT.read_tensors(path)
    features = functional.normalize(tensors["mean"] + tensors["steps"] * tensors["levels"])
    return dict(zip(metadata["words"], features, strict=True))
