"""Long-tailed Gaussian noise from a secret key, and the rounding that hides its low bits."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from dp_jax import _chacha

_WORDS_PER_DRAW = 4


@functools.partial(jax.jit, static_argnames="size")
def normal(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the next key and float32[size] standard normal draws. Neither reveals `key`."""
    blocks = -(-size * _WORDS_PER_DRAW // _chacha.BLOCK_WORDS)
    stream = _chacha.keystream(key, jnp.zeros(3, jnp.uint32), 1 + blocks)
    words = stream[:, 1:].reshape(_WORDS_PER_DRAW, -1)[:, :size]
    return stream[: _chacha.KEY_WORDS, 0], normal_from_words(words)


def normal_from_words(words: jax.Array) -> jax.Array:
    """Maps uniform uint32[4, n] to n normal draws: one bit gives the sign and 120 the magnitude.

    Tail probabilities down to 2^-96 (11.3 deviations, `accounting._tail.REACH`) thus keep all 24 bits
    of a float32. `jax.random.normal` has 23 bits in all and stops near 5.4.
    """
    uniform = (words[3] >> 8).astype(jnp.float32) * 2.0**-24 + 2.0**-25
    for word in (words[2], words[1], words[0]):
        uniform = (word.astype(jnp.float32) + uniform) * 2.0**-32
    return jnp.where(words[3] & 1, 1, -1) * ndtri(uniform / 2)


def grid(deviation: float) -> float:
    """The power of two at or just under 2^-10 of the noise's deviation."""
    return 2.0 ** (math.floor(math.log2(deviation)) - 10)


def snap(noisy: jax.Array, deviation: float) -> jax.Array:
    """Rounds to the noise's `grid`.

    Which floats a noisy sum can take depends on the clean sum (Mironov, CCS 2012); the grid does not.
    """
    steps = jnp.round(noisy / grid(deviation))
    return jnp.where(steps == 0, 0, steps * grid(deviation))  # -0.0 would carry one more bit
