"""Convolutions in the forms that XLA runs quickly inside a loop on a CPU.

XLA chooses a good layout itself only outside loops, and is up to seven times slower on the rest.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dp_jax._gradients.convolutions import winograd

Options = dict[str, Any]  # the parameters of `conv_general_dilated`, but for the layout and the batch groups

_MOST_PLACES = 25  # each output place costs a copy of the input


def convolve(
    lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, batch_group_count: int, **options: Any
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, computed on NHWC inputs and an HWIO kernel, with no batch groups."""
    kernel = _spatial_first(rhs, dimension_numbers)

    def on_channels_last(x: jax.Array) -> jax.Array:
        if batch_group_count == 1:
            return _convolve(x, kernel, options)
        # This is the kernel gradient of a grouped convolution. Its groups become feature groups.
        groups = x.reshape(batch_group_count, -1, *x.shape[1:])
        x = jnp.moveaxis(groups, 0, -2).reshape(*groups.shape[1:-1], -1)
        return _convolve(x, kernel, options | {"feature_group_count": batch_group_count})

    return _with_channels_last(on_channels_last, lhs, dimension_numbers)


def prepare(rhs: jax.Array, *, dimension_numbers: Any, **options: Any) -> jax.Array:
    """What `convolve_prepared` takes in place of a kernel. It pays if many examples share the kernel."""
    kernel = _spatial_first(rhs, dimension_numbers)
    return winograd.transformed(kernel) if winograd.suits(kernel, options) else kernel


def convolve_prepared(
    lhs: jax.Array, prepared: jax.Array, *, dimension_numbers: Any, **options: Any
) -> jax.Array:
    def on_channels_last(x: jax.Array) -> jax.Array:
        if prepared.ndim == x.ndim:
            return _convolve(x, prepared, options)
        x, rest = _cropped(x, options)
        return winograd.convolve(x, prepared, rest["padding"], options["precision"])

    return _with_channels_last(on_channels_last, lhs, dimension_numbers)


def _spatial_first(kernel: jax.Array, dimension_numbers: Any) -> jax.Array:
    outputs, inputs, *spatial = dimension_numbers.rhs_spec
    if math.prod(kernel.shape[axis] for axis in spatial) > 1:
        return kernel.transpose(*spatial, inputs, outputs)
    matrix = kernel.squeeze(spatial)  # XLA folds a transpose into a product only if it is that of a matrix
    return jnp.expand_dims(matrix if inputs < outputs else matrix.T, range(len(spatial)))


def _with_channels_last(fn: Callable[[jax.Array], jax.Array], x: jax.Array, numbers: Any) -> jax.Array:
    batch, features, *spatial = numbers.lhs_spec
    y = fn(x.transpose(batch, *spatial, features))
    return jnp.moveaxis(y, (0, x.ndim - 1, *range(1, x.ndim - 1)), numbers.out_spec)


def _cropped(x: jax.Array, options: Options) -> tuple[jax.Array, Options]:
    """The same convolution without negative padding, with which XLA on a CPU can read the next example."""
    padding, gaps = list(options["padding"]), list(options["lhs_dilation"])
    for axis, ends in enumerate(options["padding"]):
        if min(ends) < 0:
            margins = [(0, 0, 0)] * x.ndim
            margins[axis + 1] = (max(ends[0], 0), max(ends[1], 0), gaps[axis] - 1)
            x = jax.lax.pad(x, jnp.zeros((), x.dtype), margins)
            x = x[*[np.s_[:]] * (axis + 1), max(-ends[0], 0) : min(ends[1], 0) or None]
            padding[axis], gaps[axis] = (0, 0), 1
    return x, options | {"padding": tuple(padding), "lhs_dilation": tuple(gaps)}


def _convolve(x: jax.Array, kernel: jax.Array, options: Options) -> jax.Array:
    output = jax.eval_shape(lambda x, kernel: _by_xla(x, kernel, options), x, kernel)
    x, options = _cropped(x, options)
    places, taps = math.prod(output.shape[1:-1]), math.prod(kernel.shape[:-2])
    is_grouped = options["feature_group_count"] > 1
    is_depthwise = is_grouped and len(x) == 1  # if this is a kernel's gradient
    if not is_depthwise and 0 < places <= min(_MOST_PLACES, taps - 1):
        return _by_patches(x, kernel, output, options)
    dilated = [axis for axis, gap in enumerate(options["lhs_dilation"]) if gap > 1]
    if dilated and output.size and {*options["window_strides"], *options["rhs_dilation"]} == {1}:
        return _by_phases(x, kernel, dilated[0], output, options)
    if not is_grouped and taps == 1:
        pixels = _padded(x, options)[:, *(np.s_[::stride] for stride in options["window_strides"])]
        return _product(pixels, kernel.reshape(kernel.shape[-2:]), output, options)
    return _by_xla(x, kernel, options)


