"""Proof, even under `jit`, that a sum covers one draw of one plan: every slot of it, once.

Each slot of a draw holds two random words. Over all its slots they add up, modulo 2^32, to the draw's number
and the plan's fingerprint. A missing or repeated part, or another draw's, leaves a sum that matches by a
chance of 2^-32 at most. This catches slips; it does not stop someone who wants to get around it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from dp_jax import _keys
from dp_jax._clipping import ClippedSum
from dp_jax._host_random import HostRandom

PyTree = Any


class PlanState(struct.PyTreeNode):
    noise: optax.OptState
    last_draw: jax.Array  # counted from 1
    started: jax.Array  # until then any later draw may come first, since one is often taken for its shapes
    fingerprint: jax.Array


def issue(random: HostRandom, slots: int, draw: int, fingerprint: int) -> np.ndarray:
    """uint32[slots, 2]."""
    tickets = random.words((slots, 2)).copy()
    tickets[0] = np.array([draw, fingerprint], np.uint32) - tickets[1:].sum(axis=0, dtype=np.uint32)
    return tickets


def checked(
    inner: optax.GradientTransformation, fingerprint: int, used: Callable[[], int]
) -> optax.GradientTransformation:
    """`inner`, for a plan's whole draws in their order. A new state refuses the first `used()` of them."""

    def init(params: PyTree) -> PlanState:
        fields = (
            _keys.at_each_call(lambda: np.array(used(), np.uint32), ()),
            np.False_,
            np.uint32(fingerprint),
        )
        return PlanState(inner.init(params), *map(jnp.asarray, fields))

    def update(grads: PyTree, state: PlanState, params: PyTree = None) -> tuple[PyTree, PlanState]:
        if not isinstance(grads, ClippedSum) or grads._ticket is None:
            raise ValueError(
                "a plan accounts only for its own Poisson samples: take batches from plan.batches, "
                "differentiate with plan.clipped_grad, and put plan.private_mean() first in the chain"
            )
        mean, noise = inner.update(grads, state.noise, params)
        draw, plan = grads._ticket[0], grads._ticket[1]
        in_order = jnp.where(state.started, draw == state.last_draw + 1, draw > state.last_draw)
        valid = in_order & (plan == np.uint32(fingerprint)) & (plan == state.fingerprint)
        if not isinstance(valid, jax.core.Tracer) and not valid:
            raise ValueError(
                "this sum is not the plan's next batch: use every batch whole, once and in order, even an "
                "empty one, and call plan.resume after restoring a state"
            )
        # Compiled code cannot raise without a host callback, which jax.export refuses.
        mean = jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), mean)
        last_draw = jnp.where(valid, draw, state.last_draw)
        return mean, state.replace(noise=noise, last_draw=last_draw, started=state.started | valid)

    return optax.GradientTransformation(init, update)
