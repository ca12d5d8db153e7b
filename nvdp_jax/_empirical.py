"""Empirical privacy figures, which hold only for the examples measured."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from accounting import _checks
from nvdp_jax._bounds import check_order
from nvdp_jax._divergence import divergence
from nvdp_jax._posterior import Posterior, widen

_BLOCK_PAIRS = 256
_BLOCK_TERMS = 2**21
# order - 1 for the Bayesian epsilon, in steps of a fifth. It includes order 2.
_EXCESSES = 2.0 ** (np.arange(-56, 57) / 4)

# (row, other rows, order - 1) -> the larger direction of the divergence between the row and each other one.
Compare = Callable[[int, np.ndarray, float], np.ndarray]


class Empirical(NamedTuple):
    """Figures for the examples measured. They say nothing about other inputs.

    Attributes:
        order: The Rényi order of `max_divergence`.
        max_divergence: The greatest divergence over all pairs of rows, in both directions.
        bayesian_epsilon: The epsilon of one release for the worst row, against another row drawn at random.
    """

    order: float
    max_divergence: float
    bayesian_epsilon: float


def measure(posterior: Posterior, *, order: float, delta: float) -> Empirical:
    """Compares every pair of rows of `posterior[N, K, d]`. Clip it first, to measure what is released.

    With S the larger direction of the divergence at order L, the Bayesian epsilon (after arXiv 1901.09697) is

        min over L of  max over x of  [ln mean over x' != x of exp((L - 1) S(x, x')) - ln delta] / (L - 1)

    for `order` and a grid of other orders. No pair is skipped: an infinite one makes the figures infinite.
    Time grows as N^2 K d, and pairs are visited in blocks, so extra memory is a few numbers a row.

    Raises:
        ValueError: If there are fewer than two rows.
    """
    order, delta = check_order(order), _checks.probability("delta", delta)
    posterior = widen(posterior)
    if posterior.mean.ndim != 3 or (rows := len(posterior.mean)) < 2:
        raise ValueError(
            f"measure needs a posterior[N, K, d] of two rows or more, got {posterior.mean.shape}"
        )
    compare = _comparer(posterior)
    every_row = functools.cache(functools.partial(sweep, compare, rows, delta))

    @functools.cache
    def one_row(row: int, excess: float) -> float:
        larger = compare(row, np.delete(np.arange(rows), row), excess)
        return float(_epsilon(special.logsumexp(excess * larger), rows, delta, excess))

    # A sweep is dear, so the order is chosen on the worst rows found so far. Once a sweep at that order finds
    # no worse row, no other order of the grid can do better.
    greatest, best, worst = every_row(order - 1)
    suspects: set[int] = set()
    while worst not in suspects:
        suspects.add(worst)
        excess = _bottom_of_valley(lambda excess: max(one_row(row, excess) for row in suspects), _EXCESSES)
        _, epsilon, worst = every_row(excess)
        best = min(best, epsilon)
    return Empirical(order, greatest, best)


def sweep(compare: Compare, rows: int, delta: float, excess: float) -> tuple[float, float, int]:
    """Over all pairs at one order: the greatest divergence, the Bayesian epsilon, and its worst row."""
    greatest, log_sums = 0.0, np.full(rows, -np.inf)
    for row in range(rows - 1):
        larger = compare(row, np.arange(row + 1, rows), excess)
        greatest = max(greatest, float(larger.max()))
        if greatest == math.inf:
            return math.inf, math.inf, row
        log_sums[row] = np.logaddexp.reduce(excess * larger, initial=log_sums[row])
        log_sums[row + 1 :] = np.logaddexp(log_sums[row + 1 :], excess * larger)
    worst = int(np.argmax(log_sums))
    return greatest, _epsilon(float(log_sums[worst]), rows, delta, excess), worst


def _epsilon(log_sum: float, rows: int, delta: float, excess: float) -> float:
    return (log_sum - math.log(rows - 1) - math.log(delta)) / excess


def _comparer(posterior: Posterior) -> Compare:
    rows, slots, dim = posterior.mean.shape
    size = max(1, min(rows, _BLOCK_PAIRS, _BLOCK_TERMS // (slots * dim)))
    # Fields that every row shares are kept as one row, which spares most of the work for a fixed box.
    compact = jax.tree.map(lambda field: field[:1] if (field == field[0]).all() else field, posterior)

    def compare(row: int, others: np.ndarray, excess: float) -> np.ndarray:
        # Repeats fill the last block, so that one compiled program serves all.
        blocks = np.resize(others, (math.ceil(len(others) / size), size))
        results = [np.asarray(_larger_direction(compact, row, block, excess)) for block in blocks]
        return np.concatenate(results, dtype=np.float64)[: len(others)]

    return compare


@jax.jit
def _larger_direction(posterior: Posterior, row: int, others: jax.Array, excess: float) -> jax.Array:
    pairs = jnp.stack([jnp.full_like(others, row), others])
    p, q = (
        jax.tree.map(lambda field, index=index: field if len(field) == 1 else field[index], posterior)
        for index in (pairs, pairs[::-1])
    )
    return jnp.broadcast_to(divergence(p, q, excess), pairs.shape).max(axis=0)


def _bottom_of_valley(value: Callable[[float], float], grid: np.ndarray) -> float:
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
