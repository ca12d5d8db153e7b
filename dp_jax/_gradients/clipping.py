"""Per-example clipping: from a batch of gradients to a sum that no example can move far."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from dp_jax._gradients import ghost_norms, groups
from dp_jax._gradients.groups import ClipGroups

PyTree = Any

# Rounding in the norm and in the product must not carry a clipped gradient past the clip norm.
_SAFETY = 1 - 2.0**-20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClippedSum:
    """A sum of per-example gradients, each clipped to `clip_norm`. It is not private until noised.

    It is a pytree. Sums over disjoint examples may be added, with `jax.tree.map(jnp.add, a, b)` or
    `jax.lax.psum`. Any other change voids the bound.
    """

    total: PyTree = dataclasses.field(repr=False)
    clip_norm: float | ClipGroups = dataclasses.field(metadata={"static": True})
    # An empty array whose dtype reveals, even under `jit`, whether the sum was rescaled. Addition keeps it
    # boolean and `psum` makes it int32, while multiplying by a Python number gives a float or a weak integer.
    _seal: Any = dataclasses.field(default_factory=lambda: jnp.zeros(0, bool), repr=False)
    _ticket: Any = dataclasses.field(default=None, repr=False)  # for a plan's batch; see `used_once.py`


def was_rescaled(clipped: ClippedSum) -> bool:
    seal = jax.typeof(clipped._seal)
    return seal.weak_type or seal.dtype not in (jnp.bool, jnp.int32)


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32, or in its own type if that is wider."""
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        raise ValueError(f"parameters and gradients must be real floats, got {jnp.result_type(x)}")
    return jnp.asarray(x, jnp.float64 if jnp.result_type(x) == jnp.float64 else jnp.float32)


def squared_norms(grads: PyTree) -> jax.Array:
    """Each example's squared L2 norm over all tensors, for leaves of shape [B, ...]."""
    squares = (
        g.squared_norms() if _is_factored(g) else jnp.sum(widen(g) ** 2, axis=range(1, g.ndim))
        for g in jax.tree.leaves(grads, _is_factored)
    )
    return functools.reduce(jnp.add, squares)


def weighted_sum(grads: PyTree, weights: jax.Array, keep: jax.Array) -> PyTree:
    """Sums `weights[i] * grads[i]` over the kept examples; the others may hold anything."""

    def weighted(g: jax.Array) -> jax.Array:
        per_example = (slice(None),) + (None,) * (g.ndim - 1)
        return jnp.where(keep[per_example], widen(g) * weights[per_example], 0)  # since 0 * NaN is NaN

    def total(g: Any) -> jax.Array:
        return g.total(weighted(g.values), keep) if _is_factored(g) else _sum_rows(weighted(g))

    return jax.tree.map(total, grads, is_leaf=_is_factored)


def _sum_rows(x: jax.Array) -> jax.Array:
    """On a CPU, XLA adds a stack of matrices over ten times as fast when asked for a product."""
    if x.ndim < 3 or jax.default_backend() != "cpu" or any(jax.typeof(x).sharding.spec):
        return jnp.sum(x, axis=0)
    rows = x.reshape(len(x), math.prod(x.shape[1:]))
    return jnp.matmul(jnp.ones(len(x), x.dtype), rows, precision="highest").reshape(x.shape[1:])


def _is_factored(node: PyTree) -> bool:
    return isinstance(node, ghost_norms.Factored)


def clip_and_sum(grads: PyTree, clip_norm: float | ClipGroups, keep: jax.Array | bool = True) -> PyTree:
    """Sums gradients of shape [B, ...], each clipped to `clip_norm`.

    One that is not finite in any group counts as zero in all.
    """
    leaves, structure = jax.tree.flatten(grads, _is_factored)
    grouped = [*zip(groups.of_leaves(clip_norm, grads, _is_factored), leaves, strict=True)]
    kept, factors = jnp.asarray(keep), {}
    for group in groups.of(clip_norm):
        norms = jnp.sqrt(squared_norms([leaf for owner, leaf in grouped if owner.name == group.name]))
        limit = group.clip_norm * _SAFETY
        factors[group.name] = limit / jnp.maximum(norms, limit)
        kept = jnp.isfinite(norms) & kept
    totals = [weighted_sum(leaf, factors[group.name], kept) for group, leaf in grouped]
    return jax.tree.unflatten(structure, totals)
