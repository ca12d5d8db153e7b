"""The Gaussian curve for noise from a real sampler, whose tails end.

Our samplers keep full precision for draws within `REACH` deviations, which leaves out 2^-96 of the
normal distribution. Any output that needs a longer draw under either neighbour is charged to delta.
"""

import math

from scipy import special

from accounting._epsilon import gaussian_curve

REACH = 11.3
_MAX_DRAWS = 2.0**48  # noisy values that one record may influence
_FLOOR = _MAX_DRAWS * 2 * float(special.ndtr(-REACH))


def missing_tail(mu: float, steps: int = 1) -> float:
    """The chance that a draw, shifted by one record in each of `steps` sums, lands beyond `REACH`.

    It is a union bound over coordinates, greatest when the whole shift `mu` falls on one of them.
    """
    return 2 * steps * float(special.ndtr(mu - REACH)) + _FLOOR


def epsilon_of(mu: float, delta: float) -> float:
    """The least epsilon at `delta` with the missing tail counted; infinite if the tail uses up delta."""
    left = delta - missing_tail(mu)
    return gaussian_curve.epsilon_of(mu, left) if left > 0 else math.inf


def mu_of(epsilon: float, delta: float) -> float:
    """The greatest `mu` with `epsilon_of(mu, delta) <= epsilon`. Raises if the tail takes half of delta."""
    tail = missing_tail(gaussian_curve.mu_of(epsilon, delta))
    if tail > delta / 2:
        raise ValueError(
            f"epsilon {epsilon:g} at delta {delta:g} needs longer tails than the noise has "
            f"({REACH} deviations); " + ("raise delta" if delta < 4 * _FLOOR else "lower epsilon")
        )
    return gaussian_curve.mu_of(epsilon, delta - tail)
