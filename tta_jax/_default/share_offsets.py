"""Offsets to the logits that keep how often each class is predicted near its declared share.

A class is left alone while its predicted share lies in a band. Both ends of the band lie between the declared
share and an even one. So a rare class is raised until it is predicted a little more often than it occurs,
and lowered only if it is predicted far more often: a screen's false alarms are cheaper than its misses.

Each end is tracked by a scalar Kalman filter, so an offset moves only as fast as the noise allows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The ends of the band are the declared odds to these powers. A share of 2% gives 2.9% and 10.5%.
_NEAR_POWER, _FAR_POWER = 0.9, 0.55
_LEAST_SHARE = 1e-3  # a share of 0 has no odds

_FIRST_VARIANCE = 4.0  # of the offset that a class needs, before anything is measured
_DRIFT_A_RECORD = 1.5e-4  # how fast that variance grows again, so that a changing shift is followed
_SLOPE = 0.6  # the usual change in the log odds of a predicted share, for a unit of offset
_MAX_STEP, _MAX_OFFSET = 2.0, 8.0


class Offsets(NamedTuple):
    """Everything here is computed from noisy statistics alone."""

    applied: jax.Array  # [K]
    variance: jax.Array  # [2, K] that of the offset which would reach each end of the band


def start(classes: int) -> Offsets:
    return Offsets(jnp.zeros(classes, jnp.float32), jnp.full((2, classes), _FIRST_VARIANCE, jnp.float32))


def band(shares: np.ndarray) -> np.ndarray:
    """The least and greatest predicted shares [2, ..., K] for classes that exclude each other [..., K]."""
    ends = np.stack([shares**_NEAR_POWER, np.maximum(shares, _LEAST_SHARE) ** _FAR_POWER])
    return np.sort(ends / ends.sum(axis=-1, keepdims=True), axis=0)


def label_band(prevalences: np.ndarray) -> np.ndarray:
    """The least and greatest predicted shares [2, K] for labels that are each a yes or no."""
    return band(np.stack([prevalences, 1 - prevalences], axis=-1))[..., 0]


def step(offsets: Offsets, ends: np.ndarray, predicted: jax.Array, deviation: Any, slots: Any) -> Offsets:
    """The offsets after a window of `slots` records, given its noisy `predicted` shares [K].

    `ends` is the band, and `deviation` is the standard deviation of the noise in one share.
    """
    spread = jnp.float32(ends * (1 - ends))
    slope, error = _SLOPE * spread, deviation**2 + spread / slots + 1e-12
    gain = offsets.variance * slope / (offsets.variance * slope**2 + error)
    to_least, to_most = offsets.applied + jnp.clip(gain * (ends - predicted), -_MAX_STEP, _MAX_STEP)
    applied = jnp.clip(to_least, 0, _MAX_OFFSET) + jnp.clip(to_most, -_MAX_OFFSET, 0)
    variance = offsets.variance * (1 - gain * slope) + _DRIFT_A_RECORD * slots
    return Offsets(applied, jnp.minimum(variance, _FIRST_VARIANCE))
