"""The ChaCha20 block function (RFC 8439) in `jax.numpy`, so that secret bits can be drawn under `jit`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

BLOCK_WORDS = 16
KEY_WORDS = 8
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))


def keystream(key: jax.Array, nonce: jax.Array, blocks: int) -> jax.Array:
    """Blocks 0 to `blocks - 1` for a uint32[8] key and a uint32[3] nonce, as uint32[16, blocks]."""
    chex.assert_shape([key, nonce], [(KEY_WORDS,), (3,)])
    chex.assert_type([key, nonce], jnp.uint32)
    chex.assert_scalar_in(blocks, 1, 2**32 - 1)
    counter = jnp.arange(blocks, dtype=jnp.uint32)
    start = jnp.broadcast_arrays(*_CONSTANTS, *key, counter, *nonce)
    # Unrolled, the twenty rounds take very long to compile.
    mixed = jax.lax.fori_loop(0, 10, lambda _, words: _double_round(words), list(start))
    return jnp.stack(start) + jnp.stack(mixed)


def _double_round(words: list[jax.Array]) -> list[jax.Array]:
    x = list(words)
    for a, b, c, d in _COLUMNS + _DIAGONALS:
        for target, addend, rotated, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[target] = x[target] + x[addend]
            word = x[rotated] ^ x[target]
            x[rotated] = (word << bits) | (word >> (32 - bits))
    return x
