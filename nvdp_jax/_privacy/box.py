"""The "gaussian" and "nvib" mechanisms: clip a posterior into a box, then sample it."""

import dataclasses
import math
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from _dp_io import checks
from accounting._shared import Cost, gaussian_curve
from dp_jax._shared import HostRandom
from dp_jax._shared import grid as noise_grid
from nvdp_jax._privacy import box_certificate
from nvdp_jax._privacy.limits import PAPERS_ORDER, Limits, Sampler, check_order, round_to_grid
from nvdp_jax._privacy.posteriors import Posterior, Sample, check_size, reparameterised, widen

Range = tuple[float, float]

# Within these limits a value and its square fit in float32.
_LEAST, _MOST = 1e-15, 1e15
# The rounding error of the Gamma sampler's acceptance test grows with alpha.
_MOST_ALPHA = 1e6
# Rounding can leave a clipped mean's norm just above the limit. This factor brings it back inside.
_INSIDE = 1 - 2.0**-40
# Ranges for the deviations and pseudo-counts cost epsilon, which shortens the means. The "nvib" mechanism
# keeps at least this share of the norm that the "gaussian" one allows.
_NVIB_KEPT_NORM = 0.85


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bounds(Limits):
    """The box that a posterior is clipped into. `certified_epsilon` depends on nothing else.

    >>> Bounds(slots=4, dim=8, mean_norm=0.5, std=(1.0, 1.1), alpha=(0.8, 1.0)).std
    (1.0, 1.1)

    Attributes:
        slots: How many components every input releases. The constant prior is not one of them.
        dim: The length of a component's vector.
        mean_norm: The greatest Euclidean norm of a component's mean.
        std: (low, high) for every standard deviation. An infinite high is allowed, and certifies nothing.
        alpha: (low, high) for every pseudo-count, or None to release no weights. A low of 0 is allowed, and
            certifies nothing given two components or more.
    """

    mean_norm: float
    std: Range = (1.0, 1.0)
    alpha: Range | None = None

    _pure = False

    def __post_init__(self) -> None:
        checks.store(
            self,
            slots=checks.integer("slots", self.slots),
            dim=checks.integer("dim", self.dim),
            mean_norm=_size("mean_norm", self.mean_norm, _MOST, also=0.0),
            std=_range("std", self.std, _MOST, open_high=math.inf),
            alpha=None if self.alpha is None else _range("alpha", self.alpha, _MOST_ALPHA, open_low=0.0),
        )

    @property
    def _name(self) -> str:
        return "gaussian" if self.std[0] == self.std[1] and not self._weighted else "nvib"

    @property
    def _weighted(self) -> bool:
        return self.alpha is not None

    def _sensitivity(self, releases: int) -> float:
        """How far apart the means of two inputs can be, over all components and releases."""
        return 2 * self.mean_norm * math.sqrt(self.slots * releases)

    def _epsilon(self, *, delta: float, releases: int = 1) -> float:
        if any(box_certificate.spreads(self)):
            return box_certificate.best_epsilon(self, delta=delta, releases=releases)
        return gaussian_curve.epsilon_of(self._sensitivity(releases) / self.std[0], delta)

    def _cost(self, *, delta: float) -> Cost:
        """A plain Gaussian mechanism is charged by its mu. Only a box with ranges uses up its `delta`."""
        if any(box_certificate.spreads(self)):
            return Cost(epsilon=self._epsilon(delta=delta), delta=delta)
        mu = self._sensitivity(1) / self.std[0]
        return Cost(mu_squared=mu * mu)

    def _split(self, releases: int, *, delta: float) -> Self:
        """The deviations and pseudo-counts become fixed, since every release would pay for their ranges."""
        if releases == 1:
            return self
        std = self._sensitivity(releases) / gaussian_curve.mu_of(self._epsilon(delta=delta), delta)
        alpha = None if self.alpha is None else (self.alpha[1], self.alpha[1])
        return dataclasses.replace(self, std=(std, std), alpha=alpha)

    def _release(self, random: HostRandom, posterior: Posterior) -> Sample:
        wide = Posterior._make(None if field is None else np.asarray(field, float) for field in posterior)
        mean, log_std, log_alpha = clip_with(np, wide, self)
        # exp(log(x)) can round to just outside a range, so the ranges are imposed again.
        std = np.clip(np.exp(log_std), *self.std)
        noisy = np.asarray(mean) * _INSIDE + std * random.normal(mean.shape)
        z = jnp.asarray(round_to_grid(noisy, noise_grid(self.std[0])), jnp.float32)
        if self.alpha is None or log_alpha is None:
            return Sample(z)
        low, high = self.alpha
        log_gamma = random.log_gamma(np.clip(np.exp(log_alpha), max(low, _LEAST), high))
        # Only the ratios are rounded, since the variates' total would reveal more than pi does.
        log_ratio = log_gamma - log_gamma.max(axis=-1, keepdims=True)
        least_deviation = min(math.sqrt(special.polygamma(1, high)), 1.0)
        log_ratio = round_to_grid(log_ratio, noise_grid(least_deviation))
        return Sample(z, jnp.asarray(special.log_softmax(log_ratio, axis=-1), jnp.float32))

    def _clip(self, posterior: Posterior) -> Posterior:
        return clip_with(jnp, widen(posterior), self)

    def _squash(self, posterior: Posterior) -> Posterior:
        """A sigmoid takes deviations and pseudo-counts into their ranges. A clamp would pass no gradient."""

        def into(ends: Range, value: jax.Array) -> jax.Array:
            return math.log(ends[0]) + math.log(ends[1] / ends[0]) * jax.nn.sigmoid(value)

        mean, log_std, log_alpha = posterior
        log_alpha = None if self.alpha is None or log_alpha is None else into(self.alpha, log_alpha)
        return self._clip(Posterior(self.mean_norm * mean, into(self.std, log_std), log_alpha))

    def _sampler(self, *, warm_up: bool = False) -> Sampler:
        return jax.tree_util.Partial(reparameterised)

    def _second_moment(self) -> tuple[float, float]:
        return 1.0, math.prod(self.std)  # a projection's deviations lie in the middle of their range

    def _measured(self, posterior: Posterior) -> Posterior:
        return self._clip(posterior)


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


