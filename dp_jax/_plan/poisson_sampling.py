"""Secret Poisson samples of records, laid out in a fixed number of slots."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy import special

from _dp_io import checks
from _dp_io.record_ids import canonical
from dp_jax._random.host import HostRandom

PyTree = Any

_OVERFLOW = 1e-6  # the chance that any draw of a run needs more slots than usual


def poisson(random: HostRandom, size: int, rate: float) -> np.ndarray:
    """Each of `range(size)` independently with chance `rate`, found by drawing the gaps between them."""
    if rate == 1:
        return np.arange(size)
    chosen, last = [], -1.0
    while last < size:
        gaps = np.floor(random.log_uniform((math.ceil(size * rate) + 16,)) / math.log1p(-rate)) + 1
        chosen.append(last + np.cumsum(gaps))
        last = chosen[-1][-1]
    places = np.concatenate(chosen)
    return places[places < size].astype(np.int64)


def usual_slots(size: int, rate: float, steps: int) -> int:
    """A batch size that the largest Poisson sample of a run exceeds only with chance `_OVERFLOW`."""
    mean = size * rate
    counts = np.arange(math.ceil(mean), min(size, math.ceil(mean + 12 * math.sqrt(mean) + 50)) + 1)
    return int(counts[np.argmax(special.bdtrc(counts, size, rate) <= _OVERFLOW / steps)])


class DataSource:
    """Arrays with one leading axis, in any pytree; or a source with a length that gives a row by index."""

    def __init__(self, data: PyTree) -> None:
        leaves = jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list))
        if any(isinstance(leaf, list) for leaf in leaves):
            raise ValueError("a list could hold rows or columns; give arrays, alone or in a tuple or dict")
        self._is_source = len(leaves) == 1 and leaves[0] is data and not hasattr(data, "dtype")
        if self._is_source and hasattr(data, "__getitem__") and hasattr(data, "__len__"):
            self._data, lengths = data, {(len(data),)}
        else:
            self._data, lengths = jax.tree.map(np.asarray, data), {np.shape(leaf)[:1] for leaf in leaves}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise ValueError(
                "data must be arrays with one leading axis of rows, or a source with len() and indexing; "
                "a loader or iterator has already chosen its batches, which are not Poisson samples"
            )
        (self.count,) = lengths.pop()

    def take(self, index: np.ndarray) -> PyTree:
        """The rows at `index`, whose axes lead. Where it is -1, they are zeros."""
        present = index >= 0
        if self._is_source:
            # An empty draw reads the first row, only for its shapes.
            read = [self._data[row] for row in index[present].tolist() or [0]]
            found = jax.tree.map(lambda *cells: np.stack(cells)[: present.sum()], *read)
        else:
            found = jax.tree.map(lambda leaf: leaf[index[present]], self._data)

        def pad(rows: np.ndarray) -> np.ndarray:
            padded = np.zeros((*index.shape, *rows.shape[1:]), rows.dtype)
            padded[present] = rows
            return padded

        return jax.tree.map(pad, found)


class People:
    """Which rows belong to each person."""

    def __init__(self, ids: Sequence[Any] | np.ndarray, rows: int, max_rows: int) -> None:
        self._max_rows = checks.integer("max_rows", max_rows)
        # Arrays of mixed objects sort wrongly, which would split a person into several records.
        names = np.asarray(ids, object)
        if names.shape != (rows,):
            raise ValueError(f"people needs one integer or string for each of the {rows} rows")
        if not any(all(isinstance(name, kind) for name in names) for kind in (numbers.Integral, str, bytes)):
            raise ValueError("people must be all integers or all strings, with none missing")
        if not isinstance(names[0], numbers.Integral):
            names = np.array([canonical(os.fsdecode(name)) for name in names], object)
        _, person, self._sizes = np.unique(names, return_inverse=True, return_counts=True)
        self._rows, self._starts = np.argsort(person), np.cumsum(self._sizes) - self._sizes
        self.count = len(self._sizes)

    def rows_of(self, chosen: np.ndarray, random: HostRandom) -> np.ndarray:
        """[people, max_rows]: a random choice of each one's rows, padded with -1."""
        found = np.full((len(chosen), self._max_rows), -1)
        for own, start, size in zip(found, self._starts[chosen], self._sizes[chosen], strict=True):
            order = random.permutation(size)[: self._max_rows] if size > self._max_rows else np.arange(size)
            own[: len(order)] = self._rows[start + order]
        return found
