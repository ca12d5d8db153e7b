"""Results kept on disk, so that an interrupted benchmark goes on where it stopped."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _dp_io import files


def digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:20]


def _path(out: Path, key: object) -> Path:
    return out / "results" / f"{digest(key)}.json"


def holds(out: Path, key: object) -> bool:
    return _path(out, key).exists()


def remembered(out: Path, key: object, run: Callable[[], Any]) -> Any:
    """What `run` returns, as JSON. It is called only if `out` has no result under `key`."""
    if not (path := _path(out, key)).exists():
        files.require_new(path)
        result = run()
        with files.staged(path) as draft:
            draft.write_text(json.dumps({"run": repr(key), "result": result}))
    return json.loads(path.read_bytes())["result"]