def _by_xla(x: jax.Array, kernel: jax.Array, options: Options) -> jax.Array:
    last, spatial = x.ndim - 1, range(1, x.ndim - 1)
    images, weights = (0, last, *spatial), (last, last - 1, *range(last - 1))
    if options["feature_group_count"] > 1 and kernel.shape[-2] == 1:  # depthwise is far faster as HWOI
        kernel, weights = kernel.mT, (last - 1, last, *range(last - 1))
    numbers = jax.lax.ConvDimensionNumbers(images, weights, images)
    return jax.lax.conv_general_dilated(x, kernel, dimension_numbers=numbers, **options)


def _product(a: jax.Array, b: jax.Array, output: Any, options: Options) -> jax.Array:
    return jnp.matmul(a, b, precision=options["precision"], preferred_element_type=output.dtype)


def _padded(x: jax.Array, options: Options, first_axis: int = 1) -> jax.Array:
    """`x` with the zeros around and between its pixels written out."""
    margins = [(0, 0, 0)] * x.ndim
    for axis, (ends, gap) in enumerate(zip(options["padding"], options["lhs_dilation"], strict=True)):
        margins[first_axis + axis] = (*ends, gap - 1)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), margins)


def _by_patches(x: jax.Array, kernel: jax.Array, output: Any, options: Options) -> jax.Array:
    """A matrix product for each output place and group. It suits the large window of a kernel's gradient."""
    padded = _padded(jnp.moveaxis(x, 0, -1), options, first_axis=0)
    groups, steps = options["feature_group_count"], (*options["rhs_dilation"], 1, 1)
    weights = kernel.reshape(-1, groups, kernel.shape[-1] // groups).transpose(1, 2, 0)
    spans = (np.array([*kernel.shape[:-2], x.shape[-1], len(x)]) - 1) * steps + 1
    starts = np.array([*np.ndindex(output.shape[1:-1])]) * options["window_strides"]

    def at_place(start: jax.Array) -> jax.Array:
        patch = jax.lax.dynamic_slice(padded, jnp.pad(start, (0, 2)), spans)[
            tuple(np.s_[::step] for step in steps)
        ]
        by_group = jnp.moveaxis(patch.reshape(-1, groups, kernel.shape[-2], len(x)), 1, 0)
        return _product(weights, by_group.reshape(groups, -1, len(x)), output, options)

    return jnp.moveaxis(jax.lax.map(at_place, starts), -1, 0).reshape(output.shape)


def _by_phases(x: jax.Array, kernel: jax.Array, axis: int, output: Any, options: Options) -> jax.Array:
    """Skips the zeros between pixels along a spatial axis, which a strided convolution's gradient has.

    With a pixel at every `gap`-th place, every `gap`-th output meets pixels with the same few of the kernel's
    taps. So each such phase of the output is a smaller convolution, with no zeros in it.
    """
    gap, (before, _) = options["lhs_dilation"][axis], options["padding"][axis]
    length, pixels = output.shape[axis + 1], x.shape[axis + 1]
    count = -(-length // gap)
    shape = (*output.shape[: axis + 1], count, *output.shape[axis + 2 :])

    def changed(name: str, value: Any) -> Options:
        return {name: (*options[name][:axis], value, *options[name][axis + 1 :])}

    def phase(index: int) -> jax.Array:
        first = (before - index) % gap
        if first >= kernel.shape[axis]:
            return jnp.zeros_like(x, output.dtype, shape)
        taps = jax.lax.slice_in_dim(kernel, first, None, gap, axis)
        low = (before - index - first) // gap
        ends = (low, count + taps.shape[axis] - 1 - pixels - low)
        return _convolve(x, taps, options | changed("padding", ends) | changed("lhs_dilation", 1))

    woven = jnp.stack([phase(index) for index in range(gap)], axis + 2)
    woven = woven.reshape(*shape[: axis + 1], count * gap, *shape[axis + 2 :])
    return jax.lax.slice_in_dim(woven, 0, length, axis=axis + 1)
