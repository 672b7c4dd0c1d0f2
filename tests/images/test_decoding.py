"""Every lossless encoding of an image decodes to the same pixels."""

import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from pillow_heif import open_heif

from tests.synthetic_datasets import make_noise
from utl.common.errors import UTLError
from utl.images import decoding
from utl.images.image_ref import ImageRef, as_image

# For each EXIF orientation, the function from the upright image to the stored one.
TO_STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
DEPTH_CONVERSIONS = {
    "8 bits in 16": lambda a: a.astype(np.uint16),
    "10 bits in 16": lambda a: (a << 2).astype(np.uint16),
    "12 bits in 16": lambda a: (a << 4).astype(np.uint16),
    "12 bits, scaled": lambda a: np.round(a * 4095 / 255).astype(np.uint16),
    "16 bits": lambda a: (a * 257).astype(np.uint16),
    "16 bits, shifted": lambda a: (a << 8).astype(np.uint16),
    "16 bits, big-endian": lambda a: (a * 257).astype(">u2"),
    "8 bits in 32": lambda a: a.astype(np.int32),
    "16 bits in 32": lambda a: (a * 257).astype(np.int32),
    "31 bits": lambda a: (a << 23).astype(np.int32),
    "floats to 1": lambda a: (a / 255).astype(np.float32),
    "floats to 255": lambda a: a.astype(np.float32),
    "floats to 65535": lambda a: (a * 257).astype(np.float32),
}


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 200)


@pytest.fixture
def save_image(tmp_path):
    def write_image(pixels, image_format, **options):
        pixels = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
        pixels.save(tmp_path / "pixels", image_format, **options)
        return ImageRef(str(tmp_path / "pixels"))

    return write_image


def make_gray_noise(seed):
    return make_noise(seed)[:20, :, 0]


def to_rgb(array):
    return np.dstack([array] * 3)


