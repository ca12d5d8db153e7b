"""Rényi divergences between every row of one set and every row of another, in float64 on the host.

`renyi_divergence` sums several series for each term, to be differentiable and accurate in float32. Measuring
all pairs needs neither, and its sizes vary, so it uses NumPy and compiles only for the largest tiles.

Orders are given as `excess = order - 1`. A result has a row for each p and a column for each q, and holds
D(p || q). The "pole" is the ratio of variances or pseudo-counts at which a term becomes infinite.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dp_jax._shared import cpu_device
from nvdp_jax._privacy.posteriors import Posterior

# The size of the arrays in one NumPy step of the Gaussian part, which should stay in the processor's cache.
_STEP_TERMS = 2**15
# A tile has at most this many rows a side, and at most this many Dirichlet terms.
_TILE_SIDE = 512
_TILE_WEIGHTS = 2**17
# From this many pairs in a tile, compiling the Gaussian part saves more time than it takes.
_COMPILED_PAIRS = 2**17
# Posteriors are rounded to float32, so this near a pole counts as on it, as in `renyi_divergence`.
_POLE = 8 * float(np.finfo(np.float32).eps)
# This many features share one logarithm. A product of so many factors above `_POLE` cannot underflow.
_GROUP = 16


class TermSums(NamedTuple):
    """A part of the divergence for each pair: the sum of its finite terms, and how many are infinite."""

    finite_sum: np.ndarray
    infinite: np.ndarray

    def exact(self) -> np.ndarray:
        return np.where(self.infinite > 0, np.inf, self.finite_sum)


class PosteriorRows:
    """The rows of a `posterior[N, K, d]`, ready to be compared in tiles of at most `side` by `side` pairs."""

    def __init__(self, posterior: Posterior) -> None:
        count, components, _ = posterior.mean.shape
        self._mean = np.asarray(posterior.mean).reshape(count, -1)
        self._log_std = np.asarray(posterior.log_std).reshape(count, -1)
        self._shared_std = _shared(self._log_std)
        self._log_alpha = None if posterior.log_alpha is None else np.asarray(posterior.log_alpha)
        if self._log_alpha is None or components == 1 or _shared(self._log_alpha):
            self._log_alpha, self.side = None, _TILE_SIDE  # no weights tell the rows apart
        else:
            self.side = max(1, min(_TILE_SIDE, math.isqrt(_TILE_WEIGHTS // components)))

    def __len__(self) -> int:
        return len(self._mean)

    @np.errstate(all="ignore")
    def larger(self, these: slice, those: slice, excess: float) -> np.ndarray:
        """The larger direction of the divergence for each pair of rows. It is infinite, never NaN."""
        if self._shared_std:  # then a Gaussian term is order / 2 times a squared distance
            forth = back = (1 + excess) / 2 * self._squared_distances(these, those)
        else:
            forth = self._gaussian(these, those, excess)
            back = forth.T if these == those else self._gaussian(those, these, excess).T
        if self._log_alpha is not None:
            a, b = self._log_alpha[these], self._log_alpha[those]
            weights = dirichlet(a, b, excess).exact()
            forth = forth + weights
            back = back + (weights if these == those else dirichlet(b, a, excess).exact()).T
        larger = np.maximum(forth, back)
        larger[np.isnan(larger)] = np.inf
        return np.maximum(larger, 0, out=larger)

    @np.errstate(all="ignore")
    def widest_log_ratio(self) -> tuple[float, int]:
        """The widest log ratio between two rows' variances or pseudo-counts, and one of those rows.

        As the order grows, that pair is the first whose divergence becomes infinite.
        """
        found = []
        for field, power in ((self._log_std, 2), (self._log_alpha, 1)):
            if field is not None:
                width = np.nan_to_num(np.ptp(field, axis=0).astype(float), posinf=np.inf)
                found.append((power * float(width.max()), int(field[:, width.argmax()].argmin())))
        return max(found)

    def _gaussian(self, p: slice, q: slice, excess: float) -> np.ndarray:
        fields = self._mean[p], self._log_std[p], self._mean[q], self._log_std[q]
        if len(fields[0]) * len(fields[2]) >= _COMPILED_PAIRS:
            return _compiled_gaussian(*fields, excess)
        return gaussian(*fields, excess).exact()

    def _squared_distances(self, these: slice, those: slice) -> np.ndarray:
        """Squared distances between means, in units of the shared deviations, by a matrix product."""
        total = np.zeros((len(self._mean[these]), len(self._mean[those])))
        for block in blocks(self._mean.shape[1], _TILE_SIDE):
            # Measured from one of the rows, no norm exceeds the greatest distance, so rounding stays small.
            origin = np.nan_to_num(self._mean[0, block].astype(float), posinf=0, neginf=0)
            scale = np.exp(-self._log_std[0, block].astype(float))
            x, y = ((self._mean[rows, block] - origin) * scale for rows in (these, those))
            total -= 2 * x @ y.T
            total += np.einsum("ij,ij->i", x, x)[:, None]
            total += np.einsum("ij,ij->i", y, y)
        return total


def blocks(stop: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `range(stop)`."""
    return [slice(start, min(start + size, stop)) for start in range(0, stop, size)]


