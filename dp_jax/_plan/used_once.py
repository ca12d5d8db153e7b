"""Proof, even under `jit`, that a sum covers one draw of one plan: every slot of it, once.

Each slot of a draw holds two random words. Over all its slots they add up, modulo 2^32, to the draw's number
and the plan's fingerprint. A missing or repeated part, or another draw's, leaves a sum that matches by a
chance of 2^-32 at most. This catches slips; it does not stop someone who wants to get around it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from dp_jax._gradients.clipping import ClippedSum
from dp_jax._mechanism import secret_state
from dp_jax._mechanism.transforms import PrivateMeanState
from dp_jax._random import fresh_keys
from dp_jax._random.host import HostRandom

PyTree = Any


@dataclasses.dataclass
class Progress:
    """How far a plan has come, as the host knows it."""

    random: HostRandom
    drawn: int = 0
    has_state: bool = False
    has_update: bool = False

    def used(self) -> int:
        """Called by each `init`: how many draws an earlier state may have used, which the new one refuses."""
        had_state, self.has_state = self.has_state, True
        return self.drawn if had_state else 0

    def could_follow(self, draw: int) -> bool:
        """Whether a state whose last draw was `draw` can be one of this run's."""
        # In the middle of a run, a step may be lowered again before its batch is drawn.
        return self.drawn > draw or (self.drawn == draw and self.has_update)


@dataclasses.dataclass(frozen=True)
class Reseeded:
    """A state's last draw when it was reseeded, which can be read while tracing.

    All of these are equal, so a reseeded state still fits a compiled step or the carry of a loop.
    """

    after_draw: int = dataclasses.field(compare=False)


_NOT_RESEEDED = Reseeded(after_draw=-1)


class PlanState(secret_state.Secret):
    noise: PrivateMeanState
    last_draw: jax.Array  # counted from 1
    # Until the first update any later draw is accepted, since users often draw one for its shapes.
    started: jax.Array
    fingerprint: jax.Array
    reseeded: Reseeded = struct.field(pytree_node=False, default=_NOT_RESEEDED, repr=False)

    def erased(self) -> Self:
        return self.replace(noise=self.noise.erased(), reseeded=_NOT_RESEEDED)

    def renewed(self) -> Self:
        renewed = self.replace(noise=self.noise.renewed())
        if isinstance(self.last_draw, jax.core.Tracer):
            return renewed
        return renewed.replace(reseeded=Reseeded(int(np.asarray(self.last_draw).max())))

    def shared(self, from_first_process: Callable[[Any], Any]) -> Self:
        return self.replace(noise=self.noise.shared(from_first_process))

    def resumed(self, drawn: int) -> Self:
        """A copy that takes any draw after the first `drawn`."""
        return self.replace(last_draw=jnp.uint32(drawn), started=jnp.asarray(False), reseeded=_NOT_RESEEDED)


def issue(random: HostRandom, slots: int, draw: int, fingerprint: int) -> np.ndarray:
    """Random uint32[slots, 2], whose sum over the slots is the draw's number and the fingerprint."""
    tickets = random.words((slots, 2)).copy()
    tickets[0] = np.array([draw, fingerprint], np.uint32) - tickets[1:].sum(axis=0, dtype=np.uint32)
    return tickets


def checked(
    inner: optax.GradientTransformation, fingerprint: int, progress: Progress
) -> optax.GradientTransformation:
    """Wraps `inner` so that it accepts only a plan's whole batches, each once and in order."""

    def init(params: PyTree) -> PlanState:
        noise = inner.init(params)
        used = fresh_keys.at_each_call(lambda: np.array(progress.used(), np.uint32), ())
        return PlanState(
            noise, jnp.asarray(used), jnp.asarray(np.False_), jnp.asarray(np.uint32(fingerprint))
        )

    def update(grads: PyTree, state: PlanState, params: PyTree = None) -> tuple[PyTree, PlanState]:
        if not isinstance(grads, ClippedSum) or grads._ticket is None:
            raise ValueError(
                "a plan accounts only for its own Poisson samples: take batches from plan.batches, "
                "differentiate with plan.clipped_grad, and put plan.private_mean() first in the chain"
            )
        secret_state.require_present(state.noise.secret_noise_key, "plan.resume")
        if not progress.could_follow(state.reseeded.after_draw):
            raise ValueError(
                f"this state has taken {state.reseeded.after_draw} steps that this plan has not counted; "
                "after restoring it, call state = plan.resume(state) in place of dp_jax.reseed"
            )
        progress.has_update = True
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
        return mean, PlanState(noise, last_draw, state.started | valid, state.fingerprint)

    return optax.GradientTransformation(init, update)
