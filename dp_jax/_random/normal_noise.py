"""Long-tailed Gaussian noise from a secret key, and the rounding that hides its low bits."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from dp_jax._random import chacha

_DRAWS_PER_BLOCK = chacha.BLOCK_WORDS // 2
_CHUNK_BLOCKS = 8192  # what stays in a CPU's cache through the twenty rounds
_PAIR_BITS = 60


@functools.partial(jax.jit, static_argnames="size")
def normal(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the next key and float32[size] standard normal draws. Neither reveals `key`."""
    chunks = max(1, -(-size // (_DRAWS_PER_BLOCK * _CHUNK_BLOCKS)))
    blocks = max(1, -(-size // (_DRAWS_PER_BLOCK * chunks)))

    def chunk(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        def words(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
            stream = chacha.keystream(key, jnp.array([index, turn, 0], jnp.uint32), 1 + blocks)
            return stream[: chacha.KEY_WORDS, 0], stream[:, 1:].reshape(2, _DRAWS_PER_BLOCK, blocks)

        return normal_from_words(words)

    indices = jnp.arange(chunks, dtype=jnp.uint32)
    keys, draws = jax.lax.map(chunk, indices) if jax.default_backend() == "cpu" else jax.vmap(chunk)(indices)
    return keys[0], draws.ravel()[:size]


def normal_from_words(
    words: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
) -> tuple[jax.Array, jax.Array]:
    """Turns random words into standard normal draws, by the inverse of the normal distribution function.

    `words(turn)` returns some spare words and uniform uint32[2, ...], with a pair for each draw. It is called
    for turn 0, and for turn 1 only if more bits are needed. The result is turn 0's spare words and the draws.

    One bit gives the sign, and 120 the magnitude. Tail probabilities down to 2^-96 (11.3 deviations, the
    accountant's `finite_tail.REACH`) thus keep all 24 bits of a float32; `jax.random.normal` has 23 bits in
    all and stops near 5.4. The last 60 bits matter only if the first 32 are zero, and only then are they
    read.
    """

    def coarse(uniform: jax.Array) -> jax.Array:
        """Whether a value is so small that 60 bits do not give it float32's precision."""
        return jnp.abs(uniform) < 2.0**-32

    def read(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        turn, first_spare, signed = state
        spare, (high, low) = words(turn)
        bits = (high.astype(jnp.float32) + (low >> 4).astype(jnp.float32) * 2.0**-28) * 2.0**-32
        first = jnp.where(low & 1, 1, -1) * (bits + 2.0 ** (-2 * _PAIR_BITS - 1))
        refined = signed + jnp.where(coarse(signed), jnp.sign(signed) * bits * 2.0**-_PAIR_BITS, 0)
        return turn + 1, jnp.where(turn == 0, spare, first_spare), jnp.where(turn == 0, first, refined)

    spare, pairs = jax.eval_shape(words, turn := jnp.uint32(0))
    start: tuple[jax.Array, ...] = turn, jnp.zeros_like(spare), jnp.zeros(pairs.shape[1:], jnp.float32)
    _, spare, signed = jax.lax.while_loop(lambda state: (state[0] < 2) & coarse(state[2]).any(), read, start)
    return spare, jnp.sign(signed) * ndtri(jnp.abs(signed) / 2)


def grid(deviation: float) -> float:
    """The power of two at or just under 2^-10 of the noise's deviation."""
    return 2.0 ** (math.floor(math.log2(deviation)) - 10)


def snap(noisy: jax.Array, deviation: float) -> jax.Array:
    """Rounds to the noise's `grid`.

    Which floats a noisy sum can take depends on the clean sum (Mironov, CCS 2012); the grid does not.
    """
    steps = jnp.round(noisy / grid(deviation))
    return jnp.where(steps == 0, 0, steps * grid(deviation))  # the sign of -0.0 would leak one more bit
