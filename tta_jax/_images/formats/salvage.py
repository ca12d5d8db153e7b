"""A second try at a file that Pillow refuses although its pixels are whole.

Pillow parses metadata as it opens a file, and gives up if that fails. So the file is rebuilt in memory
without it, keeping only what may hold the orientation.
"""

import contextlib
import io
import math
import re
import struct
import zlib
from typing import BinaryIO

from PIL import Image, PngImagePlugin

from tta_jax._images.formats import tiff

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_APP0, _APP1, _APP14, _APP15, _START_OF_SCAN = 0xE0, 0xE1, 0xEE, 0xEF, 0xDA
_COLOUR_SEGMENTS = {_APP0: 14, _APP14: 12}  # JFIF's and Adobe's name the colour space, if they are this long


def reopen(file: BinaryIO) -> Image.Image | None:
    """The image without its metadata, or None if it is of no format here or still does not open."""
    file.seek(0)
    start = file.read(12)
    file.seek(0)
    for signature, opener in (
        (rb"\xff\xd8\xff", _jpeg),
        (rb"\x89PNG", _png),
        (rb"RIFF....WEBP", _webp),
        (rb"....ftypavi[fs]", _avif),
        (rb"II[*+]\0|MM\0[*+]", tiff.reopen),
    ):
        if re.match(signature, start, re.DOTALL):
            with contextlib.suppress(OSError, RuntimeError, SyntaxError, struct.error):
                return opener(file.read())
    return None


def _open(content: bytes, kind: str, **info: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=[kind])
    image.info |= info.items()
    return image


def _jpeg(content: bytes) -> Image.Image:
    kept: list[bytes] = []
    info: dict[str, bytes] = {}
    end = 2
    while (found := _JPEG_MARKER.search(content, end)) and (marker := found[0][1]) != _START_OF_SCAN:
        end = found.end() + max(2, *struct.unpack_from(">H", content, found.end()))
        data = content[found.end() + 2 : end]
        if marker == _APP1:
            info.setdefault("exif" if data.startswith(b"Exif") else "xmp", data)
        elif not _APP0 <= marker <= _APP15 or len(data) >= _COLOUR_SEGMENTS.get(marker, math.inf):
            kept.append(content[found.start() : end])
    return _open(b"".join([content[:2], *kept, content[end:]]), "JPEG", **info)


def _png(content: bytes) -> Image.Image:
    kept, start = [content[:8]], 8
    file = io.BytesIO(content)
    parser = PngImagePlugin.PngStream(file)
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        chunk, checksum = (
            content[start : start + 8 + length],
            content[start + 8 + length : start + 12 + length],
        )
        file.seek(start + 8)
        start += 12 + length
        if name in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            kept += [chunk, checksum]
        if name in (b"IHDR", b"tRNS", b"eXIf", b"tEXt", b"zTXt", b"iTXt"):  # texts can hold XMP or EXIF
            with contextlib.suppress(Exception):  # parsers raise many types
                parser.call(name, file.tell(), length)
                if name != b"IHDR":  # it was parsed only because tRNS depends on it
                    kept += [chunk, struct.pack(">I", zlib.crc32(chunk[4:]))]
    return _open(b"".join(kept), "PNG")


def _webp(content: bytes) -> Image.Image:
    kept, info, start = [b"WEBP"], {}, 12
    while start + 8 <= len(content):
        name, length = struct.unpack_from("<4sI", content, start)
        chunk = content[start : start + 8 + length + length % 2]
        start += len(chunk)
        if name in (b"EXIF", b"XMP "):
            info[name.decode().strip().lower()] = chunk[8:]
        elif name in (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"):
            kept.append(chunk)
    return _open(b"".join([b"RIFF", struct.pack("<I", sum(map(len, kept))), *kept]), "WEBP", **info)


def _avif(content: bytes) -> Image.Image:
    """A decoder skips an item whose type it does not know. AVIF keeps its orientation outside EXIF."""
    return _open(re.sub(rb"(?s)(infe.{8})Exif", rb"\1skip", content, count=1), "AVIF")
