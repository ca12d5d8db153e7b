"""How fast and how far parameters move, from public facts: records, classes, parameters and noise."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from dp_jax._shared import deviation_of_sum
from tta_jax._core.parameters import Adapted

CLIP_NORM = 0.1  # so small that nearly every gradient is clipped, and only its direction counts
MOMENTUM = 0.9
RECORDS_PER_UPDATE = 64

# The learning rate keeps the root mean square change of the parameters, over the stream, within two limits.
# The first is for 1,024 records whose gradients all agree, and grows with the root of the stream's length.
_MAX_DRIFT_FROM_GRADIENTS = 0.022
_MAX_DRIFT_FROM_NOISE = 0.02
MAX_UPDATES = 10**6  # longer streams get the same rate as this


class Limits(NamedTuple):
    """The two limits on the learning rate of `sgd`, for gradients of length 1."""

    by_path: float  # to be multiplied by the root of the number of parameters
    by_noise: float
    reach: float  # how far a rate of 1 goes over the stream, if the gradients all agree

    @classmethod
    def of(cls, mechanism: dp_jax.Gaussian | dp_jax.ClipOnly, records: int) -> Self:
        updates = min(math.ceil(records / mechanism.batch_size), MAX_UPDATES)
        # How far a unit gradient has moved the parameters after 1, 2, ... updates.
        response = (1 - MOMENTUM ** np.arange(1, updates + 1)) / (1 - MOMENTUM)
        by_noise = math.inf
        if isinstance(mechanism, dp_jax.Gaussian) and mechanism.noise_multiplier:
            by_noise = _MAX_DRIFT_FROM_NOISE / deviation_of_sum(mechanism, response[::-1])
        reach = float(response.sum())
        return cls(_MAX_DRIFT_FROM_GRADIENTS * math.sqrt(records / 1024) / reach, by_noise, reach)

    def drift_allowed_by_noise(self, size: int) -> float | None:
        """How far agreeing gradients would move `size` parameters; None unless the noise sets the rate."""
        rate = self.by_noise / math.sqrt(size)
        return rate * self.reach if rate < self.by_path else None


def sgd(
    mechanism: dp_jax.Gaussian | dp_jax.ClipOnly, records: int, gradient_drift: float = 1.0
) -> optax.GradientTransformation:
    """SGD with momentum, at the largest rate that keeps both kinds of drift within their limits.

    `gradient_drift` multiplies the first limit.
    """
    by_path, by_noise, _ = Limits.of(mechanism, records)

    def scale(direction: optax.Updates, _: optax.Params) -> optax.Updates:
        rate = min(gradient_drift * by_path * math.sqrt(optax.tree.size(direction)), by_noise)
        return optax.tree.scale(float(rate / mechanism.clip_norm), direction)

    return optax.chain(optax.sgd(1.0, MOMENTUM), optax.stateless(scale))


def clipped_and_weighted(gradient: Adapted, clip_norm: float, weight: jax.Array) -> Adapted:
    """One example's gradient, clipped and then weighted. Clipping would undo a weight on the loss."""
    return optax.tree.scale(weight * clip_norm / jnp.maximum(optax.tree.norm(gradient), clip_norm), gradient)


def radius(classes: int) -> float:
    """The greatest root mean square distance from the source model.

    It is smaller with fewer classes, where entropy minimisation collapses sooner onto one class.
    """
    return 0.013 * math.log(classes)


def within(radius: float, adapted: Adapted, source: Adapted) -> Adapted:
    """The point nearest to `adapted` whose root mean square distance from `source` is at most `radius`."""
    change = optax.tree.sub(adapted, source)
    limit = radius * math.sqrt(optax.tree.size(change))
    return optax.tree.add_scale(source, limit / jnp.maximum(optax.tree.norm(change), limit), change)
