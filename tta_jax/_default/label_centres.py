"""The centre of each label's logits in the stream, a smooth median, found from noisy statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_FIRST_GAIN, _GAIN_DECAY, _LEAST_GAIN, _MAX_GAIN = 3.5, 0.85, 1.0, 8.0
_UNSETTLED_FROM = 0.5  # the root mean square of the labels' mean sides


class Centres(NamedTuple):
    values: jax.Array  # [labels]
    gains: jax.Array  # [labels]
    last_sides: jax.Array  # [labels] the last window's noisy mean


def start(labels: int) -> Centres:
    values, last_sides = jnp.zeros((2, labels), jnp.float32)
    return Centres(values, jnp.full(labels, _FIRST_GAIN, jnp.float32), last_sides)


def sides(centres: Centres, logits: jax.Array) -> jax.Array:
    """From -1 for a logit far below its centre, to 1 for one far above."""
    return jnp.tanh((logits - centres.values) / 2)


def step(centres: Centres, mean_sides: jax.Array, weight: Any) -> Centres:
    """Moves the centres towards a window's logits. `weight` is below 1 if it was finished early."""
    mean_sides = weight * jnp.clip(mean_sides, -1, 1)
    # Models' logits differ in scale, so a gain grows while its steps agree, and shrinks once they alternate.
    change = _GAIN_DECAY**weight * jnp.exp(mean_sides * centres.last_sides)
    gains = jnp.clip(change * centres.gains, _LEAST_GAIN, _MAX_GAIN)
    return Centres(centres.values + gains * mean_sides, gains, mean_sides)


def settled(mean_sides: jax.Array, deviation: Any) -> jax.Array:
    """From 0 while the centres are far off, to 1. `deviation` is that of the noise in a mean side."""
    return jnp.clip(1 - (jnp.mean(mean_sides**2) - deviation**2) / _UNSETTLED_FROM**2, 0, 1)
