"""Noise that is correlated over time through a few buffers, and the scale that it needs.

Independent draws n become the noise M n, where the noising matrix M is lower triangular and Toeplitz.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import checks
from dp_jax._mechanism import buffer_fit, column_norm

# The scale is rounded to float32 when it runs, and must not fall below the true norm there.
_MARGIN = 1 + 2.0**-22


@dataclasses.dataclass(frozen=True, kw_only=True)
class BufferedToeplitz:
    """A `correlation` for `Gaussian` that remembers noise over several spans of time (arXiv 2404.16706).

    >>> import dp_jax
    >>> buffers = dp_jax.BufferedToeplitz.fit(800, momentum=0.9)
    >>> mechanism = dp_jax.Gaussian.calibrate(
    ...     4.0, delta=1e-6, clip_norm=1.0, batch_size=64, correlation=buffers
    ... )
    >>> len(buffers.decays)
    2

    A step's noise is a new draw minus the weighted sum of the buffers. Each buffer then decays, and takes in
    that noise. The guarantee holds for any number of steps. Each buffer is a secret of the parameters' size.

    Attributes:
        decays: For each buffer, the share of it that is left after a step, in [0, 1). Rounded to float32.
        weights: For each buffer, how much of it is taken off a draw; at least 0. Rounded to float32.
    """

    decays: Sequence[float]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        decays, weights = _in_float32("decays", self.decays), _in_float32("weights", self.weights)
        if len(decays) != len(weights):
            raise ValueError(f"there are {len(decays)} decays and {len(weights)} weights; give one of each")
        if any(decay >= 1 for decay in decays):
            raise ValueError(f"decays must be less than 1 in float32, got {self.decays!r}")
        if sum(weight / (1 + decay) for decay, weight in zip(decays, weights, strict=True)) >= 1:
            raise ValueError(
                f"the weights {self.weights!r} would make the noise grow without end; "
                "the sum of weight / (1 + decay) must be less than 1"
            )
        checks.store(self, decays=decays, weights=weights)

    @classmethod
    def fit(cls, steps: int, *, momentum: float = 0.0) -> "BufferedToeplitz":
        """The buffers that leave the least noise in the parameters, on average over `steps` updates.

        It is for SGD at a constant rate, with `momentum` as in `optax.sgd` (arXiv 2306.08153), and for
        records that are used once. A run of another length or optimiser has the same guarantee, with more
        noise than it could have. A buffer is added only if it takes off at least 0.5% of the noise.
        """
        if checks.non_negative("momentum", momentum) >= 1:
            raise ValueError(f"momentum must be less than 1, got {momentum!r}")
        decays, weights = buffer_fit.least_noise(checks.integer("steps", steps), float(momentum))
        return cls(decays=decays, weights=weights)


def _in_float32(name: str, values: Iterable[float]) -> tuple[float, ...]:
    if np.ndim(np.asarray(values, object)) != 1:
        raise ValueError(f"{name} must hold one number for each buffer, got {values!r}")
    return tuple(float(np.float32(checks.non_negative(name, value))) for value in values)


def of(correlation: float | BufferedToeplitz) -> BufferedToeplitz:
    """A `Gaussian`'s correlation as buffers. A number L is one buffer, which then holds the last draw."""
    if isinstance(correlation, BufferedToeplitz):
        return correlation
    numbers = [correlation] if correlation else []
    return BufferedToeplitz(decays=numbers, weights=numbers)


def scale(buffers: BufferedToeplitz) -> float:
    """The factor on the noise that keeps one use of a record at the epsilon of independent noise."""
    if not buffers.decays:
        return 1.0
    return math.sqrt(column_norm.squared(np.array(buffers.decays), np.array(buffers.weights))) * _MARGIN


def correlate(buffers: BufferedToeplitz, draws: jax.Array, held: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step's scaled noise and what the buffers hold next, from `draws` [N] and `held` [buffers * N]."""
    decays, weights = (np.array(values, np.float32)[:, None] for values in (buffers.decays, buffers.weights))
    held = held.reshape(len(decays), len(draws))
    noise = draws - jnp.sum(weights * held, axis=0)  # A matrix product may run at a lower precision.
    return scale(buffers) * noise, jnp.ravel(decays * held + noise)


def deviation_of_sum(buffers: BufferedToeplitz, step_weights: np.ndarray) -> float:
    """The deviation of the sum over t of `step_weights[t]` times step t's noise from `correlate`."""
    steps = len(step_weights)
    # The noising matrix has the same form as its inverse, with these decays and weights.
    roots = np.sqrt(buffers.weights)
    decays, basis = np.linalg.eigh(np.diag(buffers.decays) - np.outer(roots, roots))
    column = np.r_[1, -(decays ** np.arange(steps - 1)[:, None]) @ (roots @ basis) ** 2]
    size = 1 << (2 * steps).bit_length()
    by_draw = np.fft.irfft(np.fft.rfft(column, size) * np.fft.rfft(step_weights[::-1], size))[:steps]
    return scale(buffers) * float(np.linalg.norm(by_draw))
