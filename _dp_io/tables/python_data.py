"""Tables that a program holds by column: data frames, Arrow tables, arrays and mappings of columns."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from _dp_io import extras
from _dp_io.tables import arrow_columns, columns, vector_cells
from _dp_io.tables.columns import Column, Columns, Listed, Matrix


def columns_of(data: Any) -> Columns | None:
    """None if `data` is of none of these kinds."""
    if isinstance(data, Mapping):
        return _of_mapping(data)
    if _is_arrow(data) and hasattr(data, "column_names"):
        return Columns(data.column_names, len(data), lambda index: _column(data.column(index)))
    if _is_frame_or_series(data) and hasattr(data, "columns"):
        return _of_frame(data)
    if hasattr(data, "__array__") and getattr(data, "ndim", 0) > 1:
        array = np.asanyarray(data)
        return columns.of_matrix(lambda: array, "the data")
    return None


def _of_mapping(data: Mapping[Any, Any]) -> Columns:
    names = [str(name) for name in data]
    for name, cells in data.items():
        single = isinstance(cells, str | bytes) or getattr(cells, "ndim", 1) == 0
        if single or isinstance(cells, Mapping | Set) or not isinstance(cells, Iterable):
            raise ValueError(
                f"column {name!r} of the data should be a list or an array with a cell for each row, "
                f"as in {{'text': ['a fine film']}}; got a {type(cells).__name__}"
            )
    found = [_column(cells) for cells in data.values()]
    for name, column in zip(names, found, strict=True):
        if len(column) != len(found[0]):
            raise ValueError(
                f"the data's columns differ in length: {names[0]!r} has {len(found[0])} rows, "
                f"but {name!r} has {len(column)}"
            )
    return Columns(names, len(found[0]) if found else 0, found.__getitem__)


def _of_frame(data: Any) -> Columns:
    narwhals = _narwhals()
    try:
        frame = narwhals.from_native(data, eager_only=True)
    except narwhals.exceptions.DuplicateError:
        raise ValueError("the data has several columns of one name; rename or drop them") from None
    except TypeError:
        raise ValueError(
            f"cannot read a {type(data).__name__}; make it a pandas or polars DataFrame"
        ) from None
    names = frame.columns
    return Columns([*map(str, names)], len(frame), lambda index: _of_series(frame.get_column(names[index])))


def _column(cells: Any) -> Column:
    if _is_arrow(cells):
        return arrow_columns.in_memory(cells)
    if _is_frame_or_series(cells) and not hasattr(cells, "columns"):
        return _of_series(_narwhals().from_native(cells, series_only=True))
    # As NumPy's, a pandas array of integers would become floats if one of them were missing.
    if not hasattr(cells, "__array__") or (hasattr(cells, "isna") and cells.ndim == 1):
        return Listed(list(cells))
    array = np.asanyarray(cells)
    if array.ndim == 2 and vector_cells.is_real(array.dtype):
        return Matrix(lambda: array)
    is_bfloat16 = array.dtype.name == "bfloat16"  # its scalars are not among Python's numbers
    return Listed(list(array.astype(np.float32) if is_bfloat16 else array))


def _of_series(series: Any) -> Column:
    """Only typed lists go through Arrow, which would give a column of objects one type for all its rows."""
    narwhals = _narwhals()
    if series.dtype in (narwhals.List, narwhals.Array):
        return arrow_columns.in_memory(series.to_arrow())
    # Python's floats would spell a float32 0.1 as 0.10000000149011612.
    return Listed(list(series.to_numpy()) if series.dtype == narwhals.Float32 else series.to_list())


def _is_arrow(data: Any) -> bool:
    return type(data).__module__.startswith("pyarrow.")


def _is_frame_or_series(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") or hasattr(data, "iloc")


def _narwhals() -> Any:
    return extras.load("narwhals.stable.v2", extra="dataframes", needed_for="reading a data frame")
