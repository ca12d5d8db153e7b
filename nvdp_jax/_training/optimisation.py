"""The state, update and learning-rate schedule that every kind of training shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

_WARM_UP_SHARE = 0.06


class State(NamedTuple):
    params: Any
    optimiser: Any


def update(optimiser: optax.GradientTransformation, state: State, gradient: Any) -> State:
    updates, optimiser_state = optimiser.update(gradient, state.optimiser, state.params)
    return State(optax.apply_updates(state.params, updates), optimiser_state)


def warm_up_then_decay(peak: float, steps: int) -> optax.Schedule:
    """A short linear warm-up, then a linear decay to 0.

    Unlike optax's own schedules, it takes a traced `steps`, so runs of any length share one compiled step.
    """
    return lambda count: peak * jnp.minimum((count + 1) / (_WARM_UP_SHARE * steps), 1 - count / steps)


def is_finite(params: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))
