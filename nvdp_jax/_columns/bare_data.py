"""Texts, vectors and labels that come as lists or arrays, without the names that a table gives them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from _dp_io.tables import cell_text, reading
from nvdp_jax._columns import label_columns
from nvdp_jax._columns.label_columns import Column

Data = reading.Data | Sequence[Any]  # a table, or the rows' texts, pairs of texts, paths of clips or vectors
Labels = Any  # a list or array with a label for each row, or a mapping from names to these


def is_bare(data: Data) -> bool:
    """Whether `data` holds values alone. A list of mappings is a table's rows, and is not bare."""
    if isinstance(data, Sequence) and not isinstance(data, str):
        return bool(data) and not any(isinstance(row, Mapping) for row in data)
    return hasattr(data, "__array__") and not hasattr(data, "columns")


def is_array_file(data: Data) -> bool:
    """Such a file has no name for its vectors, so it is read as a table whose one column is "vector"."""
    return isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".npy"


def holds_pairs(data: Data) -> bool:
    """Whether bare texts are pairs. A mix is refused, or one row could decide how all the others are read."""
    rows = _rows(data)
    pair = next((index for index, row in enumerate(rows) if _is_pair(row)), None)
    single = next((index for index, row in enumerate(rows) if cell_text.text(row)), None)
    if pair is not None and single is not None:
        raise ValueError(
            f"row {pair} of the data is a pair of texts, but row {single} is one text (counting from 0); "
            "give all pairs or all single texts"
        )
    return pair is not None


def _rows(data: Data) -> list[Any]:
    return reading.read({"rows": data}).values("rows", option="--text-column")


def _is_pair(row: Any) -> bool:
    if isinstance(row, np.ndarray):
        return row.shape == (2,)
    return isinstance(row, tuple | list) and len(row) == 2


def label_column(labels: Labels, column: Column | None) -> Column:
    """The name that `labels` go by in a table."""
    if isinstance(labels, Mapping):
        column = label_columns.named(list(labels))
    return column or "label"


def table(
    data: Data,
    columns: Sequence[str],
    labels: Labels = None,
    column: Column | None = None,
    *,
    quoting: str | None = None,
) -> reading.Table:
    """Reads `data`. Bare data is named as `columns`, and `labels` as `column` or by their own keys."""
    if labels is not None and is_array_file(data):
        data = reading.read(data).values("vector", option="--vector-column")
    if not is_bare(data):
        if labels is not None:
            raise ValueError("labels= goes with an array or a list of texts; name a table's label_column")
        return reading.read(data, quoting=quoting, columns=[columns])
    by_name = _inputs(data, columns)
    if labels is not None:
        by_name |= label_table(labels, column)
    return reading.read(by_name, quoting=quoting)


def label_table(labels: Labels, column: Column | None) -> dict[str, Any]:
    if isinstance(labels, Mapping):
        return dict(labels)
    if isinstance(column, tuple):
        raise ValueError(f"give labels as a mapping with the keys {list(column)}")
    if isinstance(labels, str) or np.ndim(labels) != 1:
        raise ValueError("labels must be a list or a 1-D array, with one label for each row")
    return {column or "label": labels}


def _inputs(data: Any, columns: Sequence[str]) -> dict[str, Any]:
    if len(columns) == 1:
        return {columns[0]: data}
    if isinstance(columns, str) or len(columns) > 2:
        raise ValueError(f"give a list of one text column, or two for pairs; got {columns!r}")
    pairs = [tuple(row) if _is_pair(row) else None for row in _rows(data)]
    if not any(pairs):
        raise ValueError(
            f"the model reads pairs of texts; give a list of pairs, or a table of {list(columns)}"
        )
    return {name: [pair and pair[place] for pair in pairs] for place, name in enumerate(columns)}
