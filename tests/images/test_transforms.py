import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from tests.synthetic_datasets import make_noise
from utl.common.errors import UTLError
from utl.images.image_ref import ImageRef, as_image
from utl.images.transforms import CENTER_CROP, RandomCrop


def save_and_decode(image, path, **options):
    image.save(path, **options)
    return np.asarray(ImageRef(str(path)).open())


@pytest.mark.parametrize("shape", [(64, 64), (37, 90), (90, 41), (8, 8)])
def test_center_crop_matches_torchvision(shape):
    image = ImageRef("x", make_noise(0, size=90)[: shape[0], : shape[1]])
    resize = transforms.Resize(32, transforms.InterpolationMode.BICUBIC)
    expected = transforms.CenterCrop(32)(resize(image.open()))
    assert np.array_equal(CENTER_CROP.render_image(image, 32), expected)


@pytest.mark.parametrize(
    ("size", "max_difference"), [((512, 512), 0), ((640, 480), 5), ((301, 1000), 5)]
)
def test_resize_differs_from_pillow_only_for_large_images(size, max_difference):
    image = as_image(Image.fromarray(make_noise(0, size=200)).resize(size), "x")
    resize = transforms.Resize(224, transforms.InterpolationMode.BICUBIC)
    expected = transforms.CenterCrop(224)(resize(image.open()))
    differences = np.abs(
        np.asarray(CENTER_CROP.render_image(image, 224), int) - np.asarray(expected)
    )
    assert differences.max() <= max_difference and differences.mean() < 0.3


def test_random_crops_are_distributed_like_torchvisions():
    torch.manual_seed(0)
    pil_image = Image.new("RGB", (120, 80))
    boxes = np.array([RandomCrop("").sample_crop(str(index), 120, 80)[0] for index in range(3000)])
    actual = np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]
    sample_box = transforms.RandomResizedCrop.get_params
    expected = np.array([sample_box(pil_image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    assert actual.mean(0) == pytest.approx(expected.mean(0)[[1, 0, 3, 2]], abs=1.5)
    assert actual.std(0) == pytest.approx(expected.std(0)[[1, 0, 3, 2]], abs=1.5)


def test_exif_orientation_is_applied(tmp_path):
    upright, exif = make_noise(0)[:20], Image.Exif()
    exif[0x0112] = 6
    rotated = Image.fromarray(np.rot90(upright))
    assert np.array_equal(save_and_decode(rotated, tmp_path / "x.png", exif=exif), upright)


def test_other_modes_are_converted_to_rgb(tmp_path):
    gray_16_bit = Image.fromarray(np.full((2, 2), 128 * 257, dtype=np.uint16))
    assert (save_and_decode(gray_16_bit, tmp_path / "a.png") == 128).all()
    assert (save_and_decode(Image.new("RGBA", (2, 2)), tmp_path / "b.png") == 255).all()
    cyan = Image.new("CMYK", (2, 2), (255, 0, 0, 0))
    assert save_and_decode(cyan, tmp_path / "c.tif")[0, 0].tolist() == [0, 255, 255]


def test_truncated_image_error_names_the_file(tmp_path):
    path = tmp_path / "cut.jpg"
    Image.fromarray(make_noise(0, size=64)).save(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(UTLError, match=r"cut\.jpg: .*truncated"):
        ImageRef(str(path)).open()


def test_downscaled_jpeg_decoding_approximates_the_full_decoding(tmp_path):
    Image.fromarray(make_noise(1, size=12)).resize((1600, 1200)).save(tmp_path / "a.jpg")
    image = ImageRef(str(tmp_path / "a.jpg"))
    assert image.open(96).size == (200, 150)
    crops = (
        CENTER_CROP.render_image(item, 32) for item in (image, as_image(image.open(), "full size"))
    )
    assert np.abs(np.subtract(*(np.asarray(crop, float) for crop in crops))).mean() < 1.5
