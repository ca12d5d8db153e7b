"""An image where it is kept, known by its name and not yet opened."""

import abc
import collections
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal

from _dp_io import record_ids


class StoredImage(abc.ABC):
    """A file, or a member of an archive. Several threads may read it at once; `str` says where it is."""

    __slots__ = ("name",)

    name: str  # what predictions show: a path with forward slashes

    @property
    def inner_path(self) -> str:
        """The path whose first folder may name a person or a class."""
        return self.name

    @abc.abstractmethod
    def is_file(self) -> bool:
        """False for what is missing, and for what must not be opened, such as a pipe."""

    @abc.abstractmethod
    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        """Its bytes, as a file that can seek. Raises OSError if they cannot be had."""

    def digest(self) -> str | None:
        """The same for the same bytes wherever they are kept; None if it is empty or cannot be opened."""
        return record_ids.digest(self)


class File(StoredImage):
    """A file whose `name` is its path from `folder`."""

    __slots__ = ("folder",)

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def is_file(self) -> bool:
        return self.path.is_file()

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        return self.path.open(mode)

    def __str__(self) -> str:
        return str(self.path)


def by_name(image: StoredImage) -> str:
    """A key that sorts folder by folder, as paths sort."""
    return image.name.replace("/", "\0")


def copies(images: Iterable[StoredImage]) -> list[list[StoredImage]]:
    """The groups of images with equal bytes."""
    groups = collections.defaultdict(list)
    for image in images:
        if digest := image.digest():
            groups[digest].append(image)
    return [group for group in groups.values() if len(group) > 1]


def identity(path: Path) -> tuple[int, int] | None:
    """What all spellings of a file's path, and all links to it, share; None if it is missing."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # ValueError: a name that no file can have
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None  # some network shares number no files
