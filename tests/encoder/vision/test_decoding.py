"""Images as people make them, and files that are no such images."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from encoder.interface import InputError
from encoder.vision.images import decode_image
from tests.tiny_vision import encoded, picture

PICTURE = picture(48, 32)
RED, WHITE = (200, 30, 30), (255, 255, 255)
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def colour_of(data):
    image = decode_image(data)
    assert image.mode == "RGB"
    return image.getpixel((0, 0))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    PICTURE.save(tmp_path / "image", kind, exif=exif)
    with Image.open(tmp_path / "image") as file:
        expected = ImageOps.exif_transpose(file)
    assert expected.size == ((32, 48) if 5 <= orientation <= 8 else (48, 32))
    np.testing.assert_array_equal(decode_image((tmp_path / "image").read_bytes()), expected)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_damaged_exif_is_ignored(kind):
    assert decode_image(encoded(PICTURE, kind, exif=b"Exif\0\0not a TIFF header")).size == PICTURE.size


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("RGBA", (0, 0, 0, 0), "WEBP", {}, WHITE),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("RGB", RED, "PNG", {"transparency": RED}, WHITE),
        ("P", RED, "PNG", {}, RED),
        ("P", RED, "PNG", {"transparency": 0}, WHITE),
        ("P", RED, "GIF", {"transparency": 0}, WHITE),
        ("1", 1, "PNG", {}, WHITE),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", {}, (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", {"transparency": 90 * 257}, WHITE),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("RGB", RED, "JPEG", {"progressive": True}, RED),
    ],
)
def test_every_mode_looks_as_it_does_on_a_white_page(mode, colour, kind, options, expected):
    assert colour_of(encoded(Image.new(mode, (8, 8), colour), kind, **options)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_of_several_frames_the_first_is_read(kind):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in (RED, "blue"))
    assert colour_of(encoded(first, kind, save_all=True, append_images=[second])) == pytest.approx(RED, abs=3)


@pytest.mark.parametrize("data", [b"", b"<svg/>", *(encoded(PICTURE, kind) for kind in ("BMP", "TIFF", "EPS", "ICO"))])
def test_other_formats_are_refused(data):
    with pytest.raises(InputError, match="not a PNG, JPEG, WebP or GIF"):
        decode_image(data)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_cut_off_file_is_refused(kind, share):
    data = encoded(PICTURE, kind)
    with pytest.raises(InputError, match="damaged"):
        decode_image(data[: int(len(data) * share)])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_garbled_file_is_read_or_refused(kind):
    generator, num_refused = random.Random(0), 0
    for _ in range(100):
        data = bytearray(encoded(PICTURE, kind))
        data[generator.randrange(64)] = data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            assert decode_image(bytes(data)).mode == "RGB"
        except InputError:
            num_refused += 1
    assert num_refused


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(9000, 9000), (10_000, 10_000), (60_000, 60_000), (70_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(size):
    """The data is that of a small image, so decoding it would give another error."""
    data = encoded(PICTURE)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(InputError, match="the limits are 80,000,000 pixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_a_jpeg_of_countless_scans_is_refused_before_it_is_decoded():
    data = encoded(PICTURE, "JPEG", progressive=True)
    assert decode_image(data).size == PICTURE.size
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(InputError, match="more than 100 scans"):
        decode_image(data[:-2] + last_scan * 100 + data[-2:])
