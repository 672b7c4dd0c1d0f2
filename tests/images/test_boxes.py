import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from utl.cache import file_hashes
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.images import decoding
from utl.images.boxes import Box
from utl.images.image_ref import ImageRef, crop_frame


def make_frame(size, seed=0):
    coarse = np.random.RandomState(seed).randint(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


@pytest.fixture
def decoded_sizes(monkeypatch):
    sizes = []
    decode_image = decoding.decode_image

    def record_size(*args):
        pil_image = decode_image(*args)
        sizes.append(pil_image.size)
        return pil_image

    monkeypatch.setattr(decoding, "decode_image", record_size)
    return sizes


def test_values_are_rounded_and_clipped():
    assert Box.parse_values("-3.2, 0.5,10.4,99") == (-3, 1, 10, 99)
    assert Box(-3, 1, 10, 99).clip_to((8, 50)) == (0, 1, 8, 50)


@pytest.mark.parametrize(
    "text", ["1,2,3", "a,0,5,5", "5,0,5,9", "9,0,5,9", "0,0,nan,4", "0,0,inf,4", "0.1,0.1,0.9,0.9"]
)
def test_invalid_box_is_named(text):
    with pytest.raises(UTLError, match=text):
        Box.parse_values(text)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_box_refers_to_the_upright_image(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"frame.{suffix}"
    make_frame((90, 60)).save(path, exif=exif)
    with path.open("rb") as file:
        upright = ImageOps.exif_transpose(Image.open(file))
    frame = ImageRef(str(path))
    assert frame.read_size() == upright.size == ((60, 90) if orientation > 4 else (90, 60))
    box = Box(5, 10, 45, 58)
    assert frame.with_crop(box).open().tobytes() == upright.crop(box).tobytes()


def test_frame_is_decoded_once_for_all_boxes(backbone, tmp_path, decoded_sizes):
    boxes = [Box(left, 10, left + 40, 70) for left in range(0, 200, 10)]
    crops_by_frame = []
    for seed in range(6):
        make_frame((300, 200), seed).save(tmp_path / f"{seed}.jpg")
        crops_by_frame.append(crop_frame(ImageRef(str(tmp_path / f"{seed}.jpg")), boxes))
    interleaved = [image for images in zip(*crops_by_frame, strict=True) for image in images]
    features = FeatureExtractor(backbone).get_cached_features(interleaved)
    assert decoded_sizes == [(300, 200)] * 6
    assert len(features.unique(dim=0)) == 120


@pytest.mark.parametrize(("small_side", "size"), [(400, (400, 300)), (150, (1600, 1200))])
def test_smallest_box_sets_the_resolution(tmp_path, decoded_sizes, small_side, size):
    make_frame((1600, 1200)).save(tmp_path / "frame.jpg", quality=95)
    boxes = [Box(800, 400, 1600, 1200), Box(0, 0, small_side, small_side)]
    large, small = crop_frame(ImageRef(str(tmp_path / "frame.jpg")), boxes)
    assert min(small.open(100).size) >= 100
    reduced = np.asarray(large.open(100).resize((50, 50)), int)
    assert decoded_sizes == [size]
    assert np.abs(reduced - np.asarray(large.open().resize((50, 50)))).mean() < 1
    assert (large.get_cache_key(100) == large.get_cache_key()) == (size == (1600, 1200))


def test_hash_cache_stores_the_frame_and_not_a_box(tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "MIN_FILE_AGE_SECONDS", -60)
    make_frame((90, 60)).save(tmp_path / "frame.png")
    file_hashes.hash_images([ImageRef(str(tmp_path / "frame.png")).with_crop(Box(0, 0, 9, 9))])
    cached_frame = ImageRef(str(tmp_path / "frame.png"))
    file_hashes.hash_images([cached_frame])
    assert cached_frame.key == ImageRef(cached_frame.name).key
