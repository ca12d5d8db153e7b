"""Operators that read or write chosen elements."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from _dp_nn.graphs.operators.registry import Array, Call, operator, require_modest

Integers = Sequence[int]
_SCATTERS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@operator("Slice", static=[1, 2, 3, 4])
def sliced(
    _: Call,
    x: Array,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Array:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        length = x.shape[axis]
        # Unlike Python, ONNX moves a start before the axis to its first element even when stepping back.
        kept = range(length)[max(start, -length) : end : step]
        index[axis] = slice(kept[0], kept.stop if kept.stop >= 0 else None, step) if kept else slice(0)
    return x[tuple(index)]


@operator("Gather")
def gather(call: Call, x: Array, indices: Array, *, axis: int = 0) -> Array:
    require_modest(call, [indices.size, x.size // max(1, x.shape[axis])])
    return call.xp.take(x, indices, axis=axis)


def _elements(indices: Array, axis: int) -> tuple[Array, ...]:
    """An index that takes `indices` along one axis, and each element's own position along the others."""
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _rows(call: Call, indices: Array) -> tuple[Array, ...]:
    """An index from coordinates that lie along the last axis."""
    if indices.shape[-1] == 0:
        raise ValueError("its indices have no coordinates")
    return tuple(call.xp.moveaxis(indices, -1, 0))


@operator("GatherElements")
def gather_elements(_: Call, x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_elements(indices, axis)]


@operator("GatherND")
def gather_rows(call: Call, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return x[*np.indices(indices.shape[:-1], sparse=True)[:batch_dims], *_rows(call, indices)]


def _scattered(call: Call, x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if call.xp is jnp:
        return getattr(x.at[index], _SCATTERS[reduction])(updates)
    x = x.copy()
    if reduction == "none":
        x[index] = updates
    else:
        {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(
            x, index, updates
        )
    return x


@operator("ScatterElements", modes={"reduction": _SCATTERS})
def scatter_elements(
    call: Call, x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scattered(call, x, _elements(indices, axis), updates, reduction)


@operator("ScatterND", modes={"reduction": _SCATTERS})
def scatter_rows(call: Call, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scattered(call, x, _rows(call, indices), updates, reduction)


@operator("Trilu", static=[1])
def triangle(call: Call, x: Array, diagonal: Array = 0, *, upper: int = 1) -> Array:
    return (call.xp.triu if upper else call.xp.tril)(x, np.asarray(diagonal).item())
