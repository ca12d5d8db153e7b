"""The one Gaussian sum through which records reach a verdict."""

import functools
from collections.abc import Iterable

import jax
import numpy as np

import dp_jax
from dp_jax._shared import clip_and_sum

CLIP_NORM = 1.0


def mechanism(noise_multiplier: float, insecure_seed: int | None) -> dp_jax.Gaussian:
    return dp_jax.Gaussian(
        clip_norm=CLIP_NORM, noise_multiplier=noise_multiplier, batch_size=1, insecure_seed=insecure_seed
    )


def clipped_total(vectors: Iterable[np.ndarray], size: int) -> np.ndarray:
    """The secret sum of one vector [size] for each record, each clipped on its own.

    A vector that is not finite counts as zero.
    """
    total = np.zeros(size)  # in float64, so that rounding does not build up along the sum
    for vector in vectors:
        total += np.asarray(_clipped(vector))
    return total.astype(np.float32)


@jax.jit
def _clipped(vector: jax.Array) -> jax.Array:
    return clip_and_sum(vector[None], CLIP_NORM)


@functools.partial(jax.jit, static_argnames="gaussian")
def noised(total: jax.Array | np.ndarray, gaussian: dp_jax.Gaussian) -> jax.Array:
    """A `clipped_total` with new noise. Each call costs `gaussian.epsilon`, for replacing one record."""
    noise = dp_jax.private_mean(gaussian)
    return noise.update(dp_jax.ClippedSum(total, CLIP_NORM), noise.init(total))[0]