def calibrate_bounds(
    epsilon: float,
    *,
    delta: float,
    slots: int,
    dim: int,
    std: Range = (1.0, 1.0),
    alpha: Range | None = None,
) -> Bounds:
    """The box with the greatest `mean_norm` whose `certified_epsilon` is at most `epsilon`.

    >>> round(calibrate_bounds(8.0, delta=1e-5, slots=1, dim=8).mean_norm, 4)
    0.833

    Raises:
        ValueError: If the `std` and `alpha` ranges alone use up `epsilon`.
    """
    epsilon, delta = checks.positive("epsilon", epsilon), checks.probability("delta", delta)
    smallest = Bounds(slots=slots, dim=dim, mean_norm=_LEAST, std=std, alpha=alpha)
    if (floor := smallest._epsilon(delta=delta)) > epsilon:
        raise ValueError(
            f"epsilon {epsilon:g} is out of reach: these std and alpha ranges cost {floor:.4g} before any "
            "mean is released; narrow them, lower slots or dim, or raise epsilon"
        )

    def box(mean_norm: float) -> Bounds:
        return dataclasses.replace(smallest, mean_norm=max(mean_norm, _LEAST))

    def too_wide(mean_norm: float) -> bool:
        return mean_norm > _MOST or box(mean_norm)._epsilon(delta=delta) > epsilon

    # Bisection ends between adjacent floats, so the lower one has itself been checked against `epsilon`.
    return box(math.nextafter(gaussian_curve.least(too_wide, start=smallest.std[0]), 0.0))


