"""Rows on their way into a network: one at a time, and padded into a batch."""

import dataclasses
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Item:
    """One usable row."""

    length: int  # how many states it gives
    cut: bool
    key: bytes  # a digest of the content, to find exact copies


class Inputs(NamedTuple):
    """A pytree of arrays with a leading batch axis. Fields that a network does not read are None."""

    mask: Any  # bool[B, T]; True keeps
    second: Any  # bool[B, T]; True on a pair's second text and its special tokens
    ids: Any = None  # int32[B, T]
    types: Any = None  # int32[B, T]; the tokenizer's segment ids, which need not tell a pair's texts apart
    waveform: Any = None  # float32[B, S]
    samples: Any = None  # int32[B]; how much of each waveform is the clip
