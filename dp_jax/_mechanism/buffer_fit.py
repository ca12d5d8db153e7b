"""The decays and weights of buffered Toeplitz noise that leave the least of it in the parameters.

No guarantee rests on this search: the noise is scaled for whatever it finds.
"""

import functools
import itertools
import math

import numpy as np
from scipy import optimize, special

from dp_jax._mechanism import column_norm

_LEAST_GAIN = 0.005  # of the deviation, for a further buffer to be worth its memory
_MOST_STEPS = 10**6  # a longer run would need decays that float32 cannot tell from 1
_LOGIT_RANGE = (-15.0, 15.0)


@functools.lru_cache
def least_noise(steps: int, momentum: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The decays and weights for `steps` updates of SGD with `momentum`, slowest decay first."""
    steps = min(steps, _MOST_STEPS)

    def log_deviation(point: np.ndarray) -> float:
        decays, weights = _buffers_at(point)
        variance = _mean_variance(decays, weights, steps, momentum)
        return math.log(column_norm.squared(decays, weights) * variance) / 2

    best = np.zeros(0)
    for count in itertools.count(1):
        # The buffers start with memories that are spread between the momentum's and the run's length.
        rates = np.geomspace((1 - momentum) / 2, 1 / (steps + 2), 2 * count + 1)[1::2]
        start = np.r_[special.logit(1 - rates), np.log(rates / rates.max()) / 2 - 1].clip(*_LOGIT_RANGE)
        found = optimize.minimize(
            log_deviation,
            start,
            method="L-BFGS-B",
            bounds=[_LOGIT_RANGE] * len(start),
            options={"eps": 1e-5, "ftol": 1e-6},
        )
        if not found.fun < log_deviation(best) + math.log1p(-_LEAST_GAIN):
            break
        best = found.x
    decays, weights = _buffers_at(best)
    order = np.argsort(-decays)
    return tuple(decays[order].tolist()), tuple(weights[order].tolist())


def _buffers_at(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decays and weights from any real numbers, such that the noise stays bounded."""
    logits, sizes = np.split(point, 2)
    decays = special.expit(logits)
    return decays, (1 + decays) * special.softmax(np.r_[0, sizes])[1:]


def _mean_variance(decays: np.ndarray, weights: np.ndarray, steps: int, momentum: float) -> float:
    """The variance that unscaled noise leaves in a parameter, on average over `steps` updates.

    The buffers, the velocity and the parameter follow x <- A x + draw, so their covariance follows
    P <- A P A' + 1. With a constant and a running total beside P that is linear, and a power gives all steps.
    """
    count = len(decays)
    transition = np.diag([*decays, momentum, 1.0])
    transition[-1, -2] = momentum
    transition[:, :count] -= weights
    size = transition.size
    step = np.eye(size + 2)  # acts on the entries of P, then the constant, then the total
    step[:size, :size] = np.kron(transition, transition)
    step[:size, size] = 1
    step[-1, size - 1] = 1
    return float(np.linalg.matrix_power(step, steps + 1)[-1, size]) / steps
