"""How much a run's archives may hold, so that a small file cannot fill the memory or the disk."""

from collections.abc import Iterable
from pathlib import Path

MAX_MEMBERS = 5_000_000
MAX_IMAGE_BYTES = 2_000_000_000
MAX_HEADER_BYTES = 1_000_000  # of a tar member's long name or extended header
MAX_EXPANSION = 100  # times the archives' own size
BYTES_ALWAYS_ALLOWED = 1_000_000_000


class OverLimitError(ValueError):
    def __init__(self, archive: Path, excess: str) -> None:
        super().__init__(f"{archive} {excess}; if you trust it, unpack it and give the folder")


class Allowance:
    """What is left of the limits, which all the archives of a run share."""

    def __init__(self, archives: Iterable[Path]) -> None:
        packed = sum(archive.stat().st_size for archive in archives)
        self._most_bytes = max(BYTES_ALWAYS_ALLOWED, MAX_EXPANSION * packed)
        self._members = self._bytes = 0

    def count_member(self, archive: Path) -> None:
        self._members += 1
        if self._members > MAX_MEMBERS:
            raise OverLimitError(archive, f"takes this run over the limit of {MAX_MEMBERS:,} archive members")

    def count_bytes(self, archive: Path, size: int) -> None:
        self._bytes += size
        if self._bytes > self._most_bytes:
            raise OverLimitError(archive, f"expands past this run's limit of {self._most_bytes:,} bytes")


def check_image(archive: Path, name: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise OverLimitError(archive, f"holds {name!r}, which is over the limit of {MAX_IMAGE_BYTES:,} bytes")