def make_exif(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def encode_png(values):
    """Encode RGB or RGBA in 8 or 16 bits, row by row. Pillow cannot write 16-bit color."""
    (height, width, channels), compressor = values.shape, zlib.compressobj(1)
    rows = (b"\0" + row.astype(values.dtype.newbyteorder(">")).tobytes() for row in values)
    compressed = b"".join(map(compressor.compress, rows)) + compressor.flush()
    layout = 8 * values.itemsize, {3: 2, 4: 6}[channels], 0, 0, 0
    chunks = (b"IHDR" + struct.pack(">II5B", width, height, *layout), b"IDAT" + compressed, b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encode_16_bit_tiff(values, order, deflate):
    """Encode 16-bit RGB in one strip. A tag is (number, type, count, value)."""
    (height, width, _), data = values.shape, values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    longs = {256: width, 257: height, 259: 8 if deflate else 1, 262: 2, 273: 14, 277: 3}
    longs |= {278: height, 279: len(data)}
    tags = sorted([(258, 3, 3, 8), *((tag, 4, 1, value) for tag, value in longs.items())])
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 14 + len(data))
    table = b"".join(struct.pack(f"{order}HHII", *tag) for tag in tags)
    bits, count = struct.pack(f"{order}3H", 16, 16, 16), struct.pack(f"{order}H", len(tags))
    return start + bits + data + count + table + bytes(4)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_12_bit_color_tiff_uses_the_full_range(order, deflate):
    content = encode_16_bit_tiff(make_noise(0).astype(np.uint16) << 4, order, deflate)
    assert np.array_equal(as_image(content, "bytes").open(), make_noise(0))


@pytest.mark.parametrize(("seed", "max_buffered_bytes"), [(0, 2**24), (1, 2**24), (2, 0)])
def test_any_mode_format_and_orientation_gives_the_same_pixels(
    save_image, monkeypatch, seed, max_buffered_bytes
):
    monkeypatch.setattr("utl.images.image_ref.MAX_BUFFERED_BYTES", max_buffered_bytes)
    rng, upright = np.random.default_rng(seed), make_gray_noise(seed)
    lzw, common_modes = {"compression": "tiff_lzw"}, ["L", "P", "LA", "RGB", "RGBA"]
    encodings = [
        ("PNG", {}, common_modes),
        ("TIFF", {}, [*common_modes, "CMYK"]),
        ("TIFF", lzw, [*common_modes, "CMYK"]),
    ]
    encodings += [("WEBP", {"lossless": True}, ["RGB", "RGBA"])]
    for image_format, options, modes in encodings:
        for mode in modes:
            for number in (6, int(rng.integers(1, 9))):
                pixels = Image.fromarray(TO_STORED[number](upright)).convert(mode)
                image = save_image(pixels, image_format, exif=make_exif(number), **options)
                assert image.key == as_image(image.read_bytes(), "x").key
                assert np.array_equal(image.open(), to_rgb(upright)), (image_format, mode, number)
                with Image.open(image.name) as opened:
                    assert np.array_equal(as_image(opened, "x").open(), to_rgb(upright))
    for image_format in ("BMP", "GIF", "PPM", "JPEG2000"):
        assert np.array_equal(save_image(upright, image_format).open(), to_rgb(upright))


@pytest.mark.parametrize("max_value", [255, 140, 70])
@pytest.mark.parametrize("conversion", DEPTH_CONVERSIONS)
def test_any_bit_depth_decodes_like_the_8_bit_image(save_image, conversion, max_value):
    pixels = make_gray_noise(max_value).astype(np.int64) * max_value // 255
    values = DEPTH_CONVERSIONS[conversion](pixels)
    images = [as_image(values, "array"), as_image(to_rgb(values), "array")]
    if values.dtype == np.uint16:
        images.append(as_image(encode_png(to_rgb(values)), "bytes"))
        assert np.array_equal(save_image(values, "PNG").open(), to_rgb(pixels))
    for image in (*images, save_image(np.rot90(values), "TIFF", exif=make_exif(6))):
        assert np.array_equal(image.open(), to_rgb(pixels))


@pytest.mark.parametrize(
    "conversion", ["12 bits in 16", "12 bits, scaled", "16 bits", "16 bits, shifted"]
)
def test_dark_image_is_not_inferred_as_a_lower_bit_depth(save_image, conversion):
    pixels = make_gray_noise(0).astype(np.int64) // 8
    assert np.array_equal(
        save_image(DEPTH_CONVERSIONS[conversion](pixels), "PNG").open(), to_rgb(pixels)
    )


@pytest.mark.parametrize("depth", [10, 12, 14, 16])
def test_sensor_values_are_truncated_to_their_high_bits(save_image, depth):
    values = np.random.default_rng(depth).integers(0, 2**depth, (20, 30), dtype=np.uint16)
    assert np.array_equal(save_image(values, "PNG").open(), to_rgb(values >> (depth - 8)))


def test_high_depth_tags_are_applied(save_image):
    values = np.array([[0, 100, 200]], np.uint16) * 257
    assert np.asarray(save_image(values, "PNG", transparency=25700).open())[0, 1, 0] == 255
    inverted = save_image(values, "TIFF", tiffinfo={262: 0})
    assert np.asarray(inverted.open())[0, :, 0].tolist() == [255, 155, 55]
    signed = save_image((values.astype(np.uint32) * 65537).view(np.int32), "TIFF").read_bytes()
    sample_format = struct.pack("<HHI", 339, 3, 1)
    unsigned = as_image(signed.replace(sample_format + b"\2", sample_format + b"\1"), "bytes")
    assert np.asarray(unsigned.open())[0, :, 0].tolist() == [0, 100, 200]


def test_signed_values_are_stretched_and_no_data_is_black(save_image):
    values = np.array([[-1000, -490, 1550, np.nan, -3.4e38]], np.float32)
    assert np.asarray(save_image(values, "TIFF").open())[0, :, 0].tolist() == [0, 51, 255, 0, 0]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_8_bit_image_matches_pillow_and_its_cache_key_is_its_hash(save_image, mode):
    pixels = Image.fromarray(np.dstack([make_noise(0), make_noise(1)[..., 0]])).convert(mode)
    image = save_image(pixels, "PNG", exif=make_exif(8))
    with Image.open(image.name) as opened:
        upright = ImageOps.exif_transpose(opened).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    assert np.array_equal(image.open(8), expected.convert("RGB"))
    assert image.get_cache_key(8) == image.key
    assert np.array_equal(as_image(image.open(), "again").open(), image.open())


def test_nonstandard_or_downscaled_decoding_has_its_own_cache_key(save_image):
    for pixels, options in [
        (make_gray_noise(0) / np.float32(255), {}),
        (make_gray_noise(0), {"exif": make_exif(6)}),
    ]:
        image = save_image(pixels, "TIFF", **options)
        assert image.get_cache_key(96) != image.key
    jpeg = save_image(make_noise(0, size=192), "JPEG")
    assert (jpeg.open(97).width, jpeg.open(96).width) == (192, 96)
    assert jpeg.get_cache_key(97) == jpeg.key != jpeg.get_cache_key(96)


def test_heic_is_decoded_from_the_primary_image_and_not_its_thumbnail(save_image, monkeypatch):
    image = save_image(make_noise(0, size=256), "HEIF", thumbnails=[64])
    decoded = image.open(32)
    monkeypatch.setattr("pillow_heif.options.THUMBNAILS", True)
    heif_file = open_heif(image.name)
    assert heif_file.info["thumbnails"] == [64]
    assert np.array_equal(decoded, np.asarray(heif_file))
    assert image.get_cache_key(32) == image.key


def test_huge_image_is_downscaled_in_strips(save_image, monkeypatch):
    monkeypatch.setattr(decoding, "HUGE_PIXELS", 1000)
    pixels = Image.fromarray(make_noise(0, size=50))
    image = save_image(pixels.convert("RGBA"), "PNG")
    assert np.array_equal(image.open(16), pixels.reduce(3))
    assert np.array_equal(image.open(), pixels)
    assert image.get_cache_key(16) != image.get_cache_key() == image.key


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_png_of_100_megapixels_is_held_in_memory_once(tmp_path):
    row = np.full((10_000, 4), 200, np.uint8)
    (tmp_path / "a.png").write_bytes(encode_png(np.broadcast_to(row, (10_000, 10_000, 4))))
    program = (
        "import sys; from utl.images.image_ref import ImageRef\n"
        "ImageRef(sys.argv[1]).open(672)\n"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    kilobytes = int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.png"]))
    assert kilobytes < 600_000  # its pixels take 400 MB


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(save_image, image_format):
    expected = np.asarray(save_image(make_noise(0), image_format).open())
    image = save_image(make_noise(0), image_format, dpi=(72, 72), exif=b"Exif\0\0garbagegarbage")
    assert np.array_equal(image.open(), expected)


def test_arrays_and_bytes_are_images(save_image):
    pixels, opaque = make_gray_noise(0), np.full((20, 32), 255, np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    sources = [pixels, pixels[..., None], to_rgb(pixels), np.dstack([*[pixels] * 3, opaque])]
    for source in (*sources, content.getvalue()):
        assert np.array_equal(as_image(source, "x").open(), to_rgb(pixels))
    assert as_image(content.getvalue(), "x").key == save_image(pixels, "PNG").key
    for invalid in (np.zeros((3, 20, 20)), np.zeros((0, 4)), np.zeros(5), None):
        with pytest.raises(UTLError, match="image 7"):
            as_image(invalid, "image 7")


def test_array_is_copied():
    frame = make_noise(0)
    image = as_image(frame, "frame")
    frame[:] = 0
    assert np.array_equal(image.open(), make_noise(0))


def test_pipe_raises_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UTLError, match=r"pipe\.jpg"):
        ImageRef(str(tmp_path / "pipe.jpg")).open()
