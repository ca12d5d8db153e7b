"""Layers for the backbones of both methods, in the forms that XLA runs fastest."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Activation = Callable[[jax.Array], jax.Array]


def _cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))  # JAX's GELU uses erfc, which is slower on a CPU


@jax.custom_jvp
def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU."""
    return x * _cdf(x)


# With the slope in one piece, the backward pass keeps one array instead of three.
gelu.defjvps(lambda tangent, _, x: tangent * (_cdf(x) + x * jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)))


def _spread(values: jax.Array, like: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Broadcasts without axes of length 1, which make XLA's sums on a CPU over ten times slower."""
    return jax.lax.broadcast_in_dim(values, like.shape, axes)


class LayerNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        rows = x.reshape(-1, x.shape[-1])
        rows -= _spread(rows.mean(axis=1), rows, (0,))
        rows *= _spread(jax.lax.rsqrt(jnp.mean(rows**2, axis=1) + self.epsilon), rows, (0,))
        return (rows * _spread(scale, rows, (1,)) + _spread(bias, rows, (1,))).reshape(x.shape)


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, *, mask: jax.Array | None = None, dtype: Any = None
) -> jax.Array:
    """Softmax attention on [B, T, heads, D], over the keys that `mask` [B, T] keeps; finite if it keeps none.

    An accelerator multiplies in `dtype`, if one is given.
    """
    if jax.default_backend() != "cpu":
        q, k, v = (x.astype(dtype or x.dtype) for x in (query, key, value))
        keep = None if mask is None else mask[:, None, None, :]
        return jax.nn.dot_product_attention(q, k, v, mask=keep).astype(query.dtype)
    batch, tokens, heads, width = query.shape
    query, key, value = (
        x.swapaxes(1, 2).reshape(batch * heads, x.shape[1], width)
        for x in (query / math.sqrt(width), key, value)
    )
    scores = query @ key.mT
    if mask is not None:
        scores = jnp.where(jnp.repeat(mask, heads, axis=0)[:, None], scores, jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - _spread(jax.lax.stop_gradient(scores).max(axis=2), scores, (0, 1)))
    # Normalising after the product spares the backward pass its sums over all pairs of tokens.
    mixed = weights @ value
    mixed /= _spread(weights.sum(axis=2), mixed, (0, 1))
    return mixed.reshape(batch, heads, tokens, width).swapaxes(1, 2)
