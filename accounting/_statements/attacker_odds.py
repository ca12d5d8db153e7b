"""How well the best attacker can tell two values of a record apart, as upper bounds."""

import math
from typing import NamedTuple

from scipy import special

from accounting._epsilon import gaussian_curve

FALSE_ALARMS = 0.01


class Odds(NamedTuple):
    accuracy: float  # of a guess between two equally likely values
    detection: float  # of a test that raises `FALSE_ALARMS`


def of_gaussian(epsilon: float, delta: float) -> Odds:
    """For Gaussian noise with this guarantee (arXiv 1905.02383). Delta covers a missing tail."""
    mu = gaussian_curve.mu_of(epsilon, delta) * (1 + 1e-9)
    odds = special.ndtr([mu / 2, special.ndtri(FALSE_ALARMS) + mu]) + delta
    return Odds(*map(min, odds.tolist(), of_any(epsilon, delta)))


def of_any(epsilon: float, delta: float) -> Odds:
    """For any mechanism with this guarantee (arXiv 1311.0776)."""
    ratio = math.exp(-min(epsilon, 700))
    detection = min(FALSE_ALARMS / ratio + delta, 1 - ratio * max(1 - FALSE_ALARMS - delta, 0))
    return Odds((1 + delta * ratio) / (1 + ratio), detection)
