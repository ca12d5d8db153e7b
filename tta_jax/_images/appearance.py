"""A Pillow image as a viewer shows it: upright, opaque, and with eight bits a sample."""

import contextlib
import re
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from tta_jax._images.formats.tiff_directory import Directory

WHITE_IS_ZERO = 0  # a TIFF's PhotometricInterpretation
UNSIGNED, _SIGNED = 1, 2  # a TIFF's SampleFormat
# By EXIF orientation. The first, 1, is upright already.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_shown(image: Image.Image) -> Image.Image:
    """A new image, without metadata. Pass `image` as it was opened: a copy has lost a TIFF's tags."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _load_tiff(image)
    image.load()
    turn = _TURNS.get(_orientation(image))
    shown = _opaque(_eight_bit(image))
    shown = shown.copy() if turn is None else shown.transpose(turn)
    shown.info = {}
    return shown


def _orientation(image: Image.Image) -> int:
    """From the first source that can be read. `ImageOps.exif_transpose` fails if any EXIF tag is damaged."""
    for source in (_parsed_orientation, _exif_orientation, _xmp_orientation):
        with contextlib.suppress(Exception):  # parsers raise many types
            if (orientation := source(image)) in range(1, 9):
                return orientation
    return 1


def _parsed_orientation(image: Image.Image) -> int:
    return image.getexif()[Tag.Orientation]


def _exif_orientation(image: Image.Image) -> int:
    return Directory(image.info["exif"].removeprefix(b"Exif\0\0")).get(Tag.Orientation)


def _xmp_orientation(image: Image.Image) -> int:
    return int(re.findall(rb'tiff:Orientation(?:="|>)(\d)', image.info["xmp"])[0])


def _load_tiff(image: TiffImagePlugin.TiffImageFile) -> None:
    """Decodes the pixels. Pillow also turns them upright, and removes the orientation."""
    image.tile = [_corrected(tile, image) for tile in image.tile]
    # Given a file's name, Pillow maps an uncompressed TIFF into memory, and then turns it wrongly.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _corrected(tile: Any, image: TiffImagePlugin.TiffImageFile) -> Any:
    """The tile with its true layout of bytes, where Pillow would misread a deep TIFF."""
    layout, *rest = tile.args
    if tile.codec_name == "libtiff":  # it returns native byte order, which Pillow would swap again
        layout = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}.get(layout, layout)
    elif layout in ("R", "G", "B", "A") and image.tag_v2[Tag.BitsPerSample][0] == 16:  # one colour's plane
        layout += ";16L" if image.tag_v2.prefix == b"II" else ";16B"
    return tile._replace(args=(layout, *rest))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey values, which turns the image white, and ignores their tags."""
    tags = getattr(image, "tag_v2", {})
    key = image.info.get("transparency")  # the one stored value that a PNG makes transparent
    if image.mode == "RGB" and isinstance(key, tuple) and max(key) > 255:
        image = image.copy()  # Pillow has cut its 16-bit pixels to eight bits, but not the key
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
        return image
    signed_bytes = image.mode == "L" and _SIGNED in tags.get(Tag.SampleFormat, ())
    if not (image.mode.startswith(("I", "F")) or signed_bytes):
        return image
    values = np.asarray(image).view(np.int8) if signed_bytes else np.asarray(image)
    black, white = _range(values, tags)
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        black, white = white, black
    grey = np.rint(np.clip((values - np.float32(black)) / np.float32((white - black) / 255), 0, 255))
    if key is not None:
        grey[values == key] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _range(values: np.ndarray, tags: TiffImagePlugin.ImageFileDirectory_v2 | dict) -> tuple[float, float]:
    """The range that the image's depth allows, or the one that a signed or floating-point TIFF declares.

    MinSampleValue and MaxSampleValue are statistics, which the TIFF standard forbids a display to use.
    """
    if tags.get(Tag.SampleFormat, (UNSIGNED,))[0] != UNSIGNED:
        low, high = (np.ravel(tags.get(tag, np.nan))[0] for tag in (Tag.SMinSampleValue, Tag.SMaxSampleValue))
        if 0 < high - low < 2**32 and np.isfinite(values).all():  # some writers declare all of float32
            return float(low), float(high)
    bits = min(tags.get(Tag.BitsPerSample, (16,))[0], 16)
    if values.dtype.kind != "f" and 0 <= values.min() <= values.max() < 2**bits:
        return 0, 2**bits - 1
    kind = "floating-point" if values.dtype.kind == "f" else "negative or 32-bit"
    raise ValueError(f"{kind} pixels have no standard range; save the image with 8 or 16 unsigned bits")


def _opaque(image: Image.Image) -> Image.Image:
    """On white. Dropping the alpha channel would show whatever colours it hides."""
    if not image.has_transparency_data:
        return image
    image = image.convert("LA") if image.mode == "La" else image  # Pillow has no direct way from it to RGBA
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
