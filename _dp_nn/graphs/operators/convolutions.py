"""Convolutions and pools, on arrays of the shape (batch, *space, channels). A kernel is as in ONNX."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _dp_nn.graphs.element_types import wide
from _dp_nn.graphs.operators import registry
from _dp_nn.graphs.operators.registry import Array, Call, Layout

operator = functools.partial(registry.operator, layout=Layout.CHANNELS_LAST)

Lengths = Sequence[int]
_PADDINGS = {"auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]}


class _Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int  # how far `ceil_mode` lets the last window pass the padding
    starts: np.ndarray  # in the padded axis

    @property
    def padding(self) -> tuple[int, int]:
        return self.before, self.after + self.overhang


def _windows(
    x: Array,
    kernel_shape: Lengths,
    strides: Lengths | None,
    dilations: Lengths | None,
    pads: Lengths | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[_Window]:
    windows = []
    for axis, (length, size) in enumerate(zip(x.shape[1:-1], kernel_shape, strict=True)):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        reach = (size - 1) * dilation + 1
        before, after = pads[axis :: len(kernel_shape)] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (length - 1) // stride * stride + reach - length)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = before + length + after - reach
        last = room // stride * stride
        if ceil_mode and last < room and last + stride < before + length:
            last += stride
        if last < 0:
            raise ValueError(f"its window of {reach} is longer than an axis of {length}")
        starts = np.arange(0, last + 1, stride)
        windows.append(_Window(size, stride, dilation, before, after, max(0, last - room), starts))
    return windows


def _window_sums(x: Array, windows: list[_Window]) -> Array:
    return jax.lax.reduce_window(
        x,
        np.zeros((), x.dtype),
        jax.lax.add,
        window_dimensions=[1, *(window.size for window in windows), 1],
        window_strides=[1, *(window.stride for window in windows), 1],
        padding=[(0, 0), *(window.padding for window in windows), (0, 0)],
        window_dilation=[1, *(window.dilation for window in windows), 1],
    )


@operator("Conv", modes=_PADDINGS)
def convolution(
    _: Call,
    x: Array,
    kernel: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Lengths | None = None,
    group: int = 1,
    kernel_shape: Lengths | None = None,
    pads: Lengths | None = None,
    strides: Lengths | None = None,
) -> Array:
    windows = _windows(x, kernel.shape[2:], strides, dilations, pads, auto_pad)
    last, space = x.ndim - 1, range(1, x.ndim - 1)
    images, weights = (0, last, *space), tuple(range(x.ndim))
    y = jax.lax.conv_general_dilated(
        x,
        kernel,
        dimension_numbers=jax.lax.ConvDimensionNumbers(images, weights, images),
        window_strides=[window.stride for window in windows],
        padding=[window.padding for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        feature_group_count=group,
    )
    return y if bias is None else y + jax.lax.broadcast_in_dim(bias, y.shape, (last,))


@operator("MaxPool", modes=_PADDINGS)
def max_pool(
    _: Call,
    x: Array,
    *,
    kernel_shape: Lengths,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Lengths | None = None,
    pads: Lengths | None = None,
    storage_order: int = 0,
    strides: Lengths | None = None,
) -> Array:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min
    # It compares shifted copies. The gradient of `reduce_window` is slow on a CPU, and lacks dilations.
    x = jnp.pad(x, [(0, 0), *(window.padding for window in windows), (0, 0)], constant_values=lowest)
    for axis, window in reversed(list(enumerate(windows, start=1))):
        offsets = range(0, window.size * window.dilation, window.dilation)
        copies = [jax.lax.slice_in_dim(x, i, i + window.starts[-1] + 1, window.stride, axis) for i in offsets]
        x = functools.reduce(lambda best, new: jnp.where((new > best) | jnp.isnan(new), new, best), copies)
    return x


@operator("AveragePool", modes=_PADDINGS)
def average_pool(
    _: Call,
    x: Array,
    *,
    kernel_shape: Lengths,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Lengths | None = None,
    pads: Lengths | None = None,
    strides: Lengths | None = None,
) -> Array:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    # PyTorch and ONNX Runtime never count the overhang. ONNX's own test of dilated windows does.
    if count_include_pad and any(window.overhang and window.dilation > 1 for window in windows):
        raise ValueError("runtimes disagree on count_include_pad with both ceil_mode and dilations")
    counts = np.ones(())
    for length, window in zip(x.shape[1:-1], windows, strict=True):
        taps = window.starts[:, None] + window.dilation * np.arange(window.size) - window.before
        counted = taps < length + window.after if count_include_pad else (taps >= 0) & (taps < length)
        counts = np.multiply.outer(counts, counted.sum(axis=1))
    sums = _window_sums(wide(x), windows)
    return (sums / np.maximum(counts, 1).astype(sums.dtype)[None, ..., None]).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(_: Call, x: Array) -> Array:
    return x.mean(axis=tuple(range(1, x.ndim - 1)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(_: Call, x: Array) -> Array:
    return x.max(axis=tuple(range(1, x.ndim - 1)), keepdims=True)