class _GaussianKernel(NamedTuple):
    """The Gaussian terms of some features, for NumPy or JAX. Fields are [F, P, 1] for p and [F, 1, Q] for q.

    With ratio = var_p / var_q, mixed = order - excess * ratio and square = (mean_p - mean_q)^2,

        2 term = order square / (var_q mixed) - ln ratio - ln mixed / excess

    The two callers differ only in how they add up the features, which decides their speed.
    """

    excess: float
    mean_p: Any
    scaled_variance_p: Any  # -excess var_p
    mean_q: Any
    precision_q: Any  # 1 / var_q

    @classmethod
    def of(cls, x: np.ndarray, log_p: np.ndarray, y: np.ndarray, log_q: np.ndarray, excess: float) -> Self:
        """From the means and log deviations of p, [F, P], and of q, [F, Q]."""
        scaled_variance, precision = -excess * np.exp(2 * log_p), np.exp(-2 * log_q)
        return cls(excess, x[..., None], scaled_variance[..., None], y[:, None], precision[:, None])

    def square_and_mixed(self, features: int | slice, rows: slice) -> tuple[Any, Any]:
        """A term is infinite unless its `mixed` is above `_POLE`."""
        square = self.mean_p[features, rows] - self.mean_q[features]
        square *= square
        mixed = self.scaled_variance_p[features, rows] * self.precision_q[features]
        mixed += 1 + self.excess
        return square, mixed

    def total(self, fractions: Any, log_mixed: Any, log_std_ratio: Any) -> Any:
        """The sum of the terms, from the sums of square / (var_q mixed), of ln mixed and of ln ratio / 2."""
        return (1 + self.excess) / 2 * fractions - 0.5 / self.excess * log_mixed - log_std_ratio


