"""Operators that sum or compare along axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from _dp_nn.graphs.element_types import wide
from _dp_nn.graphs.operators import elementwise
from _dp_nn.graphs.operators.registry import Array, Call, operator


def l1_norm(call: Call, /, x: Array, **along: Any) -> Array:
    return elementwise.absolute(call, x).sum(**along)


def l2_norm(call: Call, /, x: Array, **along: Any) -> Array:
    """Its gradient at 0 is 0, as in PyTorch."""
    squares = (x * x).sum(**along)
    return call.xp.where(squares == 0, 0, call.xp.sqrt(call.xp.where(squares == 0, 1, squares)))


def _log_sum_exp(call: Call, /, x: Array, **along: Any) -> Array:
    return (scipy.special if call.xp is np else jax.nn).logsumexp(x, **along)


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == np.bool_ else (-np.inf, np.inf)


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceL1": l1_norm,
    "ReduceL2": l2_norm,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda _, x, **along: x.max(**along, initial=None if x.size else _extremes(x.dtype)[0]),
    "ReduceMean": lambda _, x, **along: x.mean(**along),
    "ReduceMin": lambda _, x, **along: x.min(**along, initial=None if x.size else _extremes(x.dtype)[1]),
    "ReduceProd": lambda _, x, **along: x.prod(**along),
    "ReduceSum": lambda _, x, **along: x.sum(**along),
    "ReduceSumSquare": lambda _, x, **along: (x * x).sum(**along),
}


def _reduce(
    reduction: Callable[..., Array],
    call: Call,
    x: Array,
    axes: Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    axes = axes or (() if noop_with_empty_axes else range(x.ndim))
    return reduction(call, wide(x), axis=tuple(axes), keepdims=bool(keepdims)).astype(x.dtype)


def _position(
    function: str, call: Call, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    find = functools.partial(getattr(call.xp, function), axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - find(call.xp.flip(x, axis)) if select_last_index else find(x)


for _name, _reduction in _REDUCTIONS.items():
    operator(_name, static=[1])(functools.partial(_reduce, _reduction))
operator("ArgMax")(functools.partial(_position, "argmax"))
operator("ArgMin")(functools.partial(_position, "argmin"))


@operator("CumSum", static=[1])
def cumulative_sum(call: Call, x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
    axis = np.asarray(axis).item()
    sums = call.xp.cumulative_sum(
        call.xp.flip(x, axis) if reverse else x, axis=axis, dtype=x.dtype, include_initial=bool(exclusive)
    )
    sums = call.xp.split(sums, [x.shape[axis]], axis)[0]
    return call.xp.flip(sums, axis) if reverse else sums
