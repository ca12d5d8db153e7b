"""Tables that are stored by column, and columns that are lists or arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from _dp_io.tables import vector_cells
from _dp_io.tables.vector_cells import Block


class Column(Protocol):
    def __len__(self) -> int: ...

    def values(self) -> Sequence[Any]:
        """Every row's cell."""

    def blocks(self, rows: int) -> Iterator[Block]:
        """The cells as vectors, in new blocks of between one and `rows` rows."""


class Columns(NamedTuple):
    """`column` takes a position in `names`. No column is read until it is asked for."""

    names: Sequence[str]
    length: int
    column: Callable[[int], Column]


class Listed:
    """A column of Python's values."""

    def __init__(self, cells: Sequence[Any]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def values(self) -> Sequence[Any]:
        return self._cells

    def blocks(self, rows: int) -> Iterator[Block]:
        for start in range(0, len(self), rows):
            yield vector_cells.block(self._cells[start : start + rows])


class Matrix:
    """A column whose cells are the rows of a 2-D array of numbers, which `load` gives anew for each block."""

    def __init__(self, load: Callable[[], np.ndarray]) -> None:
        self._load = load

    def __len__(self) -> int:
        return len(self._load())

    def values(self) -> Sequence[Any]:
        return list(self._load())

    def blocks(self, rows: int) -> Iterator[Block]:
        for start in range(0, len(self), rows):
            part = vector_cells.as_float32(self._load()[start : start + rows])
            yield Block(np.full(len(part), part.shape[1]), part.ravel())


def of_matrix(load: Callable[[], np.ndarray], described: str) -> Columns:
    """The table whose one column, "vector", holds an array's rows."""
    array = load()
    if array.ndim != 2 or not vector_cells.is_real(array.dtype):
        raise ValueError(
            f"{described} should be a 2-D array of real numbers, with one vector in each row; "
            f"it has the shape {array.shape} and the type {array.dtype}"
        )
    return Columns(["vector"], len(array), lambda _: Matrix(load))
