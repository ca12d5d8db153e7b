"""TIFF files that Pillow cannot read as they are: those with damaged tags, and unusual depths."""

import io
import math

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from tta_jax._images.appearance import UNSIGNED, WHITE_IS_ZERO
from tta_jax._images.formats.tiff_directory import Directory
from tta_jax.models._preprocessing import check_size

_BLACK_IS_ZERO, _RGB = 1, 2  # a TIFF's PhotometricInterpretation
_PIXEL_TAGS = frozenset(
    Tag[name]
    for names in (
        "ImageWidth ImageLength Orientation Compression Predictor T4Options T6Options JPEGTables",
        "BitsPerSample SamplesPerPixel ExtraSamples SampleFormat SMinSampleValue SMaxSampleValue FillOrder",
        "PhotometricInterpretation ColorMap YCbCrCoefficients YCbCrSubSampling ReferenceBlackWhite",
        "StripOffsets StripByteCounts RowsPerStrip TileWidth TileLength TileOffsets TileByteCounts",
        "PlanarConfiguration",
    )
    for name in names.split()
)


def lost_tags(image: Image.Image) -> bool:
    """Whether Pillow stopped at a damaged TIFF tag. The tags after it may say how to read the pixels."""
    # The offset of the next directory comes last, and stays at this one's until it is read.
    return isinstance(image, TiffImagePlugin.TiffImageFile) and image.tag_v2.next == image.tag_v2.offset


def reopen(content: bytes) -> Image.Image:
    """The first page, with only the tags that describe its pixels."""
    directory = Directory(content)
    bits, samples = directory.get(Tag.BitsPerSample, 1), directory.get(Tag.SamplesPerPixel, 1)
    colours = directory.get(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
    if samples == 1:
        directory.replace(Tag.PlanarConfiguration, 1)  # it has no meaning then, but misleads Pillow
    grey = samples == 1 and colours in (WHITE_IS_ZERO, _BLACK_IS_ZERO)
    rgb = samples == 3 and colours == _RGB and directory.get(Tag.PlanarConfiguration, 1) == 1
    unsigned = directory.get(Tag.SampleFormat, UNSIGNED) == UNSIGNED
    if unsigned and 8 < bits < 16 and (grey or rgb):
        return _unpacked(directory, bits, samples, inverted=colours == WHITE_IS_ZERO)
    if grey and bits >= 16:  # Pillow opens some kinds only as BlackIsZero, and inverts none
        directory.replace(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
    try:
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(directory.file_with(_PIXEL_TAGS)))
    except SyntaxError as error:
        raise ValueError(
            f"this TIFF of {samples} x {bits} bits a pixel is damaged or not supported ({error}); "
            "save it as grey or RGB with 8 or 16 bits"
        ) from error
    if lost_tags(image):
        raise ValueError("a TIFF tag that describes its pixels is damaged")
    image.tag_v2[Tag.PhotometricInterpretation] = colours
    return image


def _unpacked(directory: Directory, bits: int, samples: int, inverted: bool) -> Image.Image:
    """Pillow decompresses the rows as if their bytes were grey pixels, and NumPy unpacks the bits."""
    height, width = directory.get(Tag.ImageLength), directory.get(Tag.ImageWidth)
    check_size(height, width)
    for tag in (Tag.ImageWidth, Tag.TileWidth):
        directory.replace(tag, math.ceil(directory.get(tag) * samples * bits / 8))
    directory.replace(Tag.BitsPerSample, 8)
    directory.replace(Tag.SamplesPerPixel, 1)
    directory.replace(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
    tags = _PIXEL_TAGS - {Tag.Orientation.value, Tag.SampleFormat.value}
    if directory.get(Tag.Predictor, 1) != 1:
        raise ValueError(f"a TIFF of {bits} bits cannot be read with a predictor; save it with 16 bits")
    rows = np.asarray(Image.open(io.BytesIO(directory.file_with(tags)), formats=["TIFF"]))
    weights = 2 ** np.arange(bits)[::-1] * (255 / (2**bits - 1))
    levels = np.empty((height, width * samples), np.uint8)
    for level, row in zip(levels, rows, strict=True):
        level[:] = np.rint(np.unpackbits(row, count=width * samples * bits).reshape(-1, bits) @ weights)
    image = Image.frombytes("L" if samples == 1 else "RGB", (width, height), ~levels if inverted else levels)
    image.getexif()[Tag.Orientation] = directory.get(Tag.Orientation, 1)
    return image
