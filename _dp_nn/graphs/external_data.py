"""Tensors that an ONNX model keeps in other files, which are read from the model's own folder only."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from _dp_nn.graphs.protos import load_onnx

_ALIGNMENT = 64


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(23) == b"version https://git-lfs"


def declared_bytes(tensor: Any) -> int:
    """The size of the tensor's array, from its shape and type alone."""
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has a negative length")
    return math.prod(tensor.dims) * load_onnx().helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _allowed_folders(folder: Path) -> Iterator[Path]:
    """The folder and, for a snapshot in a Hugging Face cache, the folders that its files are links into."""
    yield folder
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            yield parent.parent / "blobs"
            yield parent.parent.parent / "blobs"  # files that several models share


def _located(location: str, folder: Path) -> Path:
    folder, relative = folder.resolve(), Path(location)
    outside = ValueError(f"its external data {location!r} is outside the model's folder")
    if relative.is_absolute() or ".." in relative.parts:
        raise outside
    if not (folder / relative).is_file():
        raise ValueError(f"its data file {location!r} is missing")
    path = (folder / relative).resolve()
    if not any(path.is_relative_to(allowed) for allowed in _allowed_folders(folder)):
        raise outside
    if is_lfs_pointer(path):
        raise ValueError(f"its data file {location!r} is a Git LFS pointer; fetch it with `git lfs pull`")
    return path


def read(tensor: Any, folder: Path) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path, size = _located(location, folder), declared_bytes(tensor)
    span = entries.get("offset", "0"), entries.get("length", str(size))
    if not all(number.isdecimal() for number in span):
        raise ValueError(f"the offset or length of the tensor {tensor.name!r} is not a count of bytes")
    offset, length = map(int, span)
    # Types of under 8 bits are packed, and so shorter than their arrays.
    if length > size or (length < size and tensor.data_type <= tensor.BFLOAT16):
        raise ValueError(f"the tensor {tensor.name!r} needs {size:,} bytes, but its data has {length:,}")
    if offset + length > path.stat().st_size:
        raise ValueError(f"its data file {location!r} is too short to hold the tensor {tensor.name!r}")
    with path.open("rb") as file:
        file.seek(offset)
        whole = load_onnx().TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=file.read(length)
        )
    return load_onnx().numpy_helper.to_array(whole)


def append(tensor: Any, data: bytes, file: BinaryIO, location: str) -> None:
    """Writes the tensor's data at the end of the file, and makes the tensor point to it."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor.ClearField("external_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": file.tell(), "length": len(data)}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(data)
