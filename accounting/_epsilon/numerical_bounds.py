"""Upper bounds on epsilon where there is no closed form, from dp-accounting.

No bound rises as delta grows, so the least of them does not either.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from _dp_io import extras
from accounting._epsilon.events import PoissonSteps, PureReleases

_Event = PoissonSteps | PureReleases

# Each step's curve and each Fourier transform is good to about 1e-16 of delta, and composing adds the errors.
_ROUNDING_PER_STEP = 2e-15
_DEVIATIONS = 8.6  # of the noise, past which a step's loss counts as infinite
_CELLS_PER_SPREAD = 16  # a cell of width h adds at most h^2 / 4 to the variance of a step's loss
_MIN_CELLS, _MAX_CELLS, _MAX_COMPOSED_CELLS = 4_000, 40_000, 600_000
_LOSSES = (1e-11, 600.0)  # a step's range of losses must lie between these for float64 to resolve it
_ORDERS = np.unique(np.geomspace(2, 512, 32).round())  # dp-accounting's fractional orders may not converge


def _library() -> Any:
    return extras.load(
        "dp_accounting", extra="poisson", needed_for="Poisson accounting, or a mix of mechanisms,"
    )


class _LossSize(NamedTuple):
    """The rough size of one step's privacy loss. It only chooses the grid, and any grid is sound."""

    spread: float  # about its standard deviation
    reach: float  # the width of its range
    steps: int


def _loss_size(event: _Event, replace: bool) -> _LossSize:
    if isinstance(event, PureReleases):
        mean = event.uses * math.tanh(event.epsilon / 2)
        return _LossSize(0.0, 2 * event.epsilon * min(event.uses, mean + 10 * math.sqrt(event.uses)), 0)
    rate, mu = event.sampling_rate, 1 / event.noise_multiplier
    rare = rate * math.sqrt(math.expm1(min(mu**2, 700)))
    spread = min(rare, math.sqrt(rate) * (mu + mu**2 / 2))
    if replace:
        spread *= 2
    exponent = mu * (_DEVIATIONS + mu / 2)
    reach = math.log1p(rate * math.expm1(exponent)) if exponent < 700 else math.inf
    return _LossSize(spread, 2 * (exponent if rate == 1 else reach), event.steps)


@functools.lru_cache(maxsize=4)
def _distribution(events: tuple[_Event, ...], replace: bool) -> tuple[Any, float] | None:
    """The composed privacy loss distribution and an epsilon past its end, or None if it is out of range."""
    library, sizes = _library(), [_loss_size(event, replace) for event in events]
    reach = max(size.reach for size in sizes)
    if not _LOSSES[0] < reach < _LOSSES[1]:
        return None
    steps = sum(size.steps for size in sizes)
    variance = sum(size.steps * size.spread**2 for size in sizes)
    # The second term is the width that dp-accounting's coarse Chernoff bounds keep.
    span = 20 * math.sqrt(variance) + variance * (1 + 1 / reach) + 4 * sum(size.reach for size in sizes)
    cell = min(math.sqrt(variance / steps) / _CELLS_PER_SPREAD if steps else math.inf, reach / _MIN_CELLS)
    cell = max(cell, reach / _MAX_CELLS, span / _MAX_COMPOSED_CELLS)
    if cell > reach / 100:
        return None
    make, relation = library.pld.privacy_loss_distribution, library.NeighboringRelation

    def composed(event: _Event) -> Any:
        if isinstance(event, PureReleases):
            return make.PrivacyLossDistribution.create_from_rounded_probability(
                *_responses(event, cell), cell
            )
        step = make.from_gaussian_mechanism(
            event.noise_multiplier,
            sampling_prob=event.sampling_rate,
            value_discretization_interval=cell,
            log_mass_truncation_bound=math.log(math.erfc(_DEVIATIONS / math.sqrt(2))),
            neighboring_relation=relation.REPLACE_ONE if replace else relation.ADD_OR_REMOVE_ONE,
        )
        return step if event.steps == 1 else step.self_compose(event.steps)

    distribution = functools.reduce(lambda first, second: first.compose(second), map(composed, events))
    return distribution, 2 * span + 40 * reach


def _responses(event: PureReleases, cell: float) -> tuple[dict[int, float], float]:
    """The chance of each loss, rounded up to cells, and of an infinite one.

    No pure release is worse than randomised response (arXiv 1311.0776), whose true answers are binomial.
    """
    uses, chance = event.uses, special.expit(event.epsilon)
    middle, width = uses * chance, 5 * math.sqrt(uses)
    true = np.arange(max(0, math.floor(middle - width)), min(uses, math.ceil(middle + width)) + 1)
    beyond = np.where(true < uses, special.betainc(true + 1, np.maximum(uses - true, 1), chance), 0.0)
    masses: dict[int, float] = collections.defaultdict(float)
    for loss, mass in zip((2 * true - uses) * event.epsilon, -np.diff(beyond, prepend=1.0), strict=True):
        masses[math.floor(loss / cell) + 1] += mass
    return masses, float(beyond[-1])


def by_loss_distribution(events: Sequence[_Event], *, delta: float, replace: bool) -> float:
    """The tight bound (arXiv 2207.04380); infinite for a delta that rounding could hide.

    Neither the grid nor the bisection's starting interval depends on delta, so a greater delta can never
    give a greater epsilon.
    """
    steps = sum(1 if isinstance(event, PureReleases) else event.steps for event in events)
    left = delta - _ROUNDING_PER_STEP * (steps + 5)
    if left <= 0 or (found := _distribution(tuple(events), replace)) is None:
        return math.inf
    distribution, high = found

    def holds(epsilon: float) -> bool:
        return bool(distribution.get_delta_for_epsilon(epsilon) <= left)

    if not holds(high):
        return math.inf
    if holds(0.0):
        return 0.0
    low = high * 1e-12
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def by_renyi(events: Sequence[PoissonSteps], *, delta: float, replace: bool) -> float:
    """A looser bound that holds for any delta (arXiv 1908.10530)."""
    library = _library()
    accountant = library.rdp.RdpAccountant(_ORDERS)
    for event in events:
        step = library.GaussianDpEvent(event.noise_multiplier)
        accountant.compose(library.PoissonSampledDpEvent(event.sampling_rate, step), event.steps)
    # dp-accounting reads a divergence that has rounded to 0 as an epsilon of 0, so the conversion is here
    # (arXiv 2004.00010), with each step's rounding added.
    divergences = np.maximum(accountant.rdp, 0) + 1e-12 * sum(event.steps for event in events)
    orders = _ORDERS
    if replace:  # a removal and then an addition, by the weak triangle inequality (arXiv 1702.07476)
        orders = _ORDERS[1:] / 2
        divergences = divergences[1:] * (1 + (orders - 0.5) / (orders - 1))
    bounds = divergences + np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1)
    return max(float(np.nan_to_num(bounds, nan=np.inf, posinf=np.inf).min()), 0.0)
