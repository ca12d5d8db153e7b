"""Results appear whole or not at all, and never replace an earlier result."""

import csv
import errno
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
# Numbers, and labels made of signs alone, which compute nothing.
_HARMLESS = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]+", re.ASCII)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_JSON_BYTES = 64_000_000  # the largest tokenizers take a third of it


def require_new(path: Path) -> None:
    """Raises unless a result could be written to `path`. Call it before the slow work."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists; choose another name or remove it")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {parent} is not a folder")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: {parent} is not writable")


@contextmanager
def staged(path: Path, *, may_be_empty_folder: bool = False) -> Iterator[Path]:
    """Yields an unused path for a file or folder, which becomes `path` if the block succeeds.

    The draft reaches the disk before it gets its name, so that a power cut cannot leave a part under it.
    """

    def check() -> None:
        if not (may_be_empty_folder and path.is_dir() and not any(path.iterdir())):
            require_new(path)

    check()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
            draft = Path(scratch, path.name)
            yield draft
            for part in (*draft.rglob("*"), draft):
                _sync(part)
            check()
            draft.rename(path)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, f"cannot write {path}: {os.strerror(error.errno)}") from error
    _sync(path.parent)


def _sync(path: Path) -> None:
    # Some systems cannot flush a folder. A failure to flush a file means that its bytes may be lost.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON, with infinity as null."""
    return json.dumps(_without_infinity(value), indent=indent, allow_nan=False)


def _without_infinity(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_infinity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_infinity(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file, for use inside a `staged` folder."""
    path.write_text(to_json(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, naming the file if it is missing or damaged."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} should hold a JSON object")
    return value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a new table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with (
        staged(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_START) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell
