"""Amplification by shuffling, by the clones of Feldman, McMillan and Talwar (arXiv 2012.12803, Theorem 3.2).

With chance exp(-epsilon), each other row is a clone: a draw from an even mix of the outputs of the replaced
row's two values. The file then reveals no more than a count of heads, in which every clone tosses a fair coin
and the replaced row answers by randomised response. Every approximation here errs towards a greater epsilon.
"""

import math
from typing import Any

import numpy as np

from _dp_io import checks
from accounting._epsilon import gaussian_curve

# Covers the relative error of SciPy's binomial functions, which the tests bound with 60-digit arithmetic.
_MARGIN = 1e-7
_LEAST_DELTA = 1e-200  # well above the chances that underflow
_MOST_RECORDS = 10**12  # further rows could only lower epsilon, and are left out
_GROUP_RATIO = 1.001  # between the numbers of clones at which two neighbouring groups start
_NEGLIGIBLE = 1e-12  # a group whose chance is below this share of delta counts as revealing everything


def shuffled_epsilon(epsilon: float, *, records: int, delta: float) -> float:
    """The epsilon of a whole file of rows in a secret, uniformly random order, when one row is replaced.

    It holds for any mechanism with delta 0, provided that every row uses the same one with its own secret
    noise, and that nothing goes along that ties a row to its source, such as ids or unshuffled labels.

    Args:
        epsilon: The epsilon of one row, at delta 0, with its labels if they are released.
        records: How many rows are shuffled together, one for each person.
        delta: The probability allowed beyond the answer.

    Returns:
        An upper bound, which never exceeds `epsilon`.

    >>> round(shuffled_epsilon(8.0, records=100_000, delta=1e-6), 2)
    2.19
    """
    own = checks.positive("epsilon", epsilon)
    others = min(checks.integer("records", records), _MOST_RECORDS) - 1
    delta = checks.probability("delta", delta)
    if own <= delta:  # even unshuffled, a row changes no event's chance by more than its epsilon
        return 0.0
    if delta < _LEAST_DELTA or (chance := _clone_chance(own)) <= 0:
        return own
    clones, weights = _groups_of_clones(others, chance)
    kept = weights > delta * _NEGLIGIBLE
    allowed = delta * (1 - _MARGIN) - weights[~kept].sum()
    clones, weights = clones[kept], weights[kept]

    def holds(candidate: float) -> bool:
        return candidate >= own or bool(weights @ _deltas(candidate, own, clones) <= allowed)

    return 0.0 if holds(0.0) else gaussian_curve.least(holds, start=own)


def _binomial() -> Any:
    from scipy import stats  # imported here to keep `--help` quick

    return stats.binom


def _clone_chance(own: float) -> float:
    """exp(-own), rounded down to a float whose complement is exact too, so that its powers are accurate."""
    return (math.floor(math.exp(-own) * 2**53) - 2) / 2**53


def _groups_of_clones(others: int, chance: float) -> tuple[np.ndarray, np.ndarray]:
    """Splits the numbers of clones into groups, and gives each group's least number and its chance.

    One more clone only adds a coin to the count, so the least number of a group is its worst case.
    """
    powers = _GROUP_RATIO ** np.arange(math.log(others + 1, _GROUP_RATIO) + 1)
    starts = np.unique(np.floor(powers)) - 1
    starts = starts[starts <= others]
    last = np.append(starts, others + 1) - 1
    below, above = _binomial().cdf(last, others, chance), _binomial().sf(last, others, chance)
    # Each difference is taken in the nearer tail, where it does not cancel.
    return starts, np.maximum(np.where(below[1:] < 0.5, np.diff(below), -np.diff(above)), 0)


def _deltas(candidate: float, own: float, clones: np.ndarray) -> np.ndarray:
    """Upper bounds on delta at an epsilon of `candidate`, for each number of clones.

    With b the binomial chances of the clones' coins, a count of k adds gain b(k) - (gain + growth) b(k - 1)
    if that is positive. It is so for the counts up to `last`, whose terms telescope.
    """
    gain, growth = -math.expm1(candidate - own) / (1 + math.exp(-own)), math.expm1(candidate)
    last = np.maximum(np.ceil((clones + 1) * (gain / (2 * gain + growth))) - 1, 0)
    added = gain * _binomial().pmf(last, clones, 0.5)
    removed = growth * _binomial().cdf(last - 1, clones, 0.5)
    return added * (1 + _MARGIN) - removed * (1 - _MARGIN)
