"""Telling two worlds apart from a run's outputs, and the epsilon that a test's errors prove."""

import dataclasses
from typing import Self

import numpy as np
from scipy import special

_MOST_RAW_FEATURES = 128
_LEVELS = 8


@dataclasses.dataclass(frozen=True)
class _Features:
    """A few numbers for each run: its standardised outputs, or their projection, and their mean squares."""

    centre: np.ndarray
    scale: np.ndarray
    gap: np.ndarray

    @classmethod
    def fit(cls, first: np.ndarray, second: np.ndarray) -> Self:
        both = np.concatenate([first, second])
        scale = np.where(np.ptp(both, axis=0) > 0, both.std(axis=0), np.inf)
        return cls(both.mean(axis=0), scale, (first.mean(axis=0) - second.mean(axis=0)) / scale)

    def __call__(self, runs: np.ndarray) -> np.ndarray:
        x = (runs - self.centre) / self.scale
        where = x.reshape(len(x), -1) if x[0].size <= _MOST_RAW_FEATURES else np.sum(x * self.gap, axis=2)
        return np.concatenate([where, np.mean(x**2, axis=2)], axis=1)


@dataclasses.dataclass(frozen=True)
class Distinguisher:
    """Fisher's linear discriminant. It learns how steps and tensors covary, and so finds shared noise."""

    features: _Features
    weights: np.ndarray
    separation: float  # the squared distance between the worlds, in deviations
    thresholds: np.ndarray  # [2, K]: on the score for the first world, and on its negative for the second

    @classmethod
    def fit(cls, first: np.ndarray, second: np.ndarray) -> Self:
        """From the outputs [runs, steps, values] of each world."""
        # A projection fits the runs that it was learned from, so the thresholds must come from others.
        half = len(first) // 2
        features, rest = (
            _Features.fit(first[:half], second[:half]),
            half * (first[0].size > _MOST_RAW_FEATURES),
        )
        a, b = features(first[rest:]), features(second[rest:])
        gap, within = a.mean(axis=0) - b.mean(axis=0), (np.cov(a.T) + np.cov(b.T)) / 2
        weights = np.linalg.solve(within + np.diag(1e-6 * (np.diag(within) + gap**2) + 1e-12), gap)
        a, b = a @ weights, b @ weights
        levels, middle = 1 - np.geomspace(0.5, 1 / len(a), _LEVELS), (a.mean() + b.mean()) / 2
        thresholds = np.array([[middle, *np.quantile(b, levels)], [-middle, *np.quantile(-a, levels)]])
        return cls(features, weights, float(gap @ weights), thresholds)

    def alarms(self, runs: np.ndarray) -> np.ndarray:
        """How many of these runs pass each threshold."""
        scores = self.features(runs) @ self.weights
        return np.sum(np.stack([scores, -scores])[:, None] > self.thresholds[..., None], axis=2)


def lower_bound(
    first: np.ndarray, second: np.ndarray, runs: int, *, delta: float, confidence: float
) -> float:
    """The epsilon proved by each world's `alarms`, over fresh `runs` whose worlds a fair coin chose.

    Under (epsilon, delta)-DP, any test has exp(epsilon) >= (true rate / false rate) (1 - delta / true rate).
    An alarm is true with odds of exactly that first ratio, so both factors have Clopper-Pearson bounds. All
    the thresholds' bounds share the chance of being wrong.
    """
    true, false = np.stack([first[0], second[1]]), np.stack([second[0], first[1]])
    true, false, risk = true[true > 0], false[true > 0], (1 - confidence) / true.size
    share = special.betaincinv(true, false + 1, 0.99 * risk)
    true_rate = 2 * special.betaincinv(true, runs - true + 1, 0.01 * risk)
    return float(np.log(np.max(share / (1 - share) * (1 - delta / true_rate), initial=1.0)))
