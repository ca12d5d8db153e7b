"""The loop and the learning-rate schedule that every kind of training shares."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _dp_io import messages

State = TypeVar("State")
Batch = TypeVar("Batch")

_WARM_UP_SHARE = 0.06


def run_steps(
    step: Callable[[State, int, Batch], State],
    state: State,
    batches: Iterable[Batch],
    *,
    description: str = "Training",
    total: int | None = None,
) -> State:
    """Applies `step(state, index, batch)` to each batch under a progress bar, and returns the last state."""
    for index, batch in enumerate(messages.progress(batches, description, total=total)):
        state = step(state, index, batch)
    return state


def warm_up_then_decay(peak: float, steps: int) -> optax.Schedule:
    """A short linear warm-up, then a linear decay to 0.

    Unlike optax's own schedules, it takes a traced `steps`, so runs of any length share one compiled step.
    """
    return lambda count: peak * jnp.minimum((count + 1) / (_WARM_UP_SHARE * steps), 1 - count / steps)


def is_finite(params: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))
