"""Exports kept in the user's cache folder, so that a model is exported once. They hold no weights."""

import contextlib
import gzip
import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from _dp_io import files

_FORMAT = 1  # raise it whenever the same description would give another export


def folder() -> Path:
    return platformdirs.user_cache_path("dp-jax") / "exports"


def cached(description: Any, export: Callable[[], bytes]) -> bytes:
    """What `export` returns, or once returned for an equal `description`, which must fit in JSON.

    A cache that is damaged, full or read-only costs time and prints nothing.
    """
    key = hashlib.sha256(json.dumps([_FORMAT, description], sort_keys=True).encode()).hexdigest()
    path = folder() / f"{key}.onnx.gz"
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if content := gzip.decompress(path.read_bytes()):  # gzip checks the length and a checksum
            return content
    content = export()
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        with files.staged(path) as draft:
            draft.write_bytes(gzip.compress(content, mtime=0))
    return content
