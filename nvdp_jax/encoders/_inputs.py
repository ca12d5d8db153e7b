"""An encoder's inputs: one prepared row, a padded batch, and the reader that makes both from cells."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from nvdp_jax.encoders._source import Source


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Item:
    """One row's text or clip, checked and ready for the encoder."""

    length: int  # how many states it gives
    cut: bool  # whether it was longer than `max_tokens`
    key: bytes  # a digest of the content, to find exact copies


class Inputs(NamedTuple):
    """A pytree of arrays with a leading batch axis. Fields that a network does not read are None."""

    mask: Any  # bool[B, T]; True keeps
    second: Any  # bool[B, T]; True on a pair's second text and its special tokens
    ids: Any = None  # int32[B, T]
    types: Any = None  # int32[B, T]; the tokenizer's segment ids, which need not tell a pair's texts apart
    waveform: Any = None  # float32[B, S]
    samples: Any = None  # int32[B]; how much of each waveform is the clip


class Reader(Protocol):
    """Turns a table's cells into a network's inputs: a tokenizer, or a reader of clips."""

    max_tokens: int

    def prepare(self, cells: tuple[str, ...]) -> Item | None:
        """One row, or None if it is unusable."""

    def collate(self, items: Sequence[Any], mask: np.ndarray) -> Inputs:
        """The items in the first slots of a batch, padded to the shape of `mask`."""

    def write(self, folder: Path) -> None:
        """Writes the reader's part of a checkpoint."""


class ReaderOptions(NamedTuple):
    """The arguments of `load`, and the checkpoint's `config.json`."""

    source: Source
    config: dict[str, Any]
    max_tokens: int | None
    default_at_most: int | None
    trained: bool
