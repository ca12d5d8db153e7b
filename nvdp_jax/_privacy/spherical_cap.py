"""The "cap" mechanism (PrivUnit, Bhowmick et al., arXiv 1812.00984).

A direction u is released as a point z of the unit sphere, whose density is exp(epsilon) times higher on a
cap around u than elsewhere. The cap's area does not depend on u, so this is pure epsilon-local DP.
In the functions below, `epsilon` is that of one component, and `edge` is the value of z . u at the cap's rim.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from _dp_io import checks
from dp_jax._shared import HostRandom, Shape
from nvdp_jax._privacy.limits import PureLimits, Sampler, round_to_grid
from nvdp_jax._privacy.posteriors import Posterior, Sample, widen

# The best cap's area shrinks like exp(-epsilon), and must stay well clear of float64's underflow.
_MOST_EPSILON = 500.0
# Any cap is private. One narrower than this would gain nothing and would strain the sampler's precision.
_LEAST_ANGLE = 2.0**-12
# Covers the rounding error in the cap's area, which the tests bound with 50-digit arithmetic.
_MARGIN = 1e-9
# Coarser than float32 anywhere on the sphere, yet fine enough to keep norms at 1 to six digits.
_GRID = 2.0**-20
# A warm-up has at most the noise of this epsilon for each component. With more noise from the first step,
# training settles on a worse classifier.
_WARM_UP_EPSILON = 8.0
# A training sample's angle from u is one of this many equally likely quantiles of a release's angle.
_QUANTILES = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cap(PureLimits):
    """Releases each component's direction as a unit vector, with pure epsilon-local DP (arXiv 1812.00984).

    >>> Cap(slots=1, dim=8, epsilon=4)
    Cap(slots=1, dim=8, epsilon=4.0)

    Attributes:
        slots: How many components every input releases.
        dim: The length of a component's vector, at least 2.
        epsilon: The cost of all components together. They share it equally, and each may take at most 500.
    """

    epsilon: float

    def __post_init__(self) -> None:
        checks.store(
            self,
            slots=checks.integer("slots", self.slots),
            dim=checks.integer("dim", self.dim, least=2),
            epsilon=checks.positive("epsilon", self.epsilon),
        )
        if (each := checks.positive("epsilon", self.epsilon / self.slots)) > _MOST_EPSILON:
            raise ValueError(
                f"epsilon must be at most {_MOST_EPSILON:g} for each slot of a cap, got {each:g}; "
                "the sampler's precision cannot honour more"
            )

    @property
    def _name(self) -> str:
        return "cap"

    def _release(self, random: HostRandom, posterior: Posterior) -> Sample:
        z = draw(random, np.asarray(posterior.mean, np.float64), self.epsilon / self.slots)
        return Sample(jnp.asarray(round_to_grid(z, _GRID), jnp.float32))

    def _unbiased(self, z: np.ndarray) -> np.ndarray:
        epsilon = self.epsilon / self.slots
        return z / _mean_cosine(self.dim, epsilon, _best_edge(self.dim, epsilon))

    def _second_moment(self) -> tuple[float, float]:
        cosines = np.cos(_angle_quantiles(self.dim, self.epsilon / self.slots))
        along, scale = np.mean(cosines**2), np.mean(cosines) ** 2
        across = (1 - along) / (self.dim - 1)
        return float((along - across) / scale), float(across / scale)

    def _clip(self, posterior: Posterior) -> Posterior:
        """As in `draw`, a zero or non-finite mean counts as the first axis."""
        mean, log_std, _ = widen(posterior)
        peak = jax.lax.stop_gradient(jnp.abs(mean).max(axis=-1, keepdims=True))
        usable = jnp.isfinite(mean).all(axis=-1, keepdims=True) & (peak > 0)
        # Dividing by the peak keeps the squares in range. The divisor has a ceiling because XLA may multiply
        # by its reciprocal, which must not be flushed to zero.
        scale = jnp.where(usable, jnp.minimum(peak, jnp.finfo(mean.dtype).max * 2.0**-20), 1.0)
        first_axis = jnp.eye(1, self.dim, dtype=mean.dtype)[0]
        return onto_sphere(Posterior(jnp.where(usable, mean / scale, first_axis), log_std))

    def _squash(self, posterior: Posterior) -> Posterior:
        return onto_sphere(posterior)

    def _sampler(self, *, warm_up: bool = False) -> Sampler:
        epsilon = self.epsilon / self.slots
        if warm_up:
            epsilon = max(epsilon, _WARM_UP_EPSILON)
        return jax.tree_util.Partial(_training_sample, _angle_quantiles(self.dim, epsilon))


def calibrate(epsilon: float, *, delta: float, slots: int, dim: int) -> Cap:
    """`delta` is there because `mechanisms._KINDS` calibrates every mechanism alike."""
    return Cap(slots=slots, dim=dim, epsilon=epsilon)


def onto_sphere(posterior: Posterior) -> Posterior:
    """Means of norm 1, deviations of 1 and no weights."""
    return Posterior(_unit(posterior.mean), jnp.zeros_like(posterior.log_std))


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)


def _training_sample(angles: np.ndarray, key: jax.Array, posterior: Posterior) -> Sample:
    """Turns each unit mean by one of `angles`, in a uniformly random direction at right angles to it."""

    def unit_across(axis: jax.Array, vectors: jax.Array) -> jax.Array:
        return _unit(vectors - axis * jnp.sum(vectors * axis, axis=-1, keepdims=True))

    u = posterior.mean
    angle_key, sideways_key = jax.random.split(key)
    angle = jax.random.choice(angle_key, angles, (*u.shape[:-1], 1)).astype(u.dtype)
    # A normal draw that is nearly parallel to u would give a huge gradient and an inexact right angle. So it
    # is first projected as a constant, and the gradient passes only through a second projection.
    sideways = unit_across(jax.lax.stop_gradient(u), jax.random.normal(sideways_key, u.shape, u.dtype))
    return Sample(jnp.cos(angle) * u + jnp.sin(angle) * unit_across(u, sideways))


@functools.lru_cache
def _angle_quantiles(dim: int, epsilon: float) -> np.ndarray:
    """Evenly spaced quantiles of the angle between u and its release, which is the same for every u."""
    chance = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    normaliser = 1 + math.expm1(epsilon) * _fraction(dim, _best_edge(dim, epsilon))
    # The share of the sphere's area around u that holds each chance: within the cap, and beyond it.
    area = np.maximum(chance * normaliser / math.exp(epsilon), 1 - (1 - chance) * normaliser)
    return 2 * np.arcsin(np.sqrt(special.betaincinv((dim - 1) / 2, (dim - 1) / 2, area)))


def draw(random: HostRandom, mean: np.ndarray, epsilon: float) -> np.ndarray:
    """One private unit vector for the direction of each `mean[..., d]`, in float64.

    A zero or non-finite mean counts as the first axis. The draw is from a mixture of the whole sphere and
    the cap. The first part never reads the mean, so every input can give every output.
    """
    shape, dim = mean.shape[:-1], mean.shape[-1]
    edge = _best_edge(dim, epsilon)
    angle = _angles(random, shape, dim, math.acos(edge))[..., None]
    sideways = _direction(random.normal((*shape, dim - 1)))
    around_first_axis = np.concatenate([np.cos(angle), np.sin(angle) * sideways], axis=-1)
    in_cap = _turn(around_first_axis, _direction(mean))
    anywhere = _direction(random.normal(mean.shape))
    return np.where(_coin(random, shape, _odds(dim, epsilon, edge))[..., None], in_cap, anywhere)


def _fraction(dim: int, edge: float) -> float:
    """The share of the sphere on which z . u >= edge."""
    return float(special.betainc((dim - 1) / 2, (dim - 1) / 2, (1 - edge) / 2))


def _odds(dim: int, epsilon: float, edge: float) -> float:
    """The odds of drawing from the cap instead of the whole sphere, rounded down."""
    return _fraction(dim, edge) * math.expm1(epsilon) * (1 - _MARGIN)


def _mean_cosine(dim: int, epsilon: float, edge: float) -> float:
    """E[z . u]. By symmetry, E[z] is u times this."""
    half = (dim - 1) / 2
    log_moment = half * math.log((1 - edge) * (1 + edge)) - math.log(2 * half) - special.betaln(0.5, half)
    boost = math.expm1(epsilon)
    return boost * math.exp(log_moment) / (1 + boost * _fraction(dim, edge))


def _best_edge(dim: int, epsilon: float) -> float:
    """The edge of the cap that maximises E[z . u].

    Widening the cap adds points whose cosine is the edge's, which helps while that is above the mean cosine.
    So the two are equal at the optimum.
    """
    mean_at = functools.partial(_mean_cosine, dim, epsilon)
    narrowest = math.cos(_LEAST_ANGLE)
    if mean_at(narrowest) >= narrowest:
        return narrowest
    return float(optimize.brentq(lambda edge: mean_at(edge) - edge, 0.0, narrowest, xtol=1e-14))


def _coin(random: HostRandom, shape: Shape, odds: float) -> np.ndarray:
    """True at the given odds. The rarer side is the one drawn, since the other's chance may round to 1."""
    if odds == 0:
        return np.zeros(shape, bool)
    rare = random.log_uniform(shape) < math.log(min(odds, 1.0)) - math.log1p(odds)
    return rare if odds < 1 else ~rare


