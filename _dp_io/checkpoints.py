"""Reading and writing the tensors of a model or a release, as safetensors. PyTorch's files are only read."""

import re
import warnings
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from _dp_io import extras, files

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_PYTORCH_WEIGHTS = "pytorch_model.bin"
_INDEX = ".index.json"  # after the name of a file that is split into shards
# All that `read_weights` may need, in each of the two formats.
WEIGHT_FILES = (WEIGHTS, WEIGHTS + _INDEX, "model-*-of-*.safetensors")
PYTORCH_FILES = (_PYTORCH_WEIGHTS, _PYTORCH_WEIGHTS + _INDEX, "pytorch_model-*-of-*.bin")
MAX_HEADER_BYTES = 10_000_000  # BERT-large's takes 50,000


def has_weights(folder: Path, name: str = WEIGHTS) -> bool:
    """Whether the folder holds the file `name`, or an index of its shards."""
    return (folder / name).exists() or (folder / (name + _INDEX)).exists()


def read_weights(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A model's tensors and metadata, from one file or from the shards that its index lists.

    PyTorch's files are read only where there are no safetensors.
    """
    from_pytorch = not has_weights(folder) and has_weights(folder, _PYTORCH_WEIGHTS)
    tensors: dict[str, np.ndarray] = {}
    metadata: dict[str, str] = {}
    for path in _shards(folder / (_PYTORCH_WEIGHTS if from_pytorch else WEIGHTS)):
        part, metadata = (_read_pytorch(path), {"format": "pt"}) if from_pytorch else read_tensors(path)
        tensors |= part
    return tensors, metadata


def _shards(whole: Path) -> list[Path]:
    index = whole.with_name(whole.name + _INDEX)
    if whole.exists() or not index.exists():
        return [whole]
    names = sorted(set(dict(files.read_json(index)["weight_map"]).values()))
    for name in names:  # links are followed, since the Hub's cache is made of them
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{index} names the shard {name}, which is outside its folder")
    return [whole.parent / name for name in names]


def _read_pytorch(path: Path) -> dict[str, np.ndarray]:
    torch = extras.load("torch", extra="torch", needed_for=f"reading {path.name}")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing or is not a file")
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
        tensors = {name: to_numpy(tensor) for name, tensor in state.items()}
    except Exception as error:  # unpickling fails in many ways, and PyTorch's message advises the unsafe way
        raise ValueError(
            f"{path} is damaged, or holds more than plain tensors by name; code in it is never run"
        ) from error
    _require_finite(path, tensors)
    return tensors


def to_numpy(tensor: Any) -> np.ndarray:
    """The values of a PyTorch tensor, in the same type."""
    if str(tensor.dtype) == "torch.bfloat16":  # which PyTorch does not convert
        return np.asarray(tensor.float().numpy(force=True), ml_dtypes.bfloat16)
    return np.asarray(tensor.numpy(force=True))


def to_pytorch(values: np.ndarray) -> Any:
    """A new PyTorch tensor with these values, in the same type."""
    torch = extras.load("torch", extra="torch", needed_for="making PyTorch's tensors")
    if values.dtype == ml_dtypes.bfloat16:
        return torch.tensor(values.astype(np.float32)).bfloat16()
    return torch.tensor(values)


def read_tensors(
    path: Path, *, metadata_only: bool = False, logarithms: Container[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A safetensors file's tensors and metadata, naming the file if it is missing or damaged.

    Every value must be finite, except that the tensors named in `logarithms` may hold minus infinity.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing or is not a file")
    with path.open("rb") as start:
        header = int.from_bytes(start.read(8), "little")
    if MAX_HEADER_BYTES < header <= path.stat().st_size:  # a header past the file's end is mere damage
        raise ValueError(f"the header of {path} is over the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = [] if metadata_only else file.keys()
            tensors, metadata = {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} holds a tensor of a type or shape that is not supported: {error}"
        ) from error
    _require_finite(path, tensors, logarithms)
    return tensors, metadata


def _require_finite(path: Path, tensors: Mapping[str, np.ndarray], logarithms: Container[str] = ()) -> None:
    for name, tensor in tensors.items():
        if not (tensor < np.inf if name in logarithms else np.isfinite(tensor)).all():
            raise ValueError(f"{path} is damaged: tensor {name} is not finite")


def cast_if_exact(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The tensor in that type, unless a value would be rounded."""
    if tensor.dtype == dtype:
        return tensor
    converted = tensor.astype(dtype)
    return converted if np.array_equal(converted, tensor) else tensor


def write_tensors(
    path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a safetensors file, for use on or inside a `staged` path."""
    # safetensors stores a buffer as it lies in memory, so a transposed view would be scrambled.
    packed = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    usual_mode = path.stat().st_mode
    try:  # `save` would hold the whole file in memory twice over
        safetensors.numpy.save_file(packed, path, metadata=dict(metadata) if metadata else None)
    except safetensors.SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), str(error)) from error
        raise
    path.chmod(usual_mode)  # safetensors lets only the owner read
