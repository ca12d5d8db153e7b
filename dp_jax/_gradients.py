"""Per-example gradients with `jax.vmap`, clipped and summed as they are made."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dp_jax import _batches, _clipping, _devices, _factored
from dp_jax._clipping import ClippedSum
from dp_jax._mechanisms import ClipOnly, Gaussian

PyTree = Any


def clipped_grad(
    loss_fn: Callable[[PyTree, PyTree], Any],
    mechanism: Gaussian | ClipOnly,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Turns one example's loss into `fn(params, batch, *, mask=None) -> ClippedSum`.

    Each example contributes a vector of norm at most `mechanism.clip_norm`, computed in float32 or
    wider from that example alone. A masked example contributes zero, and so does one whose gradient or
    norm is not finite. An empty batch sums to zero.

    Args:
        loss_fn: `loss_fn(params, example)` returns a scalar and sees no batch axis. It must not close
            over private data. Dropout keys travel in the batch, one for each example.
        mechanism: The object that is also given to `private_mean` or `clipped_mean`.
        microbatch_size: How many gradients exist at once; by default, the whole batch's.
        has_aux: `loss_fn` returns `(loss, aux)`, and `fn` returns `(ClippedSum, aux[B, ...])`.
            The aux values are not private.

    Returns:
        `fn`, whose `mask` is bool[B] and keeps the examples marked True.
    """
    if not isinstance(mechanism, Gaussian | ClipOnly):
        raise ValueError(f"mechanism must be a Gaussian or a ClipOnly, got {mechanism!r}")
    _batches.check_microbatch_size(microbatch_size)
    with_aux = loss_fn if has_aux else lambda params, example: (loss_fn(params, example), None)
    per_example = jax.vmap(_factored.factored(jax.grad(with_aux, has_aux=True)), in_axes=(None, 0))

    def summed(params: PyTree, batch: PyTree, mask: jax.Array | None) -> tuple[PyTree, PyTree]:
        mask = _batches.checked_mask(batch, mask)
        params = _devices.local_copy(params, (batch, mask))

        def part(examples: PyTree, keep: jax.Array) -> tuple[PyTree, PyTree]:
            grads, aux = per_example(params, examples)
            return _clipping.clip_and_sum(grads, mechanism.clip_norm, keep), aux

        zeros = jax.tree.map(lambda x: jnp.zeros_like(_clipping.widen(x)), params)
        return _batches.accumulate(part, zeros, batch, mask, microbatch_size)

    def fn(params: PyTree, batch: PyTree, *, mask: jax.Array | None = None) -> Any:
        total, aux = _devices.with_automatic_axes(summed, (batch, mask))(params, batch, mask)
        clipped = ClippedSum(total, mechanism.clip_norm)
        return (clipped, aux) if has_aux else clipped

    return fn
