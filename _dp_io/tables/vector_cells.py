"""The numbers in a cell that holds a vector, as a list, an array or text."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

_BRACKETS = ("[]", "()", "{}")  # the last is PostgreSQL's
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # as `list(array)` prints its elements
_ABBREVIATED = re.compile(r"[\d.],?\s+\.\.\.,?\s+-?\d")
_NOTHING = np.empty(0, np.float32)


class Block(NamedTuple):
    """Consecutive rows' vectors, end to end. A row without a vector has length 0, and a null is NaN."""

    lengths: np.ndarray
    values: np.ndarray  # float32


class AbbreviatedError(ValueError):
    """A vector was printed with "..." in place of most of its values."""


def block(cells: Iterable[Any]) -> Block:
    vectors = [_vector(cell) for cell in cells]
    return Block(
        np.array([len(vector) for vector in vectors], np.int64), np.concatenate([_NOTHING, *vectors])
    )


def is_real(dtype: np.dtype) -> bool:
    return bool(np.can_cast(dtype, np.float64, "same_kind"))


def as_float32(values: np.ndarray) -> np.ndarray:
    """A copy, in which a masked value is NaN and one that is too large is infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.ma.filled(values.astype(np.float32, order="C"), np.nan))


def _vector(cell: Any) -> np.ndarray:
    if isinstance(cell, bytes):
        cell = cell.decode("utf-8", "replace")
    if isinstance(cell, str):
        cell = _elements(cell.strip())
    try:
        values = np.asanyarray(cell)
        if values.ndim == 1 and values.dtype.kind in "OU":  # numbers as text, or with nulls among them
            values = np.array(cell if isinstance(cell, list) else values, np.float64)
    except (TypeError, ValueError, OverflowError):
        return _NOTHING
    return as_float32(values) if values.ndim == 1 and is_real(values.dtype) else _NOTHING


def _elements(text: str) -> list[str]:
    if text[:1] + text[-1:] not in _BRACKETS:
        return []
    inside = _NUMPY_SCALAR.sub(r"\1", text[1:-1])
    if "..." in inside and _ABBREVIATED.search(inside):
        raise AbbreviatedError
    return inside.rstrip().removesuffix(",").split(",") if "," in inside else inside.split()
