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


# With the derivative as one expression, the backward pass keeps one array instead of three.
gelu.defjvps(lambda tangent, _, x: tangent * (_cdf(x) + x * jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)))


def _broadcast(values: jax.Array, like: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Broadcasts without axes of length 1, which make XLA's sums on a CPU over ten times slower."""
    return jax.lax.broadcast_in_dim(values, like.shape, axes)


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """Layer normalisation over the last axis."""
    rows = x.reshape(-1, x.shape[-1])
    rows -= _broadcast(rows.mean(axis=1), rows, (0,))
    rows *= _broadcast(jax.lax.rsqrt(jnp.mean(rows**2, axis=1) + epsilon), rows, (0,))
    return (rows * _broadcast(scale, rows, (1,)) + _broadcast(bias, rows, (1,))).reshape(x.shape)


@jax.custom_jvp
def softmax(rows: jax.Array) -> jax.Array:
    """The softmax of each row of a matrix."""
    weights = jnp.exp(rows - _broadcast(rows.max(axis=1), rows, (0,)))
    return weights * _broadcast(1 / weights.sum(axis=1), rows, (0,))


softmax.defjvps(lambda tangent, y, _: y * (tangent - _broadcast((y * tangent).sum(axis=1), y, (0,))))


class LayerNorm(nn.Module):
    """Layer normalisation over the last axis, with the parameter names of `flax.linen.LayerNorm`."""

    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return layer_norm(x, scale, bias, self.epsilon)


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, *, mask: jax.Array | None = None, dtype: Any = None
) -> jax.Array:
    """Softmax attention on [B, T, heads, D], over the keys for which `mask` [B, T] is True.

    The result is finite even if every key is masked. An accelerator multiplies in `dtype`, if one is given.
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
    weights = jnp.exp(scores - _broadcast(jax.lax.stop_gradient(scores).max(axis=2), scores, (0, 1)))
    # Normalising after the product spares the backward pass its sums over all pairs of tokens.
    mixed = weights @ value
    mixed /= _broadcast(weights.sum(axis=2), mixed, (0, 1))
    return mixed.reshape(batch, heads, tokens, width).swapaxes(1, 2)


def _narrow_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _frozen_product(x: jax.Array, kernel: jax.Array, transposed: jax.Array) -> jax.Array:
    return _narrow_product(x, kernel)


# Autodiff would multiply the cotangent in float32. The transpose is stored, because a CPU's fast matrix
# product cannot transpose its operand on the fly.
_frozen_product.defvjp(
    lambda x, kernel, transposed: (_narrow_product(x, kernel), transposed),
    lambda transposed, cotangent: (_narrow_product(cotangent, transposed), None, None),
)


class Dense(nn.Module):
    """A dense layer that is faster when its kernel is frozen in a narrow type, such as bfloat16.

    To freeze it, add the kernel's transpose to its parameters as `transposed`. The kernel then gets no
    gradient, and the products of both passes are taken in its type.
    """

    width: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        transposed: jax.Array | None = self.get_variable("params", "transposed")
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
