"""What this package's stored formats share: checked fields, and weights as safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from _dp_io import checkpoints

MODEL_SETTINGS = "nvdp.json"


def text(stored: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := stored[key], str):
        raise ValueError(f"{key} should be text")
    return value


def texts(stored: Mapping[str, Any], key: str) -> tuple[str, ...]:
    if not isinstance(values := stored[key], list) or not all(isinstance(value, str) for value in values):
        raise ValueError(f"{key} should be a list of texts")
    return tuple(values)


def write_variables(path: Path, variables: Any) -> None:
    checkpoints.write_tensors(path, traverse_util.flatten_dict(variables, sep="/"))


def read_variables(path: Path, like: Any) -> Any:
    """The variables in `path`, which must be finite and have exactly the names and shapes of `like`."""
    tensors, _ = checkpoints.read_tensors(path)
    expected = traverse_util.flatten_dict(like, sep="/")
    for name in sorted(tensors.keys() | expected.keys()):
        if name not in tensors or name not in expected or tensors[name].shape != expected[name].shape:
            raise ValueError(f"{path} is damaged or from another model: tensor {name} does not fit")
        if not np.isfinite(tensors[name]).all():
            raise ValueError(f"{path} is damaged: tensor {name} is not finite")
    return jax.device_put(traverse_util.unflatten_dict(tensors, sep="/"))
