"""How common each class is, from released rows, with a 95% interval.

Each row gives an unbiased estimate of its own class as a one-hot row, so the mean of these estimates the
shares. A randomised label gives one by itself. A vector needs a `Counter`, which corrects for the sender's
mistakes too, as in black-box shift estimation (Lipton, Wang and Smola, arXiv 1802.03916).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

_DEVIATIONS = special.ndtri(0.975)
# A sample variance is too low when something rare happens not to occur. As in Agresti and Coull's interval
# (1998), each one is taken as if it had this many further rows that are far from the mean.
_PSEUDO_ROWS = 2


class Share(NamedTuple):
    """A class's share of the rows, as a fraction, with the ends of its 95% interval."""

    estimate: float
    low: float
    high: float


class Counter(NamedTuple):
    """An affine map under which each class's mean vector is its one-hot row.

    The means were measured on labelled rows, so they have errors of their own.
    """

    weights: np.ndarray  # [D, K]
    offset: np.ndarray  # [K]
    variances: np.ndarray  # [K, K]: of the mapped mean of class y, in column k

    def one_hot_estimates(self, vectors: np.ndarray) -> np.ndarray:
        estimates: np.ndarray = vectors @ self.weights + self.offset
        return estimates


def counter(vectors: np.ndarray, counts: np.ndarray, count_noise: float = 0.0) -> Counter | None:
    """None if the classes' means are too few or too alike to tell every mix of classes from every other.

    Args:
        vectors: [N, D], without noise.
        counts: [N, K]: how many rows of each class have each vector.
        count_noise: The deviation of the noise on each of `counts`, if they are private.
    """
    classes, sizes = counts.shape[1], np.maximum(counts.sum(axis=0), 1)
    means = counts.T @ vectors / sizes[:, None]
    centre, one_hot = means.mean(axis=0), np.eye(classes)
    # The centred means add up to zero, so at best all but one of their singular values are above rounding.
    left, values, right = np.linalg.svd(means - centre, full_matrices=False)
    if np.sum(values > 1e-6 * np.abs(vectors).max()) < classes - 1:
        return None
    weights = (right[: classes - 1].T / values[: classes - 1]) @ left[:, : classes - 1].T
    offset = 1 / classes - centre @ weights
    mapped = vectors @ weights + offset
    trust = counts + count_noise**2
    squared_misses = trust.T @ mapped**2 + one_hot * (trust * (1 - 2 * mapped)).sum(axis=0)
    one_mistake = one_hot + (1 - one_hot) / (classes - 1)
    return Counter(weights, offset, (squared_misses + _PSEUDO_ROWS * one_mistake) / sizes[:, None] ** 2)


def shares(one_hot_estimates: np.ndarray, variances: np.ndarray | None = None) -> list[Share]:
    """The shares from each row's estimate, [N, K]. `variances` are those of the `Counter` that made them."""
    rows, mean = len(one_hot_estimates), one_hot_estimates.mean(axis=0)
    squares = np.square(one_hot_estimates - mean)
    variance = (squares.sum(axis=0) + _PSEUDO_ROWS * max(squares.max(), 1)) / rows**2
    estimate = _nearest_shares(mean)
    if variances is not None:
        variance += estimate**2 @ variances
    margin = _DEVIATIONS * np.sqrt(variance)
    # The mean can leave [0, 1], and the interval is widened to hold the estimate that is brought back.
    low = np.maximum(np.minimum(np.minimum(mean, 1) - margin, estimate), 0)
    high = np.minimum(np.maximum(np.maximum(mean, 0) + margin, estimate), 1)
    return [Share(*map(float, three)) for three in zip(estimate, low, high, strict=True)]


def _nearest_shares(values: np.ndarray) -> np.ndarray:
    """The Euclidean projection onto the values that are not negative and add up to 1."""
    levels = (np.cumsum(np.sort(values)[::-1]) - 1) / np.arange(1, len(values) + 1)
    nearest: np.ndarray = np.clip(values - levels.max(), 0, 1)
    return nearest
