"""Two measures of a model that need no labels, and how uncertain their differences are."""

import math
from typing import NamedTuple

import numpy as np

from tta_jax._verdict.statistics import Layout

_REDRAWS = 200
# Added to the room above chance, which is nil for a collapsed model: a constant, and deviations of a share.
_LEAST_ROOM, _ROOM_FOR_NOISE = 0.02, 10


class Measure(NamedTuple):
    model: float
    source: float
    error: float  # the standard error of their difference, from noise and sampling

    @property
    def change(self) -> float:
        return self.model - self.source


class Measures(NamedTuple):
    changed: float  # the share of predictions that differ
    noise_in_changed: float
    agreement: Measure  # between an image's two views, corrected for chance
    misplaced: Measure  # the share of predictions that the expected class shares leave no room for
    predicted: np.ndarray  # [2, classes]
    resolution: np.ndarray  # [classes] the least difference in a share that is not chance


def measure(noisy: np.ndarray, layout: Layout, noise_multiplier: float, expected: np.ndarray) -> Measures:
    """From a noisy sum that holds clearly more records than noise, and the `expected` shares [classes]."""
    records = float(layout.usable(noisy))
    noise = layout.noise_in_share(noise_multiplier, records)
    # The largest of K normal errors is about sqrt(2 ln K) deviations.
    resolution = np.sqrt(2 * math.log(layout.classes) * (noise**2 + expected * (1 - expected) / records))

    # Row 0 is the sum itself. The others get public noise on top, which shows how far noise moves a measure.
    redraws = np.random.default_rng(0).normal(0, noise_multiplier, (_REDRAWS, layout.size))
    rates = layout.rates(np.vstack([noisy, noisy + redraws]))
    stable = rates.stable.clip(0, 1)
    shares = rates.predicted.clip(0, 1) if layout.multi_label else _nearest_distribution(rates.predicted)
    chance = _chance(shares, layout.multi_label)
    room = 1 - chance + _LEAST_ROOM + _ROOM_FOR_NOISE * noise
    changed = float(rates.changed[0].clip(0, 1))
    return Measures(
        changed,
        float(rates.changed.std()),
        _with_error((stable - chance) / room, np.sum(stable[0] * (1 - stable[0]) / room[0] ** 2) / records),
        _with_error(_misplaced(shares, expected, resolution, layout.multi_label), changed / records),
        shares[0],
        resolution,
    )


def _with_error(redrawn: np.ndarray, sampling_variance: float) -> Measure:
    model, source = redrawn[0].tolist()
    return Measure(model, source, math.sqrt(np.var(redrawn[:, 0] - redrawn[:, 1]) + sampling_variance))


def _nearest_distribution(noisy: np.ndarray) -> np.ndarray:
    """The Euclidean projection of [..., K] onto the simplex (Duchi et al. 2008)."""
    descending = -np.sort(-noisy, axis=-1)
    levels = (descending.cumsum(axis=-1) - 1) / np.arange(1, noisy.shape[-1] + 1)
    return np.maximum(noisy - levels.max(axis=-1, keepdims=True), 0)


def _chance(shares: np.ndarray, multi_label: bool) -> np.ndarray:
    """How often two unrelated images get the same prediction. Labels are taken to be independent."""
    if multi_label:
        return np.prod(shares**2 + (1 - shares) ** 2, axis=-1)
    return np.sum(shares**2, axis=-1)


def _misplaced(
    shares: np.ndarray, expected: np.ndarray, resolution: np.ndarray, multi_label: bool
) -> np.ndarray:
    """Predictions beyond a class's expected share must be wrong, and so must a label's missing ones.

    A class too rare to measure gets the resolution as its limit, or a thousand of them would be all noise.
    """
    slack = np.hypot(expected, resolution) - expected
    if multi_label:  # all the labels' errors may fall on the same images
        return np.maximum(np.abs(shares - expected) - slack, 0).max(axis=-1)
    return np.maximum(shares - expected - slack, 0).sum(axis=-1)
