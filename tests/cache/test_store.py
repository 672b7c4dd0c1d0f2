"""The feature store and the cache of file hashes."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

from tests.synthetic_datasets import make_noise, save_image
from utl.cache import file_hashes, populate
from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.feature_store import FeatureStore, make_cache_key
from utl.common.errors import UTLError
from utl.encoders.image_encoder import ImageEncoder
from utl.images.image_ref import ImageRef
from utl.images.transforms import CENTER_CROP, RandomCrop

IMAGES = [ImageRef(f"image{index}", make_noise(index)) for index in range(20)]


@pytest.fixture
def cache_new_files(monkeypatch):
    """Cache the hashes of files that were written a moment ago."""
    monkeypatch.setattr(file_hashes, "MIN_FILE_AGE_SECONDS", -1)


@pytest.mark.parametrize("transform", [CENTER_CROP, RandomCrop("0")], ids=str)
def test_cached_features_equal_uncached_ones_and_are_encoded_once(backbone, transform, monkeypatch):
    extractor = FeatureExtractor(backbone)
    expected = extractor.encode_uncached(IMAGES, transform)
    extractor.get_cached_features(IMAGES[5:9], transform)
    assert_close(extractor.get_cached_features(IMAGES, transform), expected)

    monkeypatch.setattr(ImageEncoder, "encode", pytest.fail)
    indices = [7, 19, 0, 7, 5]
    features = FeatureExtractor(backbone).get_cached_features(
        [IMAGES[index] for index in indices], transform
    )
    assert_close(features, expected[indices])
    assert len(extractor.store) == len(IMAGES)


def test_cache_key_depends_on_content_and_transform_but_not_on_the_path(backbone, tmp_path):
    extractor = FeatureExtractor(backbone)
    path = tmp_path / "a.png"
    save_image(path, make_noise(1))
    original = extractor.get_cached_features([ImageRef(str(path))])
    extractor.get_cached_features([ImageRef(str(shutil.copy(path, tmp_path / "b.png")))])
    assert len(extractor.store) == 1
    assert not torch.allclose(
        extractor.get_cached_features([ImageRef(str(path))], RandomCrop("0")), original
    )
    save_image(path, make_noise(2))
    assert not torch.allclose(extractor.get_cached_features([ImageRef(str(path))]), original)


def test_file_copy_of_an_array_is_lossless_and_has_the_same_key():
    file_image = ImageRef(str(IMAGES[0].as_file()))
    assert file_image.key == IMAGES[0].key
    assert np.array_equal(np.asarray(Image.open(file_image.name)), IMAGES[0].array)


def test_corrupt_file_copy_of_an_array_is_rewritten():
    IMAGES[0].as_file().write_bytes(b"P6")
    assert IMAGES[0].as_file().read_bytes() == IMAGES[0].read_bytes()


def test_readable_images_are_cached_despite_an_unreadable_one(backbone, tmp_path):
    (tmp_path / "bad.jpg").write_text("not an image")
    with pytest.raises(UTLError, match=r"bad\.jpg"):
        FeatureExtractor(backbone).get_cached_features(
            [ImageRef(str(tmp_path / "bad.jpg")), *IMAGES]
        )
    assert len(FeatureExtractor(backbone).store) == len(IMAGES)


def test_concurrent_writers_share_a_store(backbone, monkeypatch):
    monkeypatch.setattr(populate, "SECONDS_PER_SHARD", 0)
    with ThreadPoolExecutor(2) as executor:
        features, reversed_features = executor.map(
            lambda images: FeatureExtractor(backbone).get_cached_features(images),
            [IMAGES, IMAGES[::-1]],
        )
    assert_close(features, reversed_features.flip(0))
    assert len(FeatureExtractor(backbone).store) == len(IMAGES)


def test_stores_merge_by_copying_and_a_truncated_shard_is_skipped(tmp_path):
    for index, name in enumerate("abc"):
        FeatureStore(tmp_path / name).add([make_cache_key(name)], torch.full((1, 4), float(index)))
    (truncated_shard,) = (tmp_path / "c").iterdir()
    truncated_shard.write_bytes(truncated_shard.read_bytes()[:-3])
    for name in "bc":
        shutil.copytree(tmp_path / name, tmp_path / "a", dirs_exist_ok=True)
    merged_store = FeatureStore(tmp_path / "a")
    assert merged_store.get([make_cache_key("b"), make_cache_key("a")])[:, 0].tolist() == [1, 0]
    assert make_cache_key("c") not in merged_store


def test_full_disk_leaves_the_store_intact(tmp_path, monkeypatch):
    store = FeatureStore(tmp_path)
    store.add([make_cache_key("a")], torch.ones(1, 4))
    disk_full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=disk_full))
    with pytest.raises(UTLError, match="No space left"):
        store.add([make_cache_key("b")], torch.ones(1, 4))
    assert len(list(tmp_path.iterdir())) == len(FeatureStore(tmp_path)) == 1


def test_lookups_over_overlapping_shards_return_each_keys_value(tmp_path):
    rng = np.random.default_rng(0)
    writer = FeatureStore(tmp_path)
    for _ in range(6):
        values = rng.choice(300, 60, replace=False)
        writer.add(
            [make_cache_key(value) for value in values], torch.tensor(values)[:, None].float()
        )
    for store in (writer, FeatureStore(tmp_path)):
        values = [value for value in rng.integers(0, 300, 500) if make_cache_key(value) in store]
        assert 250 < len(values) < 450
        assert store.get([make_cache_key(value) for value in values])[:, 0].tolist() == values


def write_zeros(path, offset, byte_count):
    content = bytearray(path.read_bytes())
    content[offset : offset + byte_count] = bytes(byte_count)
    path.write_bytes(content)


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_corrupt_rows_are_reported_missing_and_never_returned(
    tmp_path, caplog, has_checksums, seed
):
    keys = [make_cache_key(index) for index in range(40)]
    values = np.random.default_rng(seed).normal(size=(40, 64))
    expected = torch.nn.functional.normalize(torch.from_numpy(values).float())
    if has_checksums:
        FeatureStore(tmp_path).add(keys, expected)
    else:  # as release 0.2.1 wrote it
        packed_keys = torch.tensor([list(key) for key in keys], dtype=torch.uint8)
        metadata = {"utl": '{"format_version": 1}'}
        save_file({"keys": packed_keys, "features": expected}, tmp_path / "0.safetensors", metadata)
    (shard_path,) = tmp_path.iterdir()
    write_zeros(shard_path, (shard_path.stat().st_size - 4096) * seed // 7, 4096)

    repaired_store = FeatureStore(tmp_path)
    missing_keys = repaired_store.find_missing(keys[:20]) + repaired_store.find_missing(keys[20:])
    if has_checksums:  # without them, a corrupt key is indistinguishable from another key
        assert shard_path.name in caplog.text
    repaired_store.add(missing_keys, expected[[keys.index(key) for key in missing_keys]])
    caplog.clear()
    for store in (repaired_store, FeatureStore(tmp_path)):
        assert not store.find_missing(keys)
        assert torch.equal(store.get(keys), expected)
    assert not caplog.text


def test_file_overwritten_after_hashing_is_not_cached_under_its_old_key(backbone, tmp_path):
    path = tmp_path / "a.png"
    save_image(path, make_noise(1))
    image = ImageRef(str(path))
    extractor = FeatureExtractor(backbone)
    assert image.key
    save_image(path, make_noise(2))
    with pytest.raises(UTLError, match=r"a\.png"):
        extractor.get_cached_features([image])
    save_image(path, make_noise(1))
    assert_close(
        extractor.get_cached_features([ImageRef(str(path))]), extractor.encode_uncached(IMAGES[1:2])
    )


def hash_image_file(path):
    """Return an `ImageRef` of `path` whose content hash went through the hash cache."""
    image = ImageRef(str(path))
    file_hashes.hash_images([image])
    return image


@pytest.mark.usefixtures("cache_new_files")
def test_only_a_changed_file_is_hashed_again(tmp_path, monkeypatch):
    path = tmp_path / "a.bmp"
    save_image(path, make_noise(1))
    original_key = hash_image_file(path).key
    with monkeypatch.context() as patch:
        patch.setattr(ImageRef, "read_bytes", None)
        assert hash_image_file(path).key == original_key
    original_stat = path.stat()
    time.sleep(0.02)
    save_image(path, make_noise(2))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # as `cp -p` does
    assert hash_image_file(path).key == ImageRef(str(path)).key != original_key


@pytest.mark.usefixtures("cache_new_files")
def test_symlink_retargeted_during_a_read_caches_no_wrong_hash(tmp_path, monkeypatch):
    link = tmp_path / "current.png"
    read_content = ImageRef.read_bytes

    def set_link_target(index):
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path / f"{index}.png")

    def read_after_retargeting(image):
        set_link_target(2)
        return read_content(image)

    for index in (1, 2):
        save_image(tmp_path / f"{index}.png", make_noise(index))
    set_link_target(1)
    with monkeypatch.context() as patch:
        patch.setattr(ImageRef, "read_bytes", read_after_retargeting)
        hash_image_file(link)
    set_link_target(1)
    assert hash_image_file(link).key == ImageRef(str(tmp_path / "1.png")).key


@pytest.mark.usefixtures("cache_new_files")
def test_cached_hash_yields_the_same_cache_key_as_reading_the_file(tmp_path, monkeypatch):
    paths = [tmp_path / "large.jpg", tmp_path / "16-bit.png"]
    save_image(paths[0], make_noise(1, size=200))
    save_image(paths[1], make_noise(1)[..., 0].astype(np.uint16))
    images = [hash_image_file(path) for path in paths]
    monkeypatch.setattr(ImageRef, "read_bytes", None)
    for path, image in zip(paths, images, strict=True):
        assert hash_image_file(path).get_cache_key(96) == image.get_cache_key(96) != image.key
