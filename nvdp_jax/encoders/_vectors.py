"""Vectors that the user already has, in the place of an encoder: each row is one state."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from _dp_io import messages
from _dp_io.tables.vectors import Vectors
from nvdp_jax.encoders._encoder import EncodedBatch, Encoder
from nvdp_jax.encoders._inputs import Item

_ROWS_PER_BATCH = 256


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class _Row(Item):
    """Where a vector is. Its values stay in the table, which may be larger than memory."""

    column: Vectors
    row: int


@dataclasses.dataclass(frozen=True)
class GivenVectors:
    """Has what a frozen `Encoder` gives the rest of the package."""

    width: int

    audio = False
    depth = max_tokens = 1

    def items(self, column: Vectors, described: str) -> list[Item | None]:
        """One for each row, or None where its vector is missing or not finite."""
        if column.width != self.width:
            raise ValueError(
                f"{described} holds vectors of {column.width} values, but the model was trained on "
                f"vectors of {self.width}; make them as the training vectors were made"
            )
        items: list[Item | None] = []
        with messages.busy("Reading vectors"):
            for chunk in column.chunks():
                for vector, finite in zip(chunk, np.isfinite(chunk).all(axis=1), strict=True):
                    key = hashlib.sha256(vector.tobytes()).digest()[:12]
                    row = _Row(length=1, cut=False, key=key, column=column, row=len(items))
                    items.append(row if finite else None)
        return items

    def encode(self, items: Sequence[Any], layers: Sequence[int]) -> Iterator[EncodedBatch]:
        """The vectors of `items`, which are from one column and in its order. Skips None."""
        places: Any = np.flatnonzero([item is not None for item in items])
        if not places.size:
            return
        rows, start = np.fromiter((items[place].row for place in places), np.int64), 0
        for chunk in messages.progress(items[places[0]].column.chunks(), "Reading vectors"):
            first, last = np.searchsorted(rows, [start, start + len(chunk)])
            for low in range(first, last, _ROWS_PER_BATCH):
                wanted = slice(low, min(low + _ROWS_PER_BATCH, last))
                yield self._batch(places[wanted].tolist(), chunk[rows[wanted] - start])
            start += len(chunk)

    def _batch(self, places: list[int], vectors: np.ndarray) -> EncodedBatch:
        states = np.zeros((_ROWS_PER_BATCH, 1, self.width), np.float32)
        states[: len(places), 0] = vectors
        mask = np.arange(_ROWS_PER_BATCH)[:, None] < len(places)
        return EncodedBatch(places, states, mask, second=np.zeros_like(mask))


AnyEncoder = Encoder | GivenVectors
