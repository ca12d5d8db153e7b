"""Results appear whole or not at all, and never replace an earlier result."""

import csv
import errno
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from _dp_io import drafts

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
# Numbers, and labels made of signs alone, which compute nothing.
_HARMLESS = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]+", re.ASCII)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_PATH_IN_A_RESULT = 64  # characters, with the drafts of its parts
MAX_JSON_BYTES = 64_000_000  # the largest tokenizers take a third of it


def require_new(path: Path) -> None:
    """Raises unless a result could be written to `path`. Call it before the slow work.

    Only the file system knows which names it takes, so this writes a hidden trial and removes it.
    """
    _require_unused(path)
    with drafts.hidden(path) as trial, drafts.failing_as(path):
        trial.mkdir()
        (trial / ("x" * _LONGEST_PATH_IN_A_RESULT)).write_bytes(b"x")


def require_apart(out: Path, *not_private: str | Path | None) -> None:
    """Raises if a file that is not private would lie in `out`, which may be shared, or overlap another."""
    paths = [Path(path) for path in not_private if path is not None]
    for path in paths:
        if _overlap(path, out):
            raise ValueError(f"{path} is not private, so it must stay apart from the output {out}")
    for first, second in itertools.combinations(paths, 2):
        if _overlap(first, second):
            raise ValueError(
                "the predictions, the report, the ledger and the run's own folder need different names, with "
                "none inside another; "
                f"got {first} and {second}"
            )


def _overlap(first: Path, second: Path) -> bool:
    return drafts.is_within(first, second) or drafts.is_within(second, first)


def _require_unused(path: Path) -> None:
    if os.path.lexists(Path(*drafts.split(path))):
        raise FileExistsError(f"{path} already exists; choose another name or remove it")


@contextmanager
def staged(path: Path, *, may_be_empty_folder: bool = False) -> Iterator[Path]:
    """Yields an unused path for a file or folder, which becomes `path` if the block succeeds.

    The draft reaches the disk before it gets its name, so that a power cut cannot leave a part under it.
    """

    def is_empty_folder() -> bool:
        return may_be_empty_folder and path.is_dir() and not any(path.iterdir())

    if not is_empty_folder():
        _require_unused(path)
    try:
        with drafts.hidden(path) as draft:
            yield draft
            for part in (*draft.rglob("*"), draft):
                drafts.flush(part)
            if is_empty_folder():
                path.rmdir()  # Windows renames nothing onto a folder
            _require_unused(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, f"cannot write {path}: {os.strerror(error.errno)}") from error
    drafts.flush(path.parent)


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