def calibrate_with_ranges(epsilon: float, *, delta: float, slots: int, dim: int) -> Bounds:
    """The box of the "nvib" mechanism. Its ranges are halved until the means keep `_NVIB_KEPT_NORM`."""
    least_norm = _NVIB_KEPT_NORM * calibrate_bounds(epsilon, delta=delta, slots=slots, dim=dim).mean_norm
    for width in (0.1 / 2**halvings for halvings in range(20)):
        std, alpha = (1.0, 1 + width), (1 - 2 * width, 1.0) if slots > 1 else None
        ranged = Bounds(slots=slots, dim=dim, mean_norm=least_norm, std=std, alpha=alpha)
        if ranged._epsilon(delta=delta) <= epsilon:
            return calibrate_bounds(epsilon, delta=delta, slots=slots, dim=dim, std=std, alpha=alpha)
    raise ValueError(
        f"epsilon {epsilon:g} at delta {delta:g} leaves no room for the nvib mechanism's ranges; "
        "raise epsilon, lower delta, or use the cap or gaussian mechanism"
    )


def clip_posterior(posterior: Posterior, bounds: Bounds) -> Posterior:
    """The nearest posterior inside `bounds`, up to rounding. Works under `jit`, `vmap` and `grad`.

    Each component's mean is shrunk to `bounds.mean_norm`, and its deviations and pseudo-count are clamped,
    which passes no gradient outside the box. A component with a non-finite mean, or a NaN anywhere, becomes
    the placeholder of mean 0, least deviation and greatest pseudo-count. If `bounds.alpha` is None, the
    weights are dropped. The result is float32 or wider.

    Raises:
        ValueError: If `slots` or `dim` differ from those of `bounds`, or its weights are missing.
    """
    if not isinstance(bounds, Bounds):
        raise ValueError(f"bounds must be a Bounds, got {type(bounds).__name__}")
    return bounds._clip(posterior)


def clip_with(xp: ModuleType, posterior: Posterior, bounds: Bounds) -> Posterior:
    """`clip_posterior` in the array library `xp`, so that training and releases share one rule."""
    check_size(posterior, slots=bounds.slots, dim=bounds.dim)
    mean, log_std, log_alpha = posterior
    usable = xp.all(xp.isfinite(mean) & ~xp.isnan(log_std), axis=-1)
    if bounds.alpha is None:
        log_alpha = None
    elif log_alpha is None:
        raise ValueError("the bounds have an alpha range, but the posterior's log_alpha is None")
    else:
        usable &= ~xp.isnan(log_alpha)
        low, high = (math.log(end) if end else -math.inf for end in bounds.alpha)
        log_alpha = xp.clip(xp.where(usable, log_alpha, high), low, high)
    low, high = (math.log(min(end, _MOST)) for end in bounds.std)
    log_std = xp.clip(xp.where(usable[..., None], log_std, low), low, high)
    mean = _shrink(xp, xp.where(usable[..., None], mean, 0.0), bounds.mean_norm)
    return Posterior(mean, log_std, log_alpha)


def _shrink(xp: ModuleType, mean: Any, limit: float) -> Any:
    """Scales down each vector whose norm is above `limit`."""
    if limit == 0:
        return xp.zeros_like(mean)
    # Scaling keeps the squares in range. The scale has a ceiling because XLA may multiply by its reciprocal,
    # which must not be flushed to zero.
    peak = xp.max(xp.abs(mean), axis=-1, keepdims=True)
    scale = xp.clip(peak, limit, float(xp.finfo(mean.dtype).max) * 2.0**-20)
    scaled = mean / scale
    square = xp.sum(scaled**2, axis=-1, keepdims=True)
    outside = square > (limit / scale) ** 2
    return xp.where(outside, scaled * (limit / xp.sqrt(xp.where(outside, square, 1.0))), mean)


def _size(name: str, value: object, most: float, *, also: float | None) -> float:
    """`value`, if it lies between `_LEAST` and `most` or equals `also`."""
    if also == math.inf and isinstance(value, float) and value == math.inf:
        return math.inf
    checked = checks.number(name, value)
    if checked != also and not _LEAST <= checked <= most:
        choice = "" if also is None else f"be {also:g} or "
        raise ValueError(f"{name} must {choice}lie between {_LEAST:g} and {most:g}, got {value!r}")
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
