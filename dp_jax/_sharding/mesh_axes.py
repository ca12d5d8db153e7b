"""Per-example work on a sharded batch: inside `shard_map`, and under explicit mesh axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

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


def whole(x: jax.Array) -> jax.Array:
    """`x` on every device, if it is split over explicit mesh axes."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec())) if any(sharding.spec) else x


def with_automatic_axes(fn: Callable[..., tuple[PyTree, PyTree]], batch: PyTree) -> Callable[..., Any]:
    """Lets `fn` run on a batch that is split over explicit mesh axes.

    `fn` returns a pair: a result that every device gets whole, and one with a row for each example.
    `jax.make_mesh` makes those by default, and under them JAX refuses to microbatch or to mix split and
    whole rows. The compiler's own partitioning does both.
    """
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(batch))
    split = next((sharding for sharding in shardings if any(sharding.spec[:1])), None)
    if split is None:
        return fn
    outputs = (NamedSharding(split.mesh, PartitionSpec(*axes)) for axes in ((), split.spec[:1]))
    return jax.jit(jax.sharding.auto_axes(fn, out_sharding=tuple(outputs)))
