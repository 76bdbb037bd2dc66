"""Decodes an image's bytes into the RGB picture that a viewer would show on a white page."""

import contextlib
import io
import itertools
import re
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from encoder.interface import InputError

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # JPEG's and GIF's own limit
# Each scan of a progressive JPEG is a pass over the whole picture, and may take only a few bytes. Real files have ten.
MAX_SCANS = 100
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")  # marker, length, components
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow opens a phone's MPO as a JPEG
_LIMITS = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
# By EXIF's orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on some cameras' files.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns of large images and of odd metadata. Those are a client's faults, and not for the server's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode_image(data: bytes) -> Image.Image:
    """Of an animation, the first frame. Too many pixels are refused from the header, before any is decoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise InputError(f"the image is {image.width} x {image.height} pixels; {_LIMITS}")
        if image.format in ("JPEG", "MPO") and any(itertools.islice(_SCAN_HEADER.finditer(data), MAX_SCANS, None)):
            raise InputError(f"the JPEG has more than {MAX_SCANS} scans, which is the limit")
        image.load()
        return _upright(_on_white(image), image)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"the image has too many pixels; {_LIMITS}") from error
    except UnidentifiedImageError as error:
        raise InputError("the image is not a PNG, JPEG, WebP or GIF file, or its header is damaged") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the image is damaged or cut off: {error}") from error


def pad_to_ratio(image: Image.Image, max_ratio: int) -> Image.Image:
    """Adds white below or to the right of a strip, until its long side is at most `max_ratio` times its short one."""
    shortest = -(-max(image.size) // max_ratio)
    if min(image.size) >= shortest:
        return image
    canvas = Image.new("RGB", (max(image.width, shortest), max(image.height, shortest)), "white")
    canvas.paste(image)
    return canvas


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255 and not scale
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    canvas, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    canvas.paste(layer, mask=layer)
    return canvas


def _upright(picture: Image.Image, file: Image.Image) -> Image.Image:
    turn = None
    with contextlib.suppress(Exception):  # viewers show an image whose EXIF is damaged
        turn = _UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)
