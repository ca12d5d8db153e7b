"""Finding a model on disk or on the Hugging Face Hub."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import errors

from _dp_io.checkpoints import CONFIG, WEIGHTS

_FILE_SUFFIXES = {".bin", ".ckpt", ".json", ".onnx", ".pt", ".pth", ".safetensors"}


class _LateBar(huggingface_hub.utils.tqdm):
    """The Hub's progress bar, shown only once a download turns out to take time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})


def locate(id_or_dir: str | Path, names: Sequence[str]) -> Path:
    """The folder of a model. For a Hub id, downloads `config.json` and those of `names` that the model has.

    Ask for the settings first, so that an unsupported model is refused before its weights download.
    """
    if Path(id_or_dir).is_dir():
        return Path(id_or_dir)
    _refuse_local_path(id_or_dir)
    # Every model has a config.json, and the Hub's client prints a warning if no pattern matches a file.
    patterns = list(dict.fromkeys([CONFIG, *names]))
    try:
        return Path(
            huggingface_hub.snapshot_download(str(id_or_dir), allow_patterns=patterns, tqdm_class=_LateBar)
        )
    except Exception as error:  # the Hub client's errors share no base class across its versions
        raise FileNotFoundError(f"model '{id_or_dir}' {_explain(error)}") from error


def _refuse_local_path(model: str | Path) -> None:
    """Raises if `model`, which is not a folder, was meant as a path.

    Looking a path up would send its name to the Hub, and could fetch a stranger's model of that name.
    """
    path = Path(model)
    if path.exists():
        raise NotADirectoryError(
            f"model '{model}' is a file; give the folder that holds its {CONFIG} and {WEIGHTS}"
        )
    if path.is_symlink():
        raise FileNotFoundError(f"model '{model}' is a link to {path.readlink()}, which does not exist")
    try:
        huggingface_hub.utils.validate_repo_id(str(model))
    except ValueError:
        raise FileNotFoundError(
            f"model '{model}' is neither an existing folder nor a Hub id of the form owner/name"
        ) from None
    beside_folder = len(path.parts) == 2 and path.parent.is_dir()
    looks_local = beside_folder or isinstance(model, Path) or path.suffix in _FILE_SUFFIXES
    if looks_local and not isinstance(huggingface_hub.try_to_load_from_cache(str(model), CONFIG), str):
        raise FileNotFoundError(
            f"model '{model}' looks like a local path, but the folder {path.absolute().parent} has no "
            f"'{path.name}'; if you mean a model on the Hub, run `hf download {model}` first"
        )


def _explain(error: Exception) -> str:
    """Why a model could not be fetched, as the rest of a sentence that starts with its name."""
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"is gated: ask for access on its page on the Hugging Face Hub, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "is not a folder, and was not found on the Hugging Face Hub: check the spelling or, "
            f"if the model is private, {log_in}"
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401:
        return f"cannot be fetched, because the Hugging Face Hub rejected your token: {log_in}"
    # When the Hub cannot be reached, the client reports a miss in its cache and chains the reason to that.
    reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    cause = " ".join(str(reason or error).split())
    return f"is not a folder and could not be fetched from the Hugging Face Hub: {cause}"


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
