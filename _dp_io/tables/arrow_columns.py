"""A column that Arrow holds, in memory or in a file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from _dp_io import extras
from _dp_io.tables import vector_cells
from _dp_io.tables.vector_cells import Block

_ROWS_AT_ONCE = 4096


def library(module: str = "pyarrow") -> Any:
    return extras.load(module, extra="parquet", needed_for="reading Parquet or Arrow data")


class ArrowColumn:
    """`arrays` yields the column's Arrow arrays in order. It is told how many rows are wanted at a time."""

    def __init__(self, length: int, arrays: Callable[[int], Iterable[Any]]) -> None:
        self._length, self._arrays = length, arrays

    def __len__(self) -> int:
        return self._length

    def values(self) -> Sequence[Any]:
        return [cell for array in self._arrays(_ROWS_AT_ONCE) for cell in _cells(array)]

    def blocks(self, rows: int) -> Iterator[Block]:
        for array in self._arrays(rows):
            for start in range(0, len(array), rows):
                yield _block(array.slice(start, rows))


def in_memory(data: Any) -> ArrowColumn:
    """The column of an Arrow array, which may be chunked."""
    return ArrowColumn(len(data), lambda _: getattr(data, "chunks", [data]))


def _cells(array: Any) -> Iterable[Any]:
    types = library().types
    if types.is_dictionary(array.type) and types.is_floating(array.type.value_type):
        array = array.dictionary_decode()
    # Python's floats would spell a float32 0.1 as 0.10000000149011612.
    return array.to_numpy(zero_copy_only=False) if types.is_floating(array.type) else array.to_pylist()


def _block(array: Any) -> Block:
    if isinstance(array, library().FixedShapeTensorArray) and len(array.type.shape) == 1:
        array = array.storage
    if not _holds_lists_of_numbers(array.type):
        return vector_cells.block(array.to_pylist())
    lengths = array.value_lengths().fill_null(0).to_numpy()
    return Block(lengths, vector_cells.as_float32(array.flatten().to_numpy(zero_copy_only=False)))


def _holds_lists_of_numbers(kind: Any) -> bool:
    types = library().types
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return is_list and (types.is_floating(kind.value_type) or types.is_integer(kind.value_type))
