"""The Rényi bound of a box, which holds for every pair of inputs and any network weights.

It shares no code with `_divergences`, so that tests can check each against the other. Orders are handled as
`excess = order - 1`, which keeps its precision near order 1.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from nvdp_jax._privacy.box import Bounds

# A bound on the relative rounding error of one term of a sum. The tests check it with 60-digit arithmetic.
_ROUNDING = 4e-15


def best_epsilon(bounds: "Bounds", *, delta: float, releases: int = 1) -> float:
    """The least `epsilon_at` over the orders, found on a grid that is refined around its best point."""
    spread = max(spreads(bounds))
    if spread == math.inf:
        return math.inf
    # Every order gives a sound epsilon, so the search affects only how tight the answer is.
    high = 1 / max(spread, 1e-15)
    low = min(high, 1.0) * 1e-12
    for _ in range(4):
        grid = np.geomspace(low, high, 129)
        values = epsilon_at(bounds, grid, delta=delta, releases=releases)
        best = int(np.argmin(values))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, grid.size - 1)]
    return max(float(values[best]), 0.0)


def epsilon_at(bounds: "Bounds", excess: np.ndarray, *, delta: float, releases: int = 1) -> np.ndarray:
    """The epsilon that `renyi_bound` gives at each order, by the conversion of arXiv 2004.00010."""
    return _sum_up(
        releases * renyi_bound(bounds, excess),
        -np.log1p(1 / excess),
        -math.log(delta) / excess,
        -np.log1p(excess) / excess,
    )


def spreads(bounds: "Bounds") -> tuple[float, float]:
    """high / low - 1 for the variances and the pseudo-counts. The bound is finite if excess * spread < 1."""
    low, high = bounds.std
    variance = (high - low) * (high + low) / low**2
    if bounds.alpha is None or bounds.slots == 1:  # a lone component's weight is always 1
        return variance, 0.0
    low, high = bounds.alpha
    return variance, (high - low) / low if low else math.inf


def renyi_bound(bounds: "Bounds", excess: np.ndarray) -> np.ndarray:
    """For each order, a value that no `renyi_divergence` between two posteriors inside `bounds` exceeds.

    It takes each component at its worst: opposite means, deviations (high, low), pseudo-counts (low, high).
    """
    variance, count = spreads(bounds)
    # The bound has a pole where either share reaches 1, which magnifies their rounding, so they round up.
    variance_share, count_share = (excess * spread * (1 + _ROUNDING) for spread in (variance, count))
    finite = (variance_share < 1) & (count_share < 1)
    result = np.full(excess.shape, math.inf)
    if not finite.any():
        return result
    excess, variance_share, count_share = excess[finite], variance_share[finite], count_share[finite]
    terms = [
        2 * (1 + excess) * (bounds.mean_norm / bounds.std[0]) ** 2 / (1 - variance_share),
        -bounds.dim * math.log1p(variance) / 2,
        -bounds.dim * np.log1p(-variance_share) / (2 * excess),
    ]
    if bounds.alpha is not None and count:
        low, high = bounds.alpha
        terms += [
            special.gammaln(low * (1 - count_share)) / excess,
            -special.gammaln(low) * (1 + excess) / excess,
            special.gammaln(high),
            # lgamma is 0 at 1 and 2 but its rounding error is not, so a relative margin is not enough.
            _ROUNDING * (1 + high) * (1 + 1 / excess),
        ]
    result[finite] = bounds.slots * _sum_up(*terms)
    return result


def _sum_up(*terms: np.ndarray | float) -> np.ndarray:
    """A sum that errs upwards, however much its terms cancel."""
    return np.asarray(sum(term + _ROUNDING * np.abs(term) for term in terms))
