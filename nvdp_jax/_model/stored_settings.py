"""The JSON files of a model's folder and of a receiver's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from _dp_io import files, formats
from nvdp_jax._privacy.mechanisms import RESPONSE

MODEL_FILE = "nvdp.json"
RECEIVER_FILE = "receiver.json"
_NEWEST_VERSION = 2
_KEYS_OF_VERSION_2 = ("vector_column", "projection", "linear", "names")

Positive = Annotated[int, msgspec.Meta(ge=1)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]


class ModelSettings(msgspec.Struct, kw_only=True):
    """The file also holds the sender's own keys. Early models were stored without the optional fields."""

    model_id: str
    text_columns: tuple[str, ...]
    audio_column: str | None = None
    vector_column: str | None = None
    vector_width: Positive | None = None
    label_column: str | tuple[str, ...] | None
    encoder_layers: Annotated[tuple[NonNegative, ...], msgspec.Meta(min_length=1)]
    max_tokens: Positive | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.text_columns or tuple(filter(None, [self.audio_column or self.vector_column]))

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("it names no text_columns and no audio_column or vector_column")
        if (self.vector_column is None) != (self.vector_width is None):
            raise ValueError("it should have both vector_column and vector_width, or neither")


class ReceiverSettings(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The file also holds the task's own keys."""

    model_id: str
    slots: Positive
    dim: Positive
    label_column: str | tuple[str, ...] | None = None  # of a receiver's own labels
    linear: bool = False
    clean_inputs: bool = False


def write(path: Path, settings: msgspec.Struct, other_keys: Mapping[str, Any]) -> None:
    # NumPy's strings, such as a table's column names, are not among msgspec's own types.
    keys = msgspec.to_builtins(settings, enc_hook=str) | dict(other_keys)
    files.write_json(path, {"format_version": _least_version(keys), **keys})


def _least_version(keys: Mapping[str, Any]) -> int:
    """Version 1 wherever it can hold the keys, since a receiver may have an older dp-jax than the owner."""
    several_tasks = isinstance(keys.get("label_column"), tuple | list)
    response = keys.get("mechanism", {}).get("name") == RESPONSE
    return _NEWEST_VERSION if several_tasks or response or any(map(keys.get, _KEYS_OF_VERSION_2)) else 1


def read(path: Path) -> dict[str, Any]:
    """The file's keys, for `formats.decode`, unless its version is too new."""
    stored = files.read_json(path)
    formats.check_version(stored.get("format_version"), _NEWEST_VERSION, source=path)
    return stored
