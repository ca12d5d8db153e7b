"""Convolutions in the one form that XLA runs quickly inside a loop on a CPU.

XLA puts convolutions into that form itself only outside loops, and is up to seven times slower on the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp


def channels_last(
    lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, batch_group_count: int, **options: Any
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, computed on NHWC inputs and an HWIO kernel, with no batch groups."""
    (lhs_batch, lhs_features, *lhs_spatial), (outputs, inputs, *rhs_spatial), out_axes = dimension_numbers
    lhs = lhs.transpose(lhs_batch, *lhs_spatial, lhs_features)
    rhs = rhs.transpose(*rhs_spatial, inputs, outputs)
    if (
        batch_group_count > 1
    ):  # the kernel gradient of a grouped convolution; its groups become feature groups
        groups = lhs.reshape(batch_group_count, -1, *lhs.shape[1:])
        lhs = jnp.moveaxis(groups, 0, -2).reshape(*groups.shape[1:-1], -1)
        options["feature_group_count"] = batch_group_count
    last, spatial = lhs.ndim - 1, range(1, lhs.ndim - 1)
    images = (0, last, *spatial)
    numbers = jax.lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    result = jax.lax.conv_general_dilated(lhs, rhs, dimension_numbers=numbers, **options)
    return jnp.moveaxis(result, images, out_axes)
