"""The images in a tar archive, plain or compressed."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from tta_jax._images.archives import limits
from tta_jax._images.archives.members import Archive, Member, Special

_CHUNK = 1 << 18
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


class Spool:
    """The images of compressed tars, which can be read in a random order only once they are expanded.

    They lie in one temporary file that has no name and is for its owner alone, so even a kill leaves nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as its images do)
        weakref.finalize(self, _discard, file)
        return file

    def add(self, chunks: Iterator[bytes]) -> int:
        """Returns where they start. Every image is added before any is read."""
        start = self._file.tell()
        for chunk in chunks:
            try:
                self._file.write(chunk)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"a compressed tar's images cannot be expanded in {tempfile.gettempdir()}: "
                    f"{error.strerror}. Point TMPDIR to a folder with room, or use a plain tar or a zip",
                ) from error
        return start

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[IO[bytes]]:
        with self._lock:
            yield self._file


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()


class _TarMember(Member):
    __slots__ = ("_spool", "_start")

    def __init__(self, archive: Archive, name: str, size: int, start: int, spool: Spool | None) -> None:
        super().__init__(archive, name, size)
        self._start, self._spool = start, spool

    def _write_to(self, target: IO[bytes]) -> None:
        # No archive is kept open, since there may be more shards than a process can have open files.
        with self._spool.borrowed() if self._spool else self.archive.path.open("rb") as file:
            file.seek(self._start)
            try:
                target.writelines(_chunks(file.read, self.size))
            except EOFError as error:
                raise OSError("its archive has been cut short") from error


def _chunks(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    while size > 0:
        if not (chunk := read(min(size, _CHUNK))):
            raise EOFError("it ends in the middle of a member")
        size -= len(chunk)
        yield chunk


class _Metered:
    """A tar's expanded bytes, which count against the limits before they are read or skipped."""

    def __init__(self, file: IO[bytes], archive: Archive, allowance: limits.Allowance) -> None:
        self._file, self._path, self._allowance = file, archive.path, allowance
        self._position = self._counted = 0
        self.last_read = b""

    def count_up_to(self, position: int) -> None:
        self._allowance.count_bytes(self._path, max(0, position - self._counted))
        self._counted = max(position, self._counted)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if position < self._position:
            raise tarfile.ReadError("a member has a negative size")
        self.count_up_to(position)
        self._position = self._file.seek(position)
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= limits.MAX_HEADER_BYTES:  # tarfile reads a header whole, whatever size it claims
            excess = f"has a header over the limit of {limits.MAX_HEADER_BYTES:,} bytes"
            raise limits.OverLimitError(self._path, excess)
        try:
            self.last_read = self._file.read(size)
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise tarfile.ReadError(str(error)) from error
        self._position += len(self.last_read)
        self.count_up_to(self._position)
        return self.last_read


def images(archive: Archive, allowance: limits.Allowance, spool: Spool) -> Iterator[Member]:
    with archive.path.open("rb") as file:
        start = file.peek(tarfile.BLOCKSIZE)
        expand = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        with expand(file) if expand else file as expanded:
            stream = _Metered(expanded, archive, allowance)
            for header in _headers(stream, archive):
                allowance.count_member(archive.path)
                if header.isdir() or (name := archive.image_name(header.name)) is None:
                    continue
                if not header.isreg() or header.issparse():
                    yield Special(archive, name, 0)
                    continue
                limits.check_image(archive.path, header.name, header.size)
                stream.count_up_to(header.offset_data + header.size)
                if not expand:
                    yield _TarMember(archive, name, header.size, header.offset_data, None)
                    continue
                try:
                    place = spool.add(_chunks(stream.read, header.size))
                except (tarfile.TarError, EOFError) as error:
                    raise _damaged(archive, error) from error
                yield _TarMember(archive, name, header.size, place, spool)


def _headers(stream: Any, archive: Archive) -> Iterator[tarfile.TarInfo]:
    """Every header, or an error. tarfile alone takes a damaged or missing header for the archive's end."""
    try:
        tar: Any = tarfile.TarFile(fileobj=stream, encoding="utf-8")
        while header := tar.next():
            tar.members.clear()  # it would keep them all
            yield header
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("a header is missing or broken")
        while rest := stream.read(_CHUNK):  # this also reaches a compressed stream's checksum
            if rest.strip(b"\0"):
                raise tarfile.ReadError("there is more after its end mark")
    except limits.OverLimitError:
        raise
    except Exception as error:  # the parser and the decompressors raise many types
        raise _damaged(archive, error) from error


def _damaged(archive: Archive, cause: Exception) -> ValueError:
    return ValueError(
        f"{archive.path} is damaged, cut short or no tar archive ({cause}); copy or pack it again. "
        "Its compression may be gzip, bzip2 or xz"
    )
