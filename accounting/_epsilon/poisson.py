"""From a noise multiplier to epsilon and back, for DP-SGD on Poisson samples."""

import functools
import math
from collections.abc import Callable

from scipy import optimize

from _dp_io import checks
from accounting._epsilon import gaussian_sums
from accounting._epsilon.composition import composed_epsilon
from accounting._epsilon.events import PoissonSteps

_MIN_NOISE, _MAX_NOISE = 0.01, 1e9
_TOLERANCE = 1e-4


def poisson_epsilon(
    noise_multiplier: float, *, delta: float, sampling_rate: float, steps: int, adjacency: str
) -> float:
    """An upper bound on the epsilon of `steps` noisy sums over Poisson samples. Needs the `poisson` extra.

    It holds only if each record enters each sum independently and secretly, and the steps' noise is
    independent. Shuffled batches are not Poisson samples. `dp_jax.Plan` sees to all of this.

    The bound is within 1% of the truth while delta is well above 2e-15 a step. For a smaller delta it is
    looser, and never smaller than for a greater one.

    >>> round(poisson_epsilon(1.0, delta=1e-5, sampling_rate=0.01, steps=1000, adjacency="add_remove"), 2)
    1.83

    Args:
        noise_multiplier: The noise's standard deviation on each sum, in clip norms.
        delta: The probability allowed beyond the epsilon bound.
        sampling_rate: Each record's chance of being in each sum.
        steps: The number of sums.
        adjacency: "add_remove", "zero_out" or "replace_one".
    """
    event = PoissonSteps(noise_multiplier=noise_multiplier, sampling_rate=sampling_rate, steps=steps)
    return composed_epsilon([event], delta=delta, adjacency=adjacency)


def poisson_noise_multiplier(
    epsilon: float, *, delta: float, sampling_rate: float, steps: int, adjacency: str
) -> float:
    """The least noise multiplier, to 0.01% and not under 0.01, whose `poisson_epsilon` meets `epsilon`."""

    def spent(noise: float) -> float:
        return poisson_epsilon(
            noise, delta=delta, sampling_rate=sampling_rate, steps=steps, adjacency=adjacency
        )

    return calibrate(spent, epsilon, start=first_guess(epsilon, delta, sampling_rate, steps, adjacency))


def first_guess(epsilon: float, delta: float, sampling_rate: float, steps: int, adjacency: str) -> float:
    """The noise multiplier by the central limit theorem (arXiv 1911.11607). It is close, but no bound."""
    run = PoissonSteps(noise_multiplier=1, sampling_rate=sampling_rate, steps=steps)
    single = gaussian_sums.noise_multiplier(epsilon, delta=delta, adjacency=adjacency)
    ratio = min(max(single * run.sampling_rate * math.sqrt(run.steps), 1e-100), 1e100)
    return 1 / math.sqrt(math.log1p(ratio**-2))


def calibrate(spent: Callable[[float], float], epsilon: float, *, start: float) -> float:
    """The least noise multiplier, to the tolerance, whose `spent(noise)` is at most `epsilon`.

    It returns a value that was tried and met the target, never the root finder's estimate, which may not.
    """
    epsilon = checks.positive("epsilon", epsilon)
    enough: list[float] = []

    @functools.cache
    def excess(log_noise: float) -> float:
        found = spent(noise := math.exp(log_noise))
        if found <= epsilon:
            enough.append(noise)
        return math.log(min(max(found / epsilon, 1e-3), 1e3))

    def within(log_noise: float) -> float:
        return min(max(log_noise, math.log(_MIN_NOISE)), math.log(_MAX_NOISE))

    # Step away from the start, doubling the stride, until the target lies between `near` and `far`.
    near = within(math.log(start))
    stride = 0.1 if excess(near) > 0 else -0.1
    while (excess(far := within(near + stride)) > 0) == (stride > 0):
        if far == near and enough:
            return min(enough)
        if far == near:
            raise ValueError(f"no noise multiplier reaches epsilon {epsilon:g} at this delta; raise delta")
        near, stride = far, 2 * stride
    optimize.brentq(excess, near, far, xtol=_TOLERANCE / 2)
    return min(enough)
