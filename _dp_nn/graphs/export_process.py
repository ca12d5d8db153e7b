"""Exporting a model in a process of its own, which gives PyTorch's memory back when it ends."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from _dp_io import messages

_GRAPH, _REFUSAL = "graph.onnx", "refusal.txt"


def run(worker: str, request: Mapping[str, Any]) -> bytes:
    """The serialised export that the module named `worker` makes, when it is run and calls `serve`."""
    # The process finds modules exactly where this one does: -P keeps the working folder off its path.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as scratch, messages.busy("Exporting the model from PyTorch"):
        process = subprocess.run(
            [sys.executable, "-P", "-m", worker, scratch],
            input=json.dumps(request).encode(),
            env=environment,
            capture_output=True,
        )
        if (refusal := Path(scratch, _REFUSAL)).exists():
            raise ValueError(refusal.read_text(encoding="utf-8"))
        if process.returncode < 0:
            raise ValueError(
                f"its export was stopped by signal {-process.returncode}; memory may have run out"
            )
        if process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"its export failed: {last_line}")
        return Path(scratch, _GRAPH).read_bytes()


def serve(export: Callable[..., bytes]) -> None:
    """The worker's side of `run`. It calls `export` with the request's entries as keywords."""
    try:
        Path(sys.argv[1], _GRAPH).write_bytes(export(**json.load(sys.stdin)))
    except ValueError as error:
        Path(sys.argv[1], _REFUSAL).write_text(" ".join(str(error).split()), encoding="utf-8")
