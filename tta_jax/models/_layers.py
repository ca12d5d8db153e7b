"""The layers of both architectures, written for speed when most weights are frozen."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Activation = Callable[[jax.Array], jax.Array]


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


def _narrow_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _frozen_product(x: jax.Array, kernel: jax.Array, transposed: jax.Array) -> jax.Array:
    return _narrow_product(x, kernel)


# Autodiff would leave the cotangent in float32, and a CPU's fast kernel cannot transpose as it goes.
_frozen_product.defvjp(
    lambda x, kernel, transposed: (_narrow_product(x, kernel), transposed),
    lambda transposed, cotangent: (_narrow_product(cotangent, transposed), None, None),
)


class Dense(nn.Module):
    """If its parameters include `transposed`, the kernel is frozen and the product is taken in its type."""

    width: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        transposed = self.get_variable("params", "transposed")
        y = x @ kernel if transposed is None else _frozen_product(x, kernel, transposed)
        return y + self.param("bias", nn.initializers.zeros, (self.width,)) if self.use_bias else y


class Patches(nn.Module):
    """A convolution whose stride is its size, as one matrix product."""

    width: int
    size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, (batch, height, width, channels) = self.size, x.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (size, size, channels, self.width))
        rows, columns = height // size, width // size
        x = x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size * channels)
        x = x.swapaxes(2, 3).reshape(batch, rows, columns, size * size * channels)
        return x @ kernel.reshape(-1, self.width) + self.param("bias", nn.initializers.zeros, (self.width,))


def attention(query: jax.Array, key: jax.Array, value: jax.Array, dtype: Any) -> jax.Array:
    """Softmax attention on [B, T, heads, D]."""
    if jax.default_backend() != "cpu":
        return jax.nn.dot_product_attention(*(x.astype(dtype) for x in (query, key, value))).astype(
            query.dtype
        )
    batch, tokens, heads, width = query.shape
    query, key, value = (
        x.swapaxes(1, 2).reshape(batch * heads, x.shape[1], width)
        for x in (query / math.sqrt(width), key, value)
    )
    scores = query @ key.mT
    weights = jnp.exp(scores - _spread(jax.lax.stop_gradient(scores).max(axis=2), scores, (0, 1)))
    # Normalising after the product spares the backward pass its sums over all pairs of tokens.
    mixed = weights @ value
    mixed /= _spread(weights.sum(axis=2), mixed, (0, 1))
    return mixed.reshape(batch, heads, tokens, width).swapaxes(1, 2)


def attention_of_one(query: jax.Array, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`attention` for one query [B, 1, heads, D] over tokens x[B, T, W], given their joint QKV layer.

    The layer is applied to the query and to the mixed tokens, so no token's key or value is computed.
    """
    _, to_key, to_value = jnp.unstack(kernel.reshape(len(kernel), 3, *query.shape[2:]), axis=1)
    sought = jnp.einsum("bhd,whd->bhw", query[:, 0] / math.sqrt(query.shape[-1]), to_key)
    mixed = jnp.einsum("bhw,whd->bhd", jax.nn.softmax(sought @ x.mT) @ x, to_value)
    return (mixed if bias is None else mixed + bias.reshape(3, *query.shape[2:])[2])[:, None]
