"""Per-example gradients with `jax.vmap`, clipped and summed as they are made."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dp_jax._gradients import clipping, ghost_norms, isolation, microbatches
from dp_jax._gradients.clipping import ClippedSum
from dp_jax._gradients.groups import ClipGroups
from dp_jax._mechanism.gaussian import ClipOnly, Gaussian
from dp_jax._sharding import mesh_axes

PyTree = Any


def clipped_grad(
    loss_fn: Callable[[PyTree, PyTree], Any],
    mechanism: Gaussian | ClipOnly,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
    ghost_clipping: bool = True,
) -> Callable[..., Any]:
    """Turns one example's loss into `fn(params, batch, *, mask=None) -> ClippedSum`.

    Each example contributes a vector of norm at most `mechanism.clip_norm`, computed in float32 or
    wider from that example alone, whatever the others hold. With `ClipGroups`, each group has its own bound.
    A masked example contributes zero, and so does one whose gradient or norm is not finite. An empty batch
    sums to zero.

    Args:
        loss_fn: `loss_fn(params, example)` returns a scalar and sees no batch axis. It must not close
            over private data. Dropout keys travel in the batch, one for each example.
        mechanism: The object that is also given to `private_mean` or `clipped_mean`.
        microbatch_size: How many gradients exist at once; by default, the whole batch's.
        has_aux: `loss_fn` returns `(loss, aux)`, and `fn` returns `(ClippedSum, aux[B, ...])`.
            The aux values are not private.
        ghost_clipping: Takes the norms of dense layers and embeddings without writing out their per-example
            gradients, by rewriting the traced program. False uses whole gradients. The sum is the same,
            except that a norm over many tokens is rounded up, typically by under 0.5%.

    Returns:
        `fn`, whose `mask` is bool[B] and keeps the examples marked True.
    """
    if not isinstance(mechanism, Gaussian | ClipOnly):
        raise ValueError(f"mechanism must be a Gaussian or a ClipOnly, got {mechanism!r}")
    summed = clipped_sum_and_aux(
        loss_fn if has_aux else lambda params, example: (loss_fn(params, example), None),
        mechanism.clip_norm,
        microbatch_size=microbatch_size,
        ghost_clipping=ghost_clipping,
        masked_need_aux=has_aux,
    )

    def fn(params: PyTree, batch: PyTree, *, mask: jax.Array | None = None) -> Any:
        clipped, aux = summed(params, batch, mask)
        return (clipped, aux) if has_aux else clipped

    return fn


def clipped_sum_and_aux(
    loss_with_aux: Callable[[PyTree, PyTree], tuple[jax.Array, PyTree]],
    clip_norm: float | ClipGroups,
    *,
    microbatch_size: int | None,
    ghost_clipping: bool,
    masked_need_aux: bool,
) -> Callable[[PyTree, PyTree, jax.Array | None], tuple[ClippedSum, PyTree]]:
    """What `clipped_grad` and `Plan.clipped_grad` share. The options are those of `isolated_sum`."""
    microbatches.check_microbatch_size(microbatch_size)
    gradient = jax.grad(loss_with_aux, has_aux=True)

    def add(total: PyTree, grads: PyTree, keep: jax.Array) -> PyTree:
        return jax.tree.map(jnp.add, total, clipping.clip_and_sum(grads, clip_norm, keep))

    def summed(params: PyTree, batch: PyTree, mask: jax.Array | None) -> tuple[PyTree, PyTree]:
        mask = microbatches.checked_mask(batch, mask)
        params = mesh_axes.local_copy(params, (batch, mask))
        per_example = functools.partial(gradient, params)
        return isolation.isolated_sum(
            ghost_norms.factored(per_example) if ghost_clipping else per_example,
            add,
            jax.tree.map(lambda x: jnp.zeros_like(clipping.widen(x)), params),
            batch,
            mask,
            microbatch_size=microbatch_size,
            masked_need_aux=masked_need_aux,
        )

    def fn(params: PyTree, batch: PyTree, mask: jax.Array | None) -> tuple[ClippedSum, PyTree]:
        total, aux = mesh_axes.with_automatic_axes(summed, (batch, mask))(params, batch, mask)
        return ClippedSum(total, clip_norm), aux

    return fn
