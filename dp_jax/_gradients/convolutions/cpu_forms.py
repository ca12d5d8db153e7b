"""Convolutions in the forms that XLA runs quickly inside a loop on a CPU.

XLA chooses a good layout itself only outside loops, and is up to seven times slower on the rest.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MOST_PLACES = 25  # each output place costs a copy of the input


def convolve(
    lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, batch_group_count: int, **options: Any
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, computed on NHWC inputs and an HWIO kernel, with no batch groups."""
    (lhs_batch, lhs_features, *lhs_spatial), (outputs, inputs, *rhs_spatial), out_axes = dimension_numbers
    lhs = lhs.transpose(lhs_batch, *lhs_spatial, lhs_features)
    rhs = rhs.transpose(*rhs_spatial, inputs, outputs)
    if batch_group_count > 1:
        # This is the kernel gradient of a grouped convolution. Its groups become feature groups.
        groups = lhs.reshape(batch_group_count, -1, *lhs.shape[1:])
        lhs = jnp.moveaxis(groups, 0, -2).reshape(*groups.shape[1:-1], -1)
        options["feature_group_count"] = batch_group_count
    last, spatial = lhs.ndim - 1, range(1, lhs.ndim - 1)
    images, kernel = (0, last, *spatial), (last, last - 1, *range(last - 1))
    is_grouped = options["feature_group_count"] > 1
    if is_grouped and rhs.shape[-2] == 1:  # a depthwise kernel is many times faster as HWOI
        rhs, kernel = rhs.mT, (last - 1, last, *range(last - 1))

    def by_xla(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        numbers = jax.lax.ConvDimensionNumbers(images, kernel, images)
        return jax.lax.conv_general_dilated(lhs, rhs, dimension_numbers=numbers, **options)

    output = jax.eval_shape(by_xla, lhs, rhs)
    places = math.prod(output.shape[1:-1])
    if not is_grouped and 0 < places <= min(_MOST_PLACES, math.prod(rhs.shape[:-2]) - 1):
        return jnp.moveaxis(_by_patches(lhs, rhs, output, options), images, out_axes)
    return jnp.moveaxis(by_xla(lhs, rhs), images, out_axes)


def _by_patches(lhs: jax.Array, rhs: jax.Array, output: Any, options: dict[str, Any]) -> jax.Array:
    """One matrix product for each output place. It suits a large window, as a kernel's gradient has."""
    margins = [
        (*ends, gap - 1) for ends, gap in zip(options["padding"], options["lhs_dilation"], strict=True)
    ]
    padded = jax.lax.pad(jnp.moveaxis(lhs, 0, -1), jnp.zeros((), lhs.dtype), [*margins, (0, 0, 0), (0, 0, 0)])
    steps, weights = (*options["rhs_dilation"], 1, 1), rhs.reshape(-1, rhs.shape[-1]).T
    spans = (np.array([*rhs.shape[:-1], len(lhs)]) - 1) * steps + 1
    starts = np.array([*np.ndindex(output.shape[1:-1])]) * options["window_strides"]

    def at_place(start: jax.Array) -> jax.Array:
        patch = jax.lax.dynamic_slice(padded, jnp.pad(start, (0, 2)), spans)[
            tuple(np.s_[::step] for step in steps)
        ]
        return jnp.dot(
            weights,
            patch.reshape(-1, len(lhs)),
            precision=options["precision"],
            preferred_element_type=output.dtype,
        )

    return jax.lax.map(at_place, starts).transpose(2, 0, 1).reshape(output.shape)
