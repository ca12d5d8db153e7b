"""What tar and zip members have in common: their names, and how one is handed to a decoder."""

import abc
import collections
import io
import tempfile
from pathlib import Path
from typing import IO, BinaryIO, Literal

from tta_jax._images import file_types
from tta_jax._images.stored import StoredImage

_MOST_BYTES_IN_MEMORY = 32_000_000


class Archive:
    """One archive, and the choice of its members by their names."""

    def __init__(self, path: Path, *, prefix: str, inside: str) -> None:
        self.path = path
        self.prefix = prefix  # starts its images' names, to tell several archives apart
        self.inside = inside  # the folder to read, with a slash after it; empty for the whole archive
        self.left_out = collections.Counter[str]()  # by extension
        self._taken: set[str] = set()

    def image_name(self, stored_name: str) -> str | None:
        """The name for a member that is not a folder; None if it is not one of the images."""
        parts = [part for part in stored_name.replace("\\", "/").split("/") if part not in ("", ".")]
        if ".." in parts:
            raise ValueError(f"{self.path} holds {stored_name!r}, which points outside it; pack it again")
        path = "/".join(parts)
        if not parts or not path.startswith(self.inside):
            return None
        path = path.removeprefix(self.inside)
        if any(map(file_types.is_hidden, path.split("/"))):
            return None
        if not file_types.is_image(path):
            self.left_out[file_types.suffix(path)] += 1
            return None
        if (name := self.prefix + path) in self._taken:
            raise ValueError(f"{self.path} holds {path!r} twice; pack it again with one of them")
        self._taken.add(name)
        return name


class Member(StoredImage):
    __slots__ = ("archive", "size")

    def __init__(self, archive: Archive, name: str, size: int) -> None:
        self.archive, self.name, self.size = archive, name, size

    @property
    def inner_path(self) -> str:
        return self.name.removeprefix(self.archive.prefix)

    def is_file(self) -> bool:
        return True

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        """A copy, since decoders seek. A large one is a temporary file with no name, for its owner alone."""
        copy = io.BytesIO() if self.size <= _MOST_BYTES_IN_MEMORY else tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._write_to(copy)
        except BaseException:
            copy.close()
            raise
        copy.seek(0)
        return copy

    @abc.abstractmethod
    def _write_to(self, target: IO[bytes]) -> None:
        """Writes at most `size` bytes. Raises OSError if the member is damaged."""

    def __str__(self) -> str:
        return f"{self.archive.path}/{self.archive.inside}{self.inner_path}"


class Special(Member):
    """A link, which is never followed, or another member that is no plain file. It keeps its slot."""

    __slots__ = ()

    def _write_to(self, target: IO[bytes]) -> None:
        raise OSError("it is a link, or otherwise not stored as a plain file")
