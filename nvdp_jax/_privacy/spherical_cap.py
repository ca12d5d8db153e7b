"""The spherical cap mechanism (PrivUnit, Bhowmick et al., arXiv 1812.00984), in float64 on the host.

A direction u is released as a point z of the unit sphere, whose density is exp(epsilon) times higher on a
cap around u than elsewhere. The cap's area does not depend on u, so this is pure epsilon-local DP.
"""

import functools
import math

import numpy as np
from scipy import optimize, special

from _dp_io import checks
from dp_jax._shared import HostRandom, Shape

# The best cap's area shrinks like exp(-epsilon), and must stay well clear of float64's underflow.
_MOST_EPSILON = 500.0
# Any cap is private. One narrower than this would gain nothing and would strain the sampler's precision.
_LEAST_ANGLE = 2.0**-12
# Covers the rounding error in the cap's area, which the tests bound with 50-digit arithmetic.
_MARGIN = 1e-9


def check_epsilon(epsilon_per_slot: object) -> float:
    if (checked := checks.positive("epsilon", epsilon_per_slot)) > _MOST_EPSILON:
        raise ValueError(
            f"epsilon must be at most {_MOST_EPSILON:g} for each slot of a cap, got {checked:g}; "
            "the sampler's precision cannot honour more"
        )
    return checked


def best_fraction(dim: int, epsilon_per_slot: float) -> float:
    """The share of the sphere's area in the cap that maximises E[z . u].

    >>> round(best_fraction(8, 4.0), 4)
    0.0794
    """
    return _fraction(dim, _best_edge(dim, epsilon_per_slot))


def mean_cosine(dim: int, epsilon_per_slot: float) -> float:
    """E[z . u] with the best cap. By symmetry, E[z] is u times this.

    >>> round(mean_cosine(8, 4.0), 3)
    0.512
    """
    return _mean_cosine(dim, epsilon_per_slot, _best_edge(dim, epsilon_per_slot))


def draw(random: HostRandom, mean: np.ndarray, epsilon_per_slot: float) -> np.ndarray:
    """One private unit vector for the direction of each `mean[..., d]`.

    A zero or non-finite mean counts as the first axis. The law is drawn as a mixture of the whole sphere and
    the cap. The first part never reads the mean, so every input can give every output.
    """
    shape, dim = mean.shape[:-1], mean.shape[-1]
    edge = _best_edge(dim, epsilon_per_slot)
    angle = _angles(random, shape, dim, math.acos(edge))[..., None]
    sideways = _direction(random.normal((*shape, dim - 1)))
    around_first_axis = np.concatenate([np.cos(angle), np.sin(angle) * sideways], axis=-1)
    in_cap = _turn(around_first_axis, _direction(mean))
    anywhere = _direction(random.normal(mean.shape))
    return np.where(_coin(random, shape, _odds(dim, epsilon_per_slot, edge))[..., None], in_cap, anywhere)


def _fraction(dim: int, edge: float) -> float:
    """The share of the sphere on which z . u >= edge."""
    return float(special.betainc((dim - 1) / 2, (dim - 1) / 2, (1 - edge) / 2))


def _odds(dim: int, epsilon: float, edge: float) -> float:
    """The odds of drawing from the cap instead of the whole sphere, rounded down."""
    return _fraction(dim, edge) * math.expm1(epsilon) * (1 - _MARGIN)


def _mean_cosine(dim: int, epsilon: float, edge: float) -> float:
    half = (dim - 1) / 2
    log_moment = half * math.log((1 - edge) * (1 + edge)) - math.log(2 * half) - special.betaln(0.5, half)
    boost = math.expm1(epsilon)
    return boost * math.exp(log_moment) / (1 + boost * _fraction(dim, edge))


def _best_edge(dim: int, epsilon: float) -> float:
    """The cosine at the best cap's edge.

    Widening the cap adds points whose cosine is the edge's, which helps while that is above the mean cosine.
    So the two are equal at the optimum.
    """
    dim, epsilon = checks.integer("dim", dim, least=2), check_epsilon(epsilon)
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
