"""A column of vectors of one length, read a chunk at a time."""

from collections.abc import Iterator

import numpy as np

from _dp_io.tables.columns import Column
from _dp_io.tables.vector_cells import AbbreviatedError, Block

MAX_WIDTH = 65_536
_CHUNK_ROWS = 4096
_CHUNK_VALUES = 2**20


class Vectors:
    """Every row's vector of `width` values. `described` and `option` name the column in messages.

    A row without a vector, or with a null or NaN in it, keeps its place as a row of NaN.
    """

    def __init__(self, column: Column, described: str, option: str) -> None:
        self._column, self._described = column, described
        self._first_row, self.width = self._first_vector()
        if not self.width:
            raise ValueError(
                f"{described} holds no vectors; each cell should be a flat list of numbers, such as "
                f"[0.1, 0.2]. Check {option}"
            )
        if self.width > MAX_WIDTH:
            raise ValueError(
                f"{described} holds vectors of {self.width:,} values, and the most is {MAX_WIDTH:,}; "
                "check that each row is one vector, or make them shorter"
            )

    def chunks(self) -> Iterator[np.ndarray]:
        """New float32 arrays [n, width] that cover the rows in order. Raises ValueError if lengths differ."""
        for start, block in self._blocks(min(_CHUNK_ROWS, _CHUNK_VALUES // self.width)):
            lengths, usable = block.lengths, _usable(block)
            if (others := np.flatnonzero(usable & (lengths != self.width))).size:
                raise ValueError(
                    f"the vectors in {self._described} differ in length: row {self._first_row} has "
                    f"{self.width} values, but row {start + others[0]} has {lengths[others[0]]} "
                    "(counting from 0). Make them all with one model"
                )
            if usable.all():
                yield block.values.reshape(-1, self.width)
            else:
                chunk = np.full((len(lengths), self.width), np.nan, np.float32)
                chunk[usable] = block.values[np.repeat(usable, lengths)].reshape(-1, self.width)
                yield chunk

    def _first_vector(self) -> tuple[int, int]:
        """The row and length of the first usable vector; failing that, of the longest."""
        longest = (0, 0)
        for start, block in self._blocks(_CHUNK_VALUES // MAX_WIDTH):
            usable = _usable(block)
            row = int((usable if usable.any() else block.lengths).argmax())
            found = (start + row, int(block.lengths[row]))
            if usable.any():
                return found
            longest = found if found[1] > longest[1] else longest
        return longest

    def _blocks(self, rows: int) -> Iterator[tuple[int, Block]]:
        start = 0
        try:
            for block in self._column.blocks(rows):
                yield start, block
                start += len(block.lengths)
        except AbbreviatedError:
            raise ValueError(
                f"{self._described} holds vectors that were shortened with '...' when they were saved, so "
                "most of their values are lost. Save the table as Parquet, or call tolist() on each vector"
            ) from None


def _usable(block: Block) -> np.ndarray:
    """For each row, whether it has a vector without NaN."""
    usable = block.lengths > 0
    if (missing := np.isnan(block.values)).any():
        starts = np.cumsum(block.lengths) - block.lengths
        usable[usable.copy()] = ~np.logical_or.reduceat(missing, starts[usable])
    return usable
