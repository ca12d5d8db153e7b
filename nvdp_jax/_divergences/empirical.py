"""Empirical privacy figures, which hold only for the examples measured."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from _dp_io import checks
from nvdp_jax._divergences.pairwise import PosteriorRows, blocks
from nvdp_jax._privacy.limits import check_order
from nvdp_jax._privacy.posteriors import Posterior, check_shapes

# The values of order - 1 that are tried for the Bayesian epsilon, each 19% above the last. Order 2 is one.
_EXCESSES = 2.0 ** (np.arange(-56, 57) / 4)


class Empirical(NamedTuple):
    """Privacy figures from `Model.evaluate` for the examples measured. They say nothing about other inputs.

    Attributes:
        order: The Rényi order of `max_divergence` and `infinite_pairs`.
        max_divergence: The greatest divergence over all pairs of rows, in both directions.
        bayesian_epsilon: The epsilon of one release for the worst row, against another row drawn at random.
            It is taken at the best order, so it may be finite although `max_divergence` is not.
        infinite_pairs: The share of the pairs for which either direction is infinite.
        pairs: How many unordered pairs were compared.
    """

    order: float
    max_divergence: float
    bayesian_epsilon: float
    infinite_pairs: float
    pairs: int


class _Sweep(NamedTuple):
    """The result of one pass over all pairs of a group's rows, at one order."""

    greatest: float  # the greatest divergence
    infinite: int  # how many pairs are infinitely far apart
    epsilon: float  # the Bayesian epsilon of `worst_row`
    worst_row: int
    farthest_row: int  # one row of the pair with the greatest divergence


def measure(posterior: Posterior, *, order: float, delta: float) -> Empirical:
    """Compares every pair of rows of `posterior[N, K, d]`. Clip it first, to measure what is released.

    With S the larger direction of the divergence at order L, the Bayesian epsilon (after arXiv 1901.09697) is

        min over L of  max over x of  [ln mean over x' != x of exp((L - 1) S(x, x')) - ln delta] / (L - 1)

    for `order` and a grid of other orders. No pair is skipped, and a row with a NaN is infinitely far from
    all others. Time grows as N^2 K d. Pairs are visited in tiles, so extra memory is a few numbers a row.

    Raises:
        ValueError: If there are fewer than two rows.
    """
    return measure_groups([posterior], order=order, delta=delta)


def measure_groups(posteriors: Sequence[Posterior], *, order: float, delta: float) -> Empirical:
    """`measure` over the pairs within each of one or more posteriors. One order serves all of them."""
    order, delta = check_order(order), checks.probability("delta", delta)
    for posterior in posteriors:
        check_shapes(posterior)
        if len(shape := posterior.mean.shape) != 3 or shape[0] < 2:
            raise ValueError(f"measure needs a posterior[N, K, d] of two rows or more, got {shape}")
    groups = [PosteriorRows(posterior) for posterior in posteriors]
    sweeps = {group: _sweep(group, order - 1, delta) for group in groups}
    pairs = sum(math.comb(len(group), 2) for group in groups)
    return Empirical(
        order=order,
        max_divergence=max(sweep.greatest for sweep in sweeps.values()),
        bayesian_epsilon=_least_epsilon(sweeps, delta),
        infinite_pairs=sum(sweep.infinite for sweep in sweeps.values()) / pairs,
        pairs=pairs,
    )


def _least_epsilon(first: dict[PosteriorRows, _Sweep], delta: float) -> float:
    """The least Bayesian epsilon over the grid of orders and the order of the `first` sweeps.

    Each order costs a pass over all pairs, so the order is chosen on a few candidates for the worst row.
    Their epsilon is a lower bound on that of all rows, at every order. So once a full pass at the chosen
    order finds no worse row, no other order of the grid can do better.
    """
    of_row = functools.cache(functools.partial(_row_epsilon, delta=delta))
    sweep = functools.cache(functools.partial(_sweep, delta=delta))

    def lower_bound(excess: float) -> float:
        return max(of_row(group, row, excess) for group, row in candidates)

    # At high orders the worst row is usually in the farthest pair, or else the first to turn infinite.
    farthest = max(first, key=lambda group: first[group].greatest)
    ratios = {group: group.widest_log_ratio() for group in first}
    widest = max(ratios, key=ratios.__getitem__)
    candidates = {(farthest, first[farthest].farthest_row), (widest, ratios[widest][1])}
    best, sweeps = math.inf, first
    while True:
        group = max(sweeps, key=lambda group: sweeps[group].epsilon)
        best, worst = min(best, sweeps[group].epsilon), (group, sweeps[group].worst_row)
        if sweeps is not first and worst in candidates:
            return best
        candidates.add(worst)
        excess = _unimodal_argmin(lower_bound, _EXCESSES)
        if lower_bound(excess) >= best:
            return best
        sweeps = {group: sweep(group, excess) for group in first}


def _sweep(rows: PosteriorRows, excess: float, delta: float) -> _Sweep:
    infinite, greatest, log_sums = 0, np.zeros(len(rows)), np.full(len(rows), -np.inf)
    for these, those in itertools.combinations_with_replacement(blocks(len(rows), rows.side), 2):
        larger = rows.larger(these, those, excess)
        if these == those:
            larger[np.tril_indices(len(larger))] = -np.inf
        greatest[these] = np.maximum(greatest[these], larger.max(axis=1))
        peak = float(larger.max())
        if peak == math.inf:
            infinite += int(np.count_nonzero(larger == np.inf))
        elif peak >= 0:
            # The whole tile is shifted by its peak. Terms that underflow are negligible for the worst row.
            with np.errstate(all="ignore"):
                moments = np.exp(excess * (larger - peak))
                for part, axis in ((these, 1), (those, 0)):
                    log_sums[part] = np.logaddexp(log_sums[part], np.log(moments.sum(axis)) + excess * peak)
    farthest, worst = int(greatest.argmax()), int(log_sums.argmax())
    if infinite:
        return _Sweep(math.inf, infinite, math.inf, farthest, farthest)
    epsilon = _epsilon(float(log_sums[worst]), len(rows), excess, delta)
    return _Sweep(float(greatest[farthest]), 0, epsilon, worst, farthest)


def _row_epsilon(rows: PosteriorRows, row: int, excess: float, delta: float) -> float:
    """One row's Bayesian epsilon. A tile that is one row high has room to be wider than usual."""
    tiles = [rows.larger(slice(row, row + 1), those, excess)[0] for those in blocks(len(rows), 8 * rows.side)]
    log_sum = special.logsumexp(excess * np.delete(np.concatenate(tiles), row))
    return _epsilon(float(log_sum), len(rows), excess, delta)


def _epsilon(log_sum: float, rows: int, excess: float, delta: float) -> float:
    return (log_sum - math.log(rows - 1) - math.log(delta)) / excess


def _unimodal_argmin(value: Callable[[float], float], grid: np.ndarray) -> float:
    """Where on `grid` a function that falls, rises and may then be infinite is least, by Fibonacci search.

    The Bayesian epsilon has that shape, being a convex function of order - 1 divided by order - 1.
    """

    def at(index: int) -> float:
        return value(float(grid[index])) if index < len(grid) else math.inf

    short, long = 1, 1
    while short + long <= len(grid):
        short, long = long, short + long
    before = -1  # the answer lies strictly between `before` and `before + short + long`
    while short < long:
        if at(before + short) > at(before + long):
            before += short
        short, long = long - short, short
    return float(grid[before + 1])
