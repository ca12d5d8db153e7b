"""Normalisation layers and the softmax. Statistics are computed in float32 or wider."""

import jax
import numpy as np

from _dp_nn import layers
from _dp_nn.graphs.element_types import wide
from _dp_nn.graphs.operators import reductions
from _dp_nn.graphs.operators.registry import Array, Call, Layout, operator

Axes = tuple[int, ...]


def _axes_from(axis: int, x: Array) -> Axes:
    return tuple(range(range(x.ndim)[axis], x.ndim))


def _by_channel(values: Array, like: Array) -> Array:
    return values.reshape(1, -1, *[1] * (like.ndim - 2))


def _along_last(values: Array, like: Array) -> Array:
    return values.reshape(*[1] * (like.ndim - 1), -1)


def _is_along_rows(call: Call, x: Array, axes: Axes) -> bool:
    """Whether the quicker forms of `layers` apply, which work along the last axis of a JAX array."""
    return call.xp is not np and x.size > 0 and axes in ((-1,), (x.ndim - 1,))


def _standardised(call: Call, x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """With the mean and the variance."""
    mean = wide(x).mean(axis=axes, keepdims=True)
    centred = x - mean
    variance = (centred**2).mean(axis=axes, keepdims=True)
    return (centred / call.xp.sqrt(variance + epsilon)).astype(x.dtype), mean, variance


@operator("BatchNormalization", outputs=3, layout=Layout.CHANNELS_LAST)
def batch_norm(
    call: Call,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    if not training_mode and call.outputs == 1:  # before opset 14, further outputs meant training
        gain = scale / call.xp.sqrt(wide(variance) + epsilon)
        return (((x - _along_last(mean, x)) * _along_last(gain, x) + _along_last(bias, x)).astype(x.dtype),)
    y, *statistics = _standardised(call, x, tuple(range(x.ndim - 1)), epsilon)
    running = [
        (momentum * old + (1 - momentum) * new.ravel()).astype(old.dtype)
        for old, new in zip((mean, variance), statistics, strict=True)
    ]
    return (y * _along_last(scale, x) + _along_last(bias, x)).astype(x.dtype), *running


@operator("InstanceNormalization")
def instance_norm(call: Call, x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y, _, _ = _standardised(call, x, _axes_from(2, x), epsilon)
    return y * _by_channel(scale, x) + _by_channel(bias, x)


@operator("GroupNormalization")
def group_norm(
    call: Call,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    y, _, _ = _standardised(call, x.reshape(len(x), num_groups, -1), (2,), epsilon)
    y = y.reshape(len(x), len(scale), -1)  # before opset 21 there is one scale for a group, not a channel
    return (y * _by_channel(scale, y) + _by_channel(bias, y)).reshape(x.shape)


@operator("LayerNormalization", outputs=3)
def layer_norm(
    call: Call,
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    bias = np.zeros(scale.shape, scale.dtype) if bias is None else bias
    if (
        call.outputs == 1
        and _is_along_rows(call, x, _axes_from(axis, x))
        and scale.shape == bias.shape == x.shape[-1:]
    ):
        return (layers.layer_norm(wide(x), scale, bias, epsilon).astype(x.dtype),)
    y, mean, variance = _standardised(call, x, _axes_from(axis, x), epsilon)
    return y * scale + bias, mean, 1 / call.xp.sqrt(variance + epsilon)


@operator("RMSNormalization")
def rms_norm(
    call: Call, x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    mean_square = (wide(x) ** 2).mean(axis=_axes_from(axis, x), keepdims=True)
    return (x / call.xp.sqrt(mean_square + epsilon)).astype(scale.dtype) * scale


@operator("LpNormalization", modes={"p": [1, 2]})
def lp_norm(call: Call, x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = reductions.l1_norm if p == 1 else reductions.l2_norm
    length = norm(call, wide(x), axis=(axis,), keepdims=True)
    return (x / call.xp.where(length == 0, 1, length)).astype(x.dtype)


@operator("LRN")
def local_response_norm(
    call: Call, x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    squares = call.xp.pad(wide(x) ** 2, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)


def _softmax_axes(call: Call, x: Array, axis: int | None) -> Axes:
    """Before opset 13, a softmax covers all axes from `axis` on."""
    if axis is None:
        axis = 1 if call.opset < 13 else -1
    return _axes_from(axis, x) if call.opset < 13 else (axis,)


def _shifted(call: Call, x: Array, axes: Axes) -> Array:
    """The scores less their maximum."""
    peak = x.max(axis=axes, keepdims=True)
    return wide(x) - (peak if call.xp is np else jax.lax.stop_gradient(peak))


@operator("Softmax")
def softmax(call: Call, x: Array, *, axis: int | None = None) -> Array:
    axes = _softmax_axes(call, x, axis)
    if _is_along_rows(call, x, axes):
        return layers.softmax(wide(x).reshape(-1, x.shape[-1])).reshape(x.shape).astype(x.dtype)
    weights = call.xp.exp(_shifted(call, x, axes))
    return (weights / weights.sum(axis=axes, keepdims=True)).astype(x.dtype)


@operator("LogSoftmax")
def log_softmax(call: Call, x: Array, *, axis: int | None = None) -> Array:
    axes = _softmax_axes(call, x, axis)
    shifted = _shifted(call, x, axes)
    # Summing without the largest term, which is 1, keeps a log-probability near 0 from rounding to 0.
    is_peak = shifted == 0
    terms = call.xp.where(is_peak, call.xp.expm1(shifted), call.xp.exp(shifted))
    ties = (is_peak.sum(axis=axes, keepdims=True) - 1).astype(shifted.dtype)
    return (shifted - call.xp.log1p(terms.sum(axis=axes, keepdims=True) + ties)).astype(x.dtype)