def _angles(random: HostRandom, shape: Shape, dim: int, widest: float) -> np.ndarray:
    """The angle from u of points uniform in the cap: density sin^(dim - 2) on (0, widest].

    Inverting the Beta distribution would underflow near u in many dimensions, and leave a hole there.
    The density is log-concave, so its tangent at the edge gives an exponential envelope that has no hole.
    """
    slope = (dim - 2) / math.tan(widest)
    if slope * widest < 1:  # nearly flat, and dividing by the slope would lose precision
        slope = 0.0

    def propose(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # An exponential taken modulo a length is that exponential truncated to the length.
        depth = -random.log_uniform(index.shape) / slope if slope else widest * random.uniform(index.shape)
        depth %= widest
        angle = widest - depth
        return angle, (dim - 2) * np.log(np.sin(angle) / math.sin(widest)) + slope * depth

    return random.by_rejection(propose, shape)


def _direction(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors along `vectors[..., d]`; the first axis for a zero or non-finite one."""
    peak = np.abs(vectors).max(axis=-1, keepdims=True)
    usable = np.isfinite(peak) & (peak > 0)
    # Dividing by the peak first keeps the norm from overflowing or underflowing.
    scaled = np.where(usable, vectors / np.where(usable, peak, 1.0), np.eye(1, vectors.shape[-1])[0])
    return scaled / np.linalg.norm(scaled, axis=-1, keepdims=True)


def _turn(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Applies an isometry that takes the first axis to the unit vector `target` (a Householder mirror)."""
    sign = np.where(target[..., :1] < 0, -1.0, 1.0)  # chosen so that the sum below cannot cancel
    normal = _direction(target + sign * np.eye(1, target.shape[-1])[0])
    return sign * (2 * np.sum(normal * points, axis=-1, keepdims=True) * normal - points)
