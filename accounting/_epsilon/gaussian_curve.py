"""The exact privacy curve of a Gaussian mechanism (Balle and Wang, arXiv 1805.06530).

`mu` is the sensitivity divided by the noise's deviation. Every answer errs towards more privacy.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

# Covers the rounding error of `log_delta`, which the tests bound with 60-digit arithmetic.
_MARGIN = 1e-12
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def log_delta(epsilon: float, mu: float) -> float:
    """ln[Phi(mu/2 - epsilon/mu) - exp(epsilon) Phi(-mu/2 - epsilon/mu)], without cancellation."""
    low = epsilon / mu - mu / 2
    if low > 40:  # delta is below the least float
        return -math.inf
    # With Mills's ratio M(x) = Phi(-x) / phi(x), delta = phi(low) [M(low) - M(low + mu)].
    if mu < 0.5:  # the two ratios nearly cancel, so integrate -M'(x) = 1 - x M(x) between them
        x = low + mu * (_NODES + 1) / 2
        slope = float(_WEIGHTS @ (1 - x * _mills(x))) / 2
        return -(low**2 + math.log(2 * math.pi)) / 2 + math.log(slope) + math.log(mu)
    return float(special.log_ndtr(-low)) + math.log1p(-float(_mills(low + mu)) / float(_mills(low)))


def _mills(x: float | np.ndarray) -> np.ndarray:
    return math.sqrt(math.pi / 2) * special.erfcx(x / math.sqrt(2))


def epsilon_of(mu: float, delta: float) -> float:
    """The least epsilon that `mu` achieves at `delta`, rounded up."""
    if mu > 1e153:  # epsilon is near mu^2 / 2, which overflows
        return math.inf
    mu *= 1 + _MARGIN
    target = math.log(delta) * (1 + _MARGIN)
    if mu == 0 or log_delta(0.0, mu) <= target:
        return 0.0
    return least(lambda epsilon: log_delta(epsilon, mu) <= target, start=mu)


def least(holds: Callable[[float], bool], *, start: float) -> float:
    """The least positive float at which a condition, false near 0 and true for large values, holds."""
    low, high = 0.0, start
    while not holds(high):
        low, high = high, 2 * high
    while low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def mu_of(epsilon: float, delta: float) -> float:
    """The greatest `mu` that achieves `epsilon` at `delta`, rounded down.

    The margin is wider than `epsilon_of`'s, so that `epsilon_of(mu_of(e, d), d) <= e`.
    """
    target = math.log(delta) * (1 + 2 * _MARGIN)
    return least(lambda mu: log_delta(epsilon, mu) > target, start=1.0) * (1 - 2 * _MARGIN)
