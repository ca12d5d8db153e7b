"""Keeping per-example gradients apart inside `shard_map`."""

from typing import Any

import jax

PyTree = Any


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The mesh axes along which some leaf differs between devices; none outside `shard_map`."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def local_copy(params: PyTree, batch: PyTree) -> PyTree:
    """Marks `params` as varying wherever `batch` does.

    JAX sums the gradient of a replicated value over devices, which would merge examples before clipping.
    """
    axes = varying_axes(batch)
    if split := varying_axes(params) - axes:
        raise ValueError(
            f"the parameters are split over the mesh axes {sorted(split)}, so no device sees a whole "
            "gradient's norm; replicate them inside shard_map, or shard them under jit instead"
        )

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, params)
