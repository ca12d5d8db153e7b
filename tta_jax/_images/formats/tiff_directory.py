"""The first directory of a TIFF file, or of an EXIF block, which has the same layout."""

import struct
from collections.abc import Container

from PIL import TiffTags

_INTEGERS = {TiffTags.BYTE: "B", TiffTags.SHORT: "H", TiffTags.LONG: "I", TiffTags.LONG8: "Q"}


class Directory:
    """Its entries, with no offset followed until it is asked for.

    Pillow follows them all, and drops every entry after the first damaged one.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._order = {b"II": "<", b"MM": ">"}[content[:2]]
        big_tiff = b"+" in content[2:4]
        self._offset = struct.Struct(self._order + ("Q" if big_tiff else "I"))
        self._count = struct.Struct(self._order + ("Q" if big_tiff else "H"))
        self._entry = struct.Struct(self._order + ("HHQ8s" if big_tiff else "HHI4s"))
        (self._start,) = self._offset.unpack_from(content, self._offset.size)
        (count,) = self._count.unpack_from(content, self._start)
        start = self._start + self._count.size
        count = min(count, (len(content) - start) // self._entry.size, 2**16)
        self._entries: dict[int, tuple[int, int, bytes]] = {}
        for tag, kind, length, field in self._entry.iter_unpack(
            content[start : start + count * self._entry.size]
        ):
            self._entries.setdefault(tag, (kind, length, field))

    def get(self, tag: int, default: int = 0) -> int:
        """The first value of a tag that holds unsigned integers."""
        if tag not in self._entries or self._entries[tag][0] not in _INTEGERS:
            return default
        kind, length, field = self._entries[tag]
        value = struct.Struct(self._order + _INTEGERS[kind])
        if length * value.size <= len(field):
            return value.unpack_from(field)[0]
        return value.unpack_from(self._content, *self._offset.unpack(field))[0]

    def replace(self, tag: int, value: int) -> None:
        """Does nothing if the tag is absent, since the directory has no room to grow."""
        if tag in self._entries:
            self._entries[tag] = (TiffTags.LONG, 1, struct.pack(self._order + "I", value))

    def file_with(self, tags: Container[int]) -> bytes:
        """The file with one page that has only `tags`. All else stays in place, so offsets stay valid."""
        kept = [self._entry.pack(tag, *entry) for tag, entry in sorted(self._entries.items()) if tag in tags]
        directory = b"".join([self._count.pack(len(kept)), *kept, self._offset.pack(0)])
        content = memoryview(self._content)
        return b"".join([content[: self._start], directory, content[self._start + len(directory) :]])
