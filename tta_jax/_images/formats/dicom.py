"""A DICOM file's first frame; later frames are never read. Only reading one needs the `dicom` extra."""

from __future__ import annotations

import functools
import io
import math
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from tta_jax._images.formats import dicom_display
from tta_jax.models._preprocessing import check_size

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_DEFLATED_HEADER = 16_000_000  # bytes, once inflated
_MAX_PIXEL_BYTES = 12  # three samples of 32 bits
_META_GROUP = 2


class _Element(NamedTuple):
    """The pixel data's element. Its value is `length` bytes from `start`."""

    keyword: str
    vr: str | None
    start: int
    length: int


def starts(file: BinaryIO) -> bool:
    """Whether a file has DICOM's mark after a preamble, or begins with an element of group 2 or 8."""
    start = file.read(132)
    file.seek(0)
    return start[128:] == b"DICM" or start.startswith((b"\2\0", b"\x08\0", b"\0\x08"))


def read(file: BinaryIO) -> Image.Image:
    """Eight-bit pixels as a viewer shows them, scaled by this file's own settings and values alone."""
    header, stored = _first_frame(file)
    return Image.fromarray(np.round(255 * dicom_display.levels(stored, header)).astype(np.uint8))


def _first_frame(file: BinaryIO) -> tuple[Dataset, np.ndarray]:
    """The header, and values of shape [rows, columns], or [rows, columns, 3] as RGB."""
    from pydicom import filereader, pixels, uid

    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != _META_GROUP)
    syntax = meta.get("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        file, header, element = _inflate_first_frame(file)
    else:  # `force`: old archives have no preamble
        header, element = _read_header(file, functools.partial(filereader.read_partial, force=True))
    if not syntax:  # pydicom has worked out the encoding from the first element
        implicit, little_endian = header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        syntax = uid.ImplicitVRLittleEndian if implicit else explicit
    if syntax not in uid.AllTransferSyntaxes:
        raise ValueError(f"its transfer syntax, {syntax}, is not a standard one; export it uncompressed")
    if not syntax.is_compressed:
        header.pop("NumberOfFrames", None)  # it is needed only to find where a compressed frame ends
        if min(element.length, file.seek(0, io.SEEK_END) - element.start) < _frame_bytes(header):
            raise ValueError("its pixel data is shorter than its header says")
    options = pixels.as_pixel_options(header, pixel_keyword=element.keyword, pixel_vr=element.vr)
    decoder = pixels.get_decoder(syntax)
    file.seek(element.start)
    try:
        stored, properties = decoder.as_array(file, index=0, **options)
    except RuntimeError as error:  # one line for each plugin that failed, or for each missing one if all are
        cause = " ".join(str(error).split())
        if decoder.is_available and decoder.missing_dependencies:
            cause += f" (untried: {'; '.join(decoder.missing_dependencies)})"
        raise ValueError(cause) from error
    colours = properties["photometric_interpretation"]
    if stored.ndim == 3 and colours not in ("RGB", "YBR_ICT", "YBR_RCT"):  # JPEG 2000 undoes the last two
        raise ValueError(f"its colours, {colours}, cannot be converted; export it as RGB")
    return header, stored


def _read_header(file: BinaryIO, parse: Callable[..., Dataset]) -> tuple[Dataset, _Element]:
    """All that precedes the pixel data, and where that is.

    `pixel_array(path)` would parse the header again, and fail where a file's encoding is not the one
    that it declares.
    """
    from pydicom.datadict import keyword_for_tag

    found = []

    def at_pixels(tag: int, vr: str | None, length: int) -> bool:
        if (keyword := keyword_for_tag(tag)) in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"):
            found.append(_Element(keyword, vr, file.tell(), length))
        return bool(found)

    file.seek(0)
    header = parse(file, stop_when=at_pixels)
    if not (found and header.get("Rows") and header.get("Columns")):
        raise ValueError("it holds no image, or is not a whole DICOM file")
    check_size(header.Rows, header.Columns)
    return header, found[0]


def _frame_bytes(header: Dataset) -> int:
    samples = 2 if header.PhotometricInterpretation == "YBR_FULL_422" else header.SamplesPerPixel
    return math.ceil(header.Rows * header.Columns * samples * header.BitsAllocated / 8)


def _inflate_first_frame(file: BinaryIO) -> tuple[BinaryIO, Dataset, _Element]:
    """The start of the deflated data set. pydicom would inflate it all before any size could be checked."""
    from pydicom import filereader

    start = file.tell()

    def inflated(size: int) -> io.BytesIO:
        file.seek(start)
        # Deflating never doubles the length of its input.
        return io.BytesIO(zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(2 * size), size))

    head = inflated(MAX_DEFLATED_HEADER)
    parse = functools.partial(filereader.read_dataset, is_implicit_VR=False, is_little_endian=True)
    try:
        header, element = _read_header(head, parse)
    except Exception as error:
        if head.tell() >= MAX_DEFLATED_HEADER:
            raise ValueError(f"its header is over the limit of {MAX_DEFLATED_HEADER:,} bytes") from error
        raise
    end = element.start + min(_frame_bytes(header), header.Rows * header.Columns * _MAX_PIXEL_BYTES)
    return (head if end <= MAX_DEFLATED_HEADER else inflated(end)), header, element
