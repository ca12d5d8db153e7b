"""From a noise multiplier to epsilon and back, for Gaussian noise on a sum of clipped records."""

import math

from _dp_io import checks
from accounting._epsilon import gaussian_curve

_SENSITIVITY = {"replace_one": 2.0, "add_remove": 1.0, "zero_out": 1.0}


def sensitivity(adjacency: str, uses: int, independent: bool) -> float:
    """How far one record can move all the sums that it enters, in clip norms."""
    if not isinstance(adjacency, str) or adjacency not in _SENSITIVITY:
        raise ValueError(f"adjacency must be one of {', '.join(_SENSITIVITY)}, got {adjacency!r}")
    if not isinstance(independent, bool):
        raise ValueError(f"independent must be True or False, got {independent!r}")
    uses = checks.integer("uses", uses)
    return _SENSITIVITY[adjacency] * (math.sqrt(uses) if independent else uses)


def epsilon(
    noise_multiplier: float,
    *,
    delta: float,
    adjacency: str = "replace_one",
    uses: int = 1,
    independent: bool = False,
) -> float:
    """The exact epsilon of a noisy sum, rounded up; infinite without noise.

    >>> round(epsilon(2.0, delta=1e-6), 4)
    4.8866

    Args:
        noise_multiplier: The noise's standard deviation on the sum, in clip norms.
        delta: The probability allowed beyond the epsilon bound.
        adjacency: "replace_one" (sensitivity 2 clip norms), "add_remove" or "zero_out" (1).
        uses: How many times one record appears, in one sum or in several.
        independent: Declares that the sums have independent noise and that each holds the record at
            most once. The uses then add in quadrature instead of linearly.
    """
    noise = checks.non_negative("noise_multiplier", noise_multiplier)
    delta = checks.probability("delta", delta)
    shift = sensitivity(adjacency, uses, independent)
    return gaussian_curve.epsilon_of(shift / noise, delta) if noise else math.inf


def noise_multiplier(
    epsilon: float,
    *,
    delta: float,
    adjacency: str = "replace_one",
    uses: int = 1,
    independent: bool = False,
) -> float:
    """The least noise multiplier that achieves `epsilon`, rounded up. Arguments are as in `epsilon`.

    >>> round(noise_multiplier(10.0, delta=1e-6), 4)
    1.0822
    """
    mu = gaussian_curve.mu_of(checks.positive("epsilon", epsilon), checks.probability("delta", delta))
    return sensitivity(adjacency, uses, independent) / mu
