"""One epsilon for everything that a record passes through."""

import math
from collections.abc import Iterable

from _dp_io import checks
from accounting._epsilon import gaussian_curve, gaussian_sums, numerical_bounds
from accounting._epsilon.events import Event, GaussianSums, PoissonSteps, PureReleases

_NOISE_RANGE = (1e-6, 1e12)  # the range that the numerical bounds can take
_ROUND_UP = 1 + 1e-15  # covers the rounding of one sum or product


def composed_epsilon(mechanisms: Iterable[Event], *, delta: float, adjacency: str) -> float:
    """The epsilon of several mechanisms together, rounded up. Each may depend on the outputs before it.

    Their noise and sampling must be independent of each other. Gaussian sums alone have an exact answer;
    any other mix needs the `poisson` extra.

    >>> parts = [GaussianSums(noise_multiplier=2.0), PureReleases(epsilon=1.0)]
    >>> round(composed_epsilon(parts, delta=1e-6, adjacency="replace_one"), 2)
    5.82

    Args:
        mechanisms: Any number of `GaussianSums`, `PoissonSteps` and `PureReleases`.
        delta: The probability allowed beyond the epsilon bound.
        adjacency: As in `epsilon`. It applies to every mechanism.
    """
    delta = checks.probability("delta", delta)
    shift = gaussian_sums.sensitivity(adjacency, 1, independent=False)
    events = list(mechanisms)
    if not events or not all(isinstance(event, Event) for event in events):
        raise ValueError(f"give one or more of GaussianSums, PoissonSteps and PureReleases, got {events!r}")
    pure = [event for event in events if isinstance(event, PureReleases)]
    noisy = [event for event in events if not isinstance(event, PureReleases)]
    if not all(event.noise_multiplier for event in noisy):
        return math.inf

    sampled = [event for event in noisy if isinstance(event, PoissonSteps) and event.sampling_rate < 1]
    added = math.fsum(event.epsilon * event.uses for event in pure) * _ROUND_UP
    # Sampling only helps, so the exact curve of the same sums without it is a bound too.
    best = gaussian_curve.epsilon_of(shift * math.hypot(*map(_mu, noisy)), delta) + added
    if not sampled and not pure:
        return best

    runs = [(event.noise_multiplier, event.sampling_rate, event.steps) for event in sampled]
    if mu := math.hypot(*(_mu(event) for event in noisy if event not in sampled)):
        runs.append((1 / (mu * _ROUND_UP), 1, 1))
    if any(noise < _NOISE_RANGE[0] for noise, _, _ in runs):
        return best
    steps = [
        PoissonSteps(noise_multiplier=min(noise, _NOISE_RANGE[1]), sampling_rate=rate, steps=count)
        for noise, rate, count in runs
    ]
    replace = adjacency == "replace_one"
    best = min(best, numerical_bounds.by_loss_distribution([*steps, *pure], delta=delta, replace=replace))
    if sampled:
        best = min(best, numerical_bounds.by_renyi(steps, delta=delta, replace=replace) + added)
    return best


def _mu(event: GaussianSums | PoissonSteps) -> float:
    """The sensitivity over the noise's deviation, for adding a record that is sampled at every step."""
    if isinstance(event, PoissonSteps):
        sensitivity = gaussian_sums.sensitivity("add_remove", event.steps, independent=True)
    else:
        sensitivity = gaussian_sums.sensitivity("add_remove", event.uses, event.independent)
    return sensitivity / event.noise_multiplier
