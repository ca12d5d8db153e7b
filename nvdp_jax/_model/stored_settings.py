"""The JSON files of a model's folder and of a receiver's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from _dp_io import files, formats

MODEL_FILE = "nvdp.json"
RECEIVER_FILE = "receiver.json"
_FORMAT_VERSION = 1

Positive = Annotated[int, msgspec.Meta(ge=1)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]


class ModelSettings(msgspec.Struct, kw_only=True):
    """The file also holds the sender's own keys. Early models were stored without the optional fields."""

    model_id: str
    text_columns: tuple[str, ...]
    audio_column: str | None = None
    label_column: str | None
    encoder_layers: Annotated[tuple[NonNegative, ...], msgspec.Meta(min_length=1)]
    max_tokens: Positive | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        if self.text_columns or self.audio_column is None:
            return self.text_columns
        return (self.audio_column,)

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("it names no text_columns and no audio_column")


class ReceiverSettings(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The file also holds the task's own keys."""

    model_id: str
    slots: Positive
    dim: Positive
    label_column: str | None = None  # of a receiver's own labels


def write(path: Path, settings: msgspec.Struct, other_keys: Mapping[str, Any]) -> None:
    # NumPy's strings, such as a table's column names, are not among msgspec's own types.
    keys = msgspec.to_builtins(settings, enc_hook=str)
    files.write_json(path, {"format_version": _FORMAT_VERSION, **keys, **other_keys})


def read(path: Path) -> dict[str, Any]:
    """The file's keys, for `formats.decode`, unless its version is too new."""
    stored = files.read_json(path)
    formats.check_version(stored.get("format_version"), _FORMAT_VERSION, source=path)
    return stored
