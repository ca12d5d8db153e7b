"""3x3 convolutions with 16 products for each 2x2 tile of outputs, in place of 36.

This is F(2x2, 3x3) of Lavin and Gray (arXiv 1509.09308). Its transforms only add and halve, so it rounds
about as little as the plain form does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_LEAST_CHANNELS = 64  # with fewer, the transforms cost what the products save


def suits(kernel: jax.Array, options: Mapping[str, Any]) -> bool:
    """Whether it can, and should, take an HWIO kernel with these parameters of `conv_general_dilated`."""
    steps = {*options["window_strides"], *options["lhs_dilation"], *options["rhs_dilation"]}
    return (
        kernel.shape[:-2] == (3, 3)
        and min(kernel.shape[-2:]) >= _LEAST_CHANNELS
        and steps == {1} == {options["feature_group_count"]}
        and kernel.dtype == jnp.float32 == (options["preferred_element_type"] or kernel.dtype)
    )


def transformed(kernel: jax.Array) -> jax.Array:
    """An HWIO kernel as [16, inputs, outputs]."""

    def along_first_axis(g: jax.Array) -> list[jax.Array]:
        return [g[0], (g[0] + g[1] + g[2]) / 2, (g[0] - g[1] + g[2]) / 2, g[2]]

    return jnp.stack([matrix for row in along_first_axis(kernel) for matrix in along_first_axis(row)])


def convolve(
    x: jax.Array, matrices: jax.Array, padding: Sequence[tuple[int, int]], precision: Any
) -> jax.Array:
    """NHWC images, convolved with the kernel that `transformed` made into `matrices`."""
    height, width = (length + sum(ends) - 2 for length, ends in zip(x.shape[1:3], padding, strict=True))
    rows, columns = -(-height // 2), -(-width // 2)
    (top, bottom), (left, right) = padding
    margins = [(0, 0, 0), (top, bottom + height % 2, 0), (left, right + width % 2, 0), (0, 0, 0)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), margins)

    def split(x: jax.Array, axis: int, tiles: int) -> list[jax.Array]:
        a, b, c, d = (jax.lax.slice_in_dim(x, i, i + 2 * tiles - 1, 2, axis) for i in range(4))
        return [a - c, b + c, c - b, b - d]

    def join(parts: jax.Array) -> list[jax.Array]:
        a, b, c, d = jnp.unstack(parts)
        return [a + b + c, b - c - d]

    tiles = jnp.stack([part for row in split(x, 1, rows) for part in split(row, 2, columns)])
    products = jnp.matmul(tiles.reshape(16, -1, x.shape[-1]), matrices, precision=precision)
    products = products.reshape(4, 4, len(x), rows, columns, -1)
    y = jnp.stack([jnp.stack(join(row), axis=3) for row in join(products)], axis=2)
    return y.reshape(len(x), 2 * rows, 2 * columns, -1)[:, :height, :width]
