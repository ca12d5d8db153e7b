"""Reading and writing the tensors of a model or a release, as safetensors."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from _dp_io import files

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = (WEIGHTS, _SHARD_INDEX, "model-*-of-*.safetensors")  # all that `read_weights` may need
MAX_HEADER_BYTES = 10_000_000  # BERT-large's takes 50,000


def read_weights(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A model's tensors and metadata, from one file or from the shards that its index lists."""
    if (folder / WEIGHTS).exists() or not (folder / _SHARD_INDEX).exists():
        return read_tensors(folder / WEIGHTS)
    tensors: dict[str, np.ndarray] = {}
    metadata: dict[str, str] = {}
    for shard in sorted(set(dict(files.read_json(folder / _SHARD_INDEX)["weight_map"]).values())):
        part, metadata = read_tensors(folder / shard)
        tensors |= part
    return tensors, metadata


def read_tensors(
    path: Path, *, metadata_only: bool = False, logarithms: Container[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A safetensors file's tensors and metadata, naming the file if it is missing or damaged.

    Every value must be finite, except that the tensors named in `logarithms` may hold minus infinity.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing or is not a file (only safetensors files are read)")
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
    for name, tensor in tensors.items():
        if not (tensor < np.inf if name in logarithms else np.isfinite(tensor)).all():
            raise ValueError(f"{path} is damaged: tensor {name} is not finite")
    return tensors, metadata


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
