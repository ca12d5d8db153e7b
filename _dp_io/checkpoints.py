"""Finding a model on disk or on the Hugging Face Hub, and reading and writing its tensors."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
import numpy as np
import safetensors
import safetensors.numpy

WEIGHTS = "model.safetensors"
MAX_HEADER_BYTES = 10_000_000  # BERT-large's takes 50,000
_LOG_WEIGHTS = "log_pi"  # of a release, where minus infinity is a weight of 0


class _LateBar(huggingface_hub.utils.tqdm):
    """The Hub's progress bar, shown only once a download turns out to take time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})


def locate(id_or_dir: str | Path, names: Sequence[str]) -> Path:
    """The folder of a model. For a Hub id, downloads those of `names` that the model has.

    Ask for `config.json` first, so that an unsupported model is refused before its weights download.
    """
    if Path(id_or_dir).is_dir():
        return Path(id_or_dir)
    try:
        return Path(
            huggingface_hub.snapshot_download(str(id_or_dir), allow_patterns=list(names), tqdm_class=_LateBar)
        )
    except Exception as error:  # the Hub client's errors share no base class across its versions
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"model '{id_or_dir}' is not a folder and could not be fetched from the Hugging Face Hub: {cause}"
        ) from error


def look_for(id_or_dir: str | Path, name: str) -> tuple[Path | None, bool]:
    """A file that a model may lack, and whether the answer is sure: the Hub may never have been asked."""
    if os.path.lexists(path := locate(id_or_dir, [name]) / name):
        return path, True
    if Path(id_or_dir).is_dir():
        return None, True
    with contextlib.suppress(Exception):  # the cache remembers the answer, if there is one
        huggingface_hub.hf_hub_download(str(id_or_dir), name)
    if (cached := huggingface_hub.try_to_load_from_cache(str(id_or_dir), name)) is not None:
        return Path(cached) if isinstance(cached, str) else None, True
    with contextlib.suppress(Exception):  # a mirror may list a model's files, yet deny none by name
        return None, name not in huggingface_hub.list_repo_files(str(id_or_dir))
    return None, False


def read_tensors(path: Path, *, metadata_only: bool = False) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A safetensors file's tensors and metadata, naming the file if it is missing or damaged."""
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
        if not (tensor < np.inf if name == _LOG_WEIGHTS else np.isfinite(tensor)).all():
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
