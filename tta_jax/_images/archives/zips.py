"""The images in a zip archive."""

import contextlib
import io
import shutil
import stat
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tta_jax._images.archives import limits
from tta_jax._images.archives.members import Archive, Member, Special

_ENCRYPTED, _UTF_8 = 0x1, 0x800  # bits of a member's flags
# For its other methods, zipfile expands a chunk whole, however far that exceeds the declared size.
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class _OpenedPerRead(io.RawIOBase):
    """A file that is never kept open, since there may be more shards than a process can have open files."""

    def __init__(self, path: Path) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("an offset lies before the start of the archive")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb") as file:
            file.seek(self._position)
            count = file.readinto(buffer)
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        return super().read(left if size < 0 else min(size, left))  # a damaged size must not be allocated


class _Reader:
    def __init__(self, path: Path) -> None:
        self.zip, self.lock = zipfile.ZipFile(_OpenedPerRead(path)), threading.Lock()


class _ZipMember(Member):
    __slots__ = ("_entry", "_reader")

    def __init__(self, archive: Archive, name: str, reader: _Reader, entry: zipfile.ZipInfo) -> None:
        super().__init__(archive, name, entry.file_size)
        self._reader, self._entry = reader, entry

    def _write_to(self, target: IO[bytes]) -> None:
        try:
            with self._reader.lock, self._reader.zip.open(self._entry) as member:
                shutil.copyfileobj(member, target)  # at the end, it compares the checksum
        except OSError:
            raise
        except Exception as error:  # zipfile and zlib raise many types
            raise OSError(f"it is damaged in its archive ({error})") from error


def images(archive: Archive, allowance: limits.Allowance) -> Iterator[Member]:
    archive.path.open("rb").close()  # zipfile would report a file that may not be read as damaged
    try:
        reader = _Reader(archive.path)
    except Exception as error:  # zipfile raises many types
        raise ValueError(
            f"{archive.path} is damaged, cut short or no zip archive ({error}); copy or pack it again"
        ) from error
    for entry in reader.zip.infolist():
        allowance.count_member(archive.path)
        stored_name = _name_of(entry)
        if stored_name.endswith(("/", "\\")) or (name := archive.image_name(stored_name)) is None:
            continue
        if entry.flag_bits & _ENCRYPTED:
            raise ValueError(f"{archive.path} is encrypted; unpack it with its password and give the folder")
        if entry.compress_type not in _BOUNDED_METHODS:
            raise ValueError(
                f"{archive.path} compresses {stored_name!r} by a method other than Deflate; "
                "unpack it and give the folder"
            )
        limits.check_image(archive.path, stored_name, entry.file_size)
        allowance.count_bytes(archive.path, entry.file_size)
        is_link = stat.S_ISLNK(entry.external_attr >> 16)
        yield Special(archive, name, 0) if is_link else _ZipMember(archive, name, reader, entry)


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS and many Linux tools write UTF-8 without the flag that says so, which zipfile reads as CP437."""
    if not entry.flag_bits & _UTF_8:
        with contextlib.suppress(UnicodeError):
            return entry.filename.encode("cp437").decode("utf-8")
    return entry.filename
