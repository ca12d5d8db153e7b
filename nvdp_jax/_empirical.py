"""Empirical privacy figures, which hold only for the examples measured."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from accounting import _checks
from nvdp_jax._bounds import check_order
from nvdp_jax._divergence import divergence
from nvdp_jax._posterior import Posterior, widen

_BLOCK_ROWS = 128
_BLOCK_TERMS = 2**22
# order - 1 for the Bayesian epsilon, in steps of a fifth. It includes order 2.
_EXCESSES = 2.0 ** (np.arange(-56, 57) / 4)

# The rows and the columns of a block of pairs, and the larger direction of each pair's divergence.
Block = tuple[slice, slice, np.ndarray]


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
    Time grows as N^2 K d, and pairs are visited in blocks, so memory beyond the posterior stays flat.

    Raises:
        ValueError: If there are fewer than two rows.
    """
    order, delta = check_order(order), _checks.probability("delta", delta)
    posterior = jax.tree.map(np.asarray, widen(posterior))
    if posterior.mean.ndim != 3 or len(posterior.mean) < 2:
        raise ValueError(
            f"measure needs a posterior[N, K, d] of at least two rows, got {posterior.mean.shape}"
        )

    @functools.cache
    def figures(excess: float) -> tuple[float, float]:
        return summarise(_blocks(posterior, excess), len(posterior.mean), excess=excess, delta=delta)

    greatest, epsilon = figures(order - 1)
    best = _least_of_valley(lambda index: figures(float(_EXCESSES[index]))[1], len(_EXCESSES))
    return Empirical(order, greatest, min(epsilon, best))


def summarise(blocks: Iterator[Block], rows: int, *, excess: float, delta: float) -> tuple[float, float]:
    """The greatest divergence and the Bayesian epsilon at one order, from the upper triangle of blocks."""
    greatest, log_sums = 0.0, np.full(rows, -np.inf)
    for left, right, larger in blocks:
        if left == right:
            larger = np.where(np.eye(len(larger), dtype=bool), -np.inf, larger)
        greatest = max(greatest, float(larger.max()))
        if greatest == math.inf:
            return math.inf, math.inf
        log_sums[left] = np.logaddexp(log_sums[left], special.logsumexp(excess * larger, axis=1))
        if left != right:
            log_sums[right] = np.logaddexp(log_sums[right], special.logsumexp(excess * larger, axis=0))
    return greatest, (float(log_sums.max()) - math.log(rows - 1) - math.log(delta)) / excess


def _blocks(posterior: Posterior, excess: float) -> Iterator[Block]:
    rows, slots, dim = posterior.mean.shape
    size = max(1, min(rows, _BLOCK_ROWS, math.isqrt(_BLOCK_TERMS // (slots * dim))))
    # Fields that every row shares are passed as one row, which spares most of the work for a fixed box.
    shared = jax.tree.map(lambda field: bool(np.all(field == field[0])), posterior)._replace(mean=False)

    def block(start: int) -> Posterior:
        # The last block repeats a row up to the full size, so that one compiled program serves all.
        index = np.minimum(np.arange(start, start + size), rows - 1)
        return jax.tree.map(lambda field, same: field[:1] if same else field[index], posterior, shared)

    for top in range(0, rows, size):
        left = block(top)
        for side in range(top, rows, size):
            right = left if side == top else block(side)
            forward = np.asarray(_all_pairs(left, right, excess), np.float64)
            backward = forward if side == top else np.asarray(_all_pairs(right, left, excess))
            larger = np.maximum(forward, backward.T)[: rows - top, : rows - side]
            yield slice(top, top + size), slice(side, side + size), larger


@jax.jit
def _all_pairs(p: Posterior, q: Posterior, excess: float) -> jax.Array:
    return divergence(jax.tree.map(lambda x: x[:, None], p), jax.tree.map(lambda x: x[None], q), excess)


def _least_of_valley(value: Callable[[int], float], size: int) -> float:
    """The least of `size` values that fall, rise and may then be infinite, by Fibonacci search.

    The Bayesian epsilon has that shape, being a convex function of order - 1 divided by order - 1.
    """

    def at(index: int) -> float:
        return value(index) if index < size else math.inf

    short, long = 1, 1
    while short + long <= size:
        short, long = long, short + long
    before = -1  # the least lies strictly between `before` and `before + short + long`
    while short < long:
        if at(before + short) > at(before + long):
            before += short
        short, long = long - short, short
    return at(before + 1)
