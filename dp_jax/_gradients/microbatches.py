"""Walking through a batch in microbatches, so that memory does not grow with the batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from _dp_io import checks

PyTree = Any


def check_microbatch_size(microbatch_size: int | None) -> None:
    if microbatch_size is not None:
        checks.integer("microbatch_size", microbatch_size)


def checked_mask(batch: PyTree, mask: jax.Array | None) -> jax.Array:
    """The batch's bool[B] mask, after checking that every array of the batch has B rows."""
    shapes = [jnp.shape(x) for x in jax.tree.leaves(batch)]
    rows = {shape[:1] for shape in shapes}
    if len(rows) != 1 or () in rows:
        raise ValueError(f"every array of a batch needs the same leading batch axis, got shapes {shapes}")
    shape = rows.pop()
    if mask is None:
        return jnp.ones(shape, bool)
    mask = jnp.asarray(mask)
    if mask.shape != shape or mask.dtype != bool:
        raise ValueError(f"mask must be bool{list(shape)}, got {mask.dtype}{list(mask.shape)}")
    return mask


def fold(
    add_microbatch: Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]],
    total: PyTree,
    batch: PyTree,
    mask: jax.Array,
    microbatch_size: int | None,
) -> tuple[PyTree, PyTree]:
    """Runs `add_microbatch(total, examples, mask) -> (total, rows)` over a batch, and joins the rows."""
    size = mask.shape[0]
    if microbatch_size is None or size <= microbatch_size:
        return add_microbatch(total, batch, mask)
    count = -(-size // microbatch_size)
    padding = count * microbatch_size - size
    if padding:
        batch, mask = jax.tree.map(lambda x: jnp.concatenate([x, jnp.zeros_like(x[:padding])]), (batch, mask))

    # Microbatches are taken by stride, so each of them spans all the shards of a sharded batch.
    parts = jax.tree.map(lambda x: jnp.reshape(x, (microbatch_size, count, *x.shape[1:])), (batch, mask))

    def body(total: PyTree, index: jax.Array) -> tuple[PyTree, PyTree]:
        return add_microbatch(
            total, *jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 1, False), parts)
        )

    total, rows = jax.lax.scan(body, total, jnp.arange(count))
    return total, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(size + padding, *x.shape[2:])[:size], rows)
