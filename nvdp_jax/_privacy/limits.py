"""The public limits that a release is held to: a box of posteriors, or a spherical cap."""

import dataclasses
import math

from _dp_io import checks
from nvdp_jax._privacy import spherical_cap

Range = tuple[float, float]

PAPERS_ORDER = 1.1

# Within these limits a value and its square fit in float32.
LEAST, MOST = 1e-15, 1e15
# The rounding error of the Gamma sampler's acceptance test grows with alpha.
_MOST_ALPHA = 1e6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bounds:
    """The box that a posterior is clipped into. `certified_epsilon` depends on nothing else.

    >>> Bounds(slots=4, dim=8, mean_norm=0.5, std=(1.0, 1.1), alpha=(0.8, 1.0)).std
    (1.0, 1.1)

    Attributes:
        slots: How many slots every input releases. The constant prior slot is not one of them.
        dim: The length of a slot's vector.
        mean_norm: The greatest Euclidean norm of a slot's mean.
        std: (low, high) for every standard deviation. An infinite high is allowed, and certifies nothing.
        alpha: (low, high) for every pseudo-count, or None to release no weights. A low of 0 is allowed, and
            certifies nothing given two slots or more.
    """

    slots: int
    dim: int
    mean_norm: float
    std: Range = (1.0, 1.0)
    alpha: Range | None = None

    def __post_init__(self) -> None:
        checks.store(
            self,
            slots=checks.integer("slots", self.slots),
            dim=checks.integer("dim", self.dim),
            mean_norm=_size("mean_norm", self.mean_norm, MOST, also=0.0),
            std=_range("std", self.std, MOST, open_high=math.inf),
            alpha=None if self.alpha is None else _range("alpha", self.alpha, _MOST_ALPHA, open_low=0.0),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cap:
    """Releases each slot's direction as a unit vector, with pure epsilon-local DP (arXiv 1812.00984).

    Attributes:
        slots: How many slots every input releases.
        dim: The length of a slot's vector, at least 2.
        epsilon: The cost of all slots together. They share it equally, and one slot may take at most 500.
    """

    slots: int
    dim: int
    epsilon: float

    def __post_init__(self) -> None:
        checks.store(
            self,
            slots=checks.integer("slots", self.slots),
            dim=checks.integer("dim", self.dim, least=2),
            epsilon=checks.positive("epsilon", self.epsilon),
        )
        spherical_cap.check_epsilon(self.epsilon / self.slots)


def published_bounds(
    *,
    slots: int,
    dim: int,
    mean_norm: float,
    alpha_max: float,
    alpha_min: float = 0.0,
    order: float = PAPERS_ORDER,
) -> Bounds:
    """The clipping rules of arXiv 2603.09583. Their certified epsilon is infinite.

    The rules give the deviation a floor, sqrt((order - 1) / order), but no ceiling, so two inputs can
    still be infinitely far apart at every order.
    """
    order = check_order(order)
    floor = math.sqrt((order - 1) / order)
    return Bounds(
        slots=slots, dim=dim, mean_norm=mean_norm, std=(floor, math.inf), alpha=(alpha_min, alpha_max)
    )


def check_order(order: object) -> float:
    if (checked := checks.number("order", order)) <= 1:
        raise ValueError(f"order must be greater than 1, got {order!r}")
    return checked


def _size(name: str, value: object, most: float, *, also: float | None) -> float:
    if also == math.inf and isinstance(value, float) and value == math.inf:
        return math.inf
    checked = checks.number(name, value)
    if checked != also and not LEAST <= checked <= most:
        choice = "" if also is None else f"be {also:g} or "
        raise ValueError(f"{name} must {choice}lie between {LEAST:g} and {most:g}, got {value!r}")
    return checked


def _range(
    name: str, pair: object, most: float, *, open_low: float | None = None, open_high: float | None = None
) -> Range:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{name} must be a pair (low, high), got {pair!r}")
    low = _size(f"the low end of {name}", pair[0], most, also=open_low)
    high = _size(f"the high end of {name}", pair[1], most, also=open_high)
    if low > high:
        raise ValueError(f"{name} must be a pair (low, high) with low <= high, got {pair!r}")
    return low, high
