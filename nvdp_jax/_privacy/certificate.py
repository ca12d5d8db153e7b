"""Local (epsilon, delta)-DP certificates, which hold for every pair of inputs and any network weights.

Orders are handled as `excess = order - 1`, which keeps its precision near order 1.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from _dp_io import checks
from accounting._shared import Cost, gaussian_curve
from nvdp_jax._privacy.limits import LEAST, MOST, Bounds, Cap, Range, check_order

# Times the size of a sum's terms, this covers its rounding error. The tests check with 60-digit arithmetic.
_ROUNDING = 4e-15


def certified_epsilon(bounds_or_cap: Bounds | Cap, *, delta: float, releases: int = 1) -> float:
    """The epsilon of `release` for one row, rounded up. Any two inputs are neighbours.

    A `Cap` is pure DP, so `delta` may be 0 and changes nothing. A box with fixed `std` and `alpha` is a
    Gaussian mechanism and gets its tight curve (arXiv 1805.06530). Any other box gets the best conversion of
    `renyi_bound` (arXiv 2004.00010), which is infinite for `published_bounds`. The samplers behind `release`
    have tails without end, so no part of `delta` goes to a missing tail.

    The certificate says nothing about the rows that the network was trained on.

    >>> round(certified_epsilon(Bounds(slots=1, dim=8, mean_norm=0.5), delta=1e-5), 3)
    4.377

    Args:
        bounds_or_cap: What `release` is given.
        delta: The probability allowed beyond the epsilon bound.
        releases: How many times the same row is released, each time with fresh noise.
    """
    releases = checks.integer("releases", releases)
    if isinstance(bounds_or_cap, Cap):
        if checks.non_negative("delta", delta):
            checks.probability("delta", delta)
        return cost(bounds_or_cap, delta=delta).times(releases).epsilon
    if not isinstance(bounds_or_cap, Bounds):
        raise ValueError(f"expected a Bounds or a Cap, got {type(bounds_or_cap).__name__}")
    delta = checks.probability("delta", delta)
    if any(_spreads(bounds_or_cap)):
        return renyi_epsilon(bounds_or_cap, delta=delta, releases=releases)
    return gaussian_curve.epsilon_of(_shift(bounds_or_cap, releases) / bounds_or_cap.std[0], delta)


def cost(limits: Bounds | Cap, *, delta: float) -> Cost:
    """What one release adds to a ledger. Only a box with ranges uses up its `delta`."""
    if isinstance(limits, Cap):
        return Cost(epsilon=limits.epsilon)
    if any(_spreads(limits)):
        return Cost(epsilon=renyi_epsilon(limits, delta=delta), delta=delta)
    mu = _shift(limits, 1) / limits.std[0]
    return Cost(mu_squared=mu * mu)


def noisier(bounds: Bounds, *, delta: float, releases: int) -> Bounds:
    """The box with the same means of which `releases` together cost no more than one of `bounds`.

    Its deviations and pseudo-counts are fixed, since their ranges would be paid for in every release.
    """
    std = _shift(bounds, releases) / gaussian_curve.mu_of(certified_epsilon(bounds, delta=delta), delta)
    return dataclasses.replace(bounds, std=(std, std), alpha=bounds.alpha and (bounds.alpha[1],) * 2)


def _shift(bounds: Bounds, releases: int) -> float:
    """How far apart the means of two inputs can be, over all slots and releases."""
    return 2 * bounds.mean_norm * math.sqrt(bounds.slots * releases)


def calibrate_bounds(
    epsilon: float,
    *,
    delta: float,
    slots: int,
    dim: int,
    std: Range = (1.0, 1.0),
    alpha: Range | None = None,
) -> Bounds:
    """The box with the greatest `mean_norm` whose `certified_epsilon` is at most `epsilon`.

    >>> round(calibrate_bounds(8.0, delta=1e-5, slots=1, dim=8).mean_norm, 4)
    0.833

    Raises:
        ValueError: If the `std` and `alpha` ranges alone use up `epsilon`.
    """
    epsilon = checks.positive("epsilon", epsilon)
    smallest = Bounds(slots=slots, dim=dim, mean_norm=LEAST, std=std, alpha=alpha)
    if (floor := certified_epsilon(smallest, delta=delta)) > epsilon:
        raise ValueError(
            f"epsilon {epsilon:g} is out of reach: these std and alpha ranges cost {floor:.4g} before any "
            "mean is released; narrow them, lower slots or dim, or raise epsilon"
        )

    def box(mean_norm: float) -> Bounds:
        return dataclasses.replace(smallest, mean_norm=max(mean_norm, LEAST))

    def too_wide(mean_norm: float) -> bool:
        return mean_norm > MOST or certified_epsilon(box(mean_norm), delta=delta) > epsilon

    # Bisection ends between adjacent floats, so the forward certificate has passed this very box.
    return box(math.nextafter(gaussian_curve.least(too_wide, start=smallest.std[0]), 0.0))


def renyi_bound(bounds: Bounds, order: float) -> float:
    """R(order), rounded up: no two posteriors inside `bounds` have a greater `renyi_divergence`."""
    return float(_bound(bounds, np.array([check_order(order) - 1]))[0])


def renyi_epsilon(bounds: Bounds, *, delta: float, releases: int = 1, order: float | None = None) -> float:
    """The epsilon that `renyi_bound` gives at `order`, or by default at the best order."""

    def epsilon_at(excess: np.ndarray) -> np.ndarray:
        return _sum_up(
            releases * _bound(bounds, excess),
            -np.log1p(1 / excess),
            -math.log(delta) / excess,
            -np.log1p(excess) / excess,
        )

    if order is not None:
        return max(float(epsilon_at(np.array([check_order(order) - 1]))[0]), 0.0)
    spread = max(_spreads(bounds))
    if spread == math.inf:
        return math.inf
    # Every order gives a sound epsilon, so the search affects only how tight the answer is.
    high = 1 / max(spread, 1e-15)
    low = min(high, 1.0) * 1e-12
    for _ in range(4):
        grid = np.geomspace(low, high, 129)
        values = epsilon_at(grid)
        best = int(np.argmin(values))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, grid.size - 1)]
    return max(float(values[best]), 0.0)


def _spreads(bounds: Bounds) -> tuple[float, float]:
    """high / low - 1 for the variances and for the pseudo-counts. R is finite while excess * spread < 1."""
    low, high = bounds.std
    variance = (high - low) * (high + low) / low**2
    if bounds.alpha is None or bounds.slots == 1:  # a lone slot's weight is always 1
        return variance, 0.0
    low, high = bounds.alpha
    return variance, (high - low) / low if low else math.inf


def _bound(bounds: Bounds, excess: np.ndarray) -> np.ndarray:
    """Each slot at its worst: opposite means, deviations (high, low) and pseudo-counts (low, high)."""
    variance, count = _spreads(bounds)
    # R has a pole where either share reaches 1 and magnifies their rounding, so they are rounded up.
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
            # lgamma's error does not vanish with its value at 1 and 2.
            _ROUNDING * (1 + high) * (1 + 1 / excess),
        ]
    result[finite] = bounds.slots * _sum_up(*terms)
    return result


def _sum_up(*terms: np.ndarray | float) -> np.ndarray:
    """A sum that errs upwards, however much its terms cancel."""
    return np.asarray(sum(term + _ROUNDING * np.abs(term) for term in terms))