@np.errstate(all="ignore")
def gaussian(
    mean_p: np.ndarray, log_std_p: np.ndarray, mean_q: np.ndarray, log_std_q: np.ndarray, excess: float
) -> TermSums:
    """The Gaussian part, with a term for each feature: [P, F] and [Q, F] -> [P, Q]."""
    shape, features = (len(mean_p), len(mean_q)), mean_p.shape[1]
    total, infinite = np.zeros(shape), np.zeros(shape, int)
    # NumPy is fast only along a long last axis in memory: the rows of q if they are many, else the features.
    many = shape[1] >= 128
    width = _GROUP if many else _GROUP * max(1, _STEP_TERMS // (_GROUP * shape[1]))
    height = max(1, _STEP_TERMS // (min(width, features) * shape[1]))
    for block in blocks(features, width):
        x, log_p, y, log_q = (
            field[:, block].T.astype(float, order="C" if many else "F")
            for field in (mean_p, log_std_p, mean_q, log_std_q)
        )
        kernel = _GaussianKernel.of(x, log_p, y, log_q, excess)
        sums_p, sums_q = log_p.sum(axis=0), log_q.sum(axis=0)
        for rows in blocks(shape[0], height):
            square, mixed = kernel.square_and_mixed(slice(None), rows)
            if mixed.min() > _POLE:
                log_std_ratio = sums_p[rows, None] - sums_q
            else:  # count the infinite terms, and leave them out of the sums
                finite = mixed > _POLE
                infinite[rows] += len(finite) - finite.sum(axis=0)
                mixed = np.where(finite, mixed, 1.0)
                square *= finite
                log_std_ratio = ((log_p[:, rows, None] - log_q[:, None]) * finite).sum(axis=0)
            square /= mixed
            fractions = np.einsum("fpq,fq->pq", square, kernel.precision_q[:, 0])
            products = mixed.reshape(math.gcd(len(mixed), _GROUP), -1, *mixed.shape[1:]).prod(axis=0)
            total[rows] += kernel.total(fractions, np.log(products).sum(axis=0), log_std_ratio)
    return TermSums(total, infinite)


def _compiled_gaussian(
    mean_p: np.ndarray, log_std_p: np.ndarray, mean_q: np.ndarray, log_std_q: np.ndarray, excess: float
) -> np.ndarray:
    """The whole Gaussian part, several times as fast as `gaussian`. It is NaN where a term is infinite."""
    with jax.enable_x64(True), jax.default_device(cpu_device()):
        total = jnp.asarray(np.zeros((len(mean_p), len(mean_q))))
        for block in blocks(mean_p.shape[1], _GROUP):
            # The last group is filled with standard normals, whose terms are 0.
            padding = ((0, block.start + _GROUP - block.stop), (0, 0))
            x, log_p, y, log_q = (
                np.pad(field[:, block].T.astype(float, order="C"), padding)
                for field in (mean_p, log_std_p, mean_q, log_std_q)
            )
            kernel = _GaussianKernel.of(x, log_p, y, log_q, excess)
            total = _add_group(total, kernel, log_p.sum(axis=0), log_q.sum(axis=0))
        return np.asarray(total)


@jax.jit
def _add_group(total: jax.Array, kernel: _GaussianKernel, sums_p: jax.Array, sums_q: jax.Array) -> jax.Array:
    """Adds the fractions over a common denominator, so that all features share one division and logarithm."""
    numerator, denominator = jnp.zeros(()), jnp.ones(())
    for feature in range(_GROUP):
        square, mixed = kernel.square_and_mixed(feature, slice(None))
        numerator = numerator * mixed + square * kernel.precision_q[feature] * denominator
        denominator *= jnp.where(mixed > _POLE, mixed, jnp.nan)
    return total + kernel.total(numerator / denominator, jnp.log(denominator), sums_p[:, None] - sums_q)


@np.errstate(all="ignore")
def dirichlet(log_alpha_p: np.ndarray, log_alpha_q: np.ndarray, excess: float) -> TermSums:
    """The Dirichlet part, with a term for each component: [P, K] and [Q, K] -> [P, Q].

    The finite sum is the divergence between Dirichlets over the components whose terms are finite. One that
    both sides mask (`log_alpha = -inf`) has no term, and a lone component's weight is always 1.
    """
    log_a = log_alpha_p.T.astype(float, order="C")[:, :, None]
    log_b = log_alpha_q.T.astype(float, order="C")[:, None]
    share = excess * np.expm1(log_b - log_a)
    finite = (share < 1 - _POLE) & np.isfinite(log_a) & np.isfinite(log_b)
    present, kept = ((log_a != -np.inf) | (log_b != -np.inf)).sum(axis=0), finite.sum(axis=0)
    sides = [log_a, log_b, log_a + np.log1p(-share)]
    if not finite.all():
        sides = [np.where(finite, side, -np.inf) for side in sides]
    own_log_share, own_rest = _split_log_beta(sides[0])

    def kl_to(log_alpha: np.ndarray) -> np.ndarray:
        # The x ln x parts of the lgammas are cancelled algebraically, leaving terms that are never negative.
        log_share, rest = _split_log_beta(log_alpha)
        t = own_log_share - log_share
        return np.sum(np.exp(log_alpha) * (np.expm1(t) - t), axis=0, where=finite) + rest - own_rest

    # In an exponential family, D(a || b) = KL(a || b) + KL(a || a + excess (a - b)) / excess.
    total = kl_to(sides[1]) + kl_to(sides[2]) / excess
    return TermSums(np.where(kept > 1, total, 0.0), np.where(present > 1, present - kept, 0))


def _split_log_beta(log_alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ln Beta(alpha) = sum(alpha * log_share) + rest, over the first axis. Returns log_share and rest.

    An unclipped pseudo-count may be e^80, where a difference of lgammas is all rounding error.
    """
    peak = log_alpha.max(axis=0)
    below = log_alpha - peak
    log_sum = np.log(np.exp(below).sum(axis=0))
    rest = np.sum(_lgamma_rest(log_alpha), axis=0, where=log_alpha != -np.inf)
    return below - log_sum, rest - _lgamma_rest(peak + log_sum)


def _lgamma_rest(log_x: np.ndarray) -> np.ndarray:
    """lgamma(x) - x ln x + x, by Stirling's series where that is the more accurate."""
    x = np.exp(log_x)
    stirling = (math.log(2 * math.pi) - log_x) / 2 + 1 / (12 * x)
    return np.where(x > 1e3, stirling, special.gammaln(x + 1) - (x + 1) * log_x + x)


def _shared(field: np.ndarray) -> bool:
    """Whether every row has the same finite values."""
    return bool(np.isfinite(field[0]).all() and (field.min(axis=0) == field.max(axis=0)).all())
