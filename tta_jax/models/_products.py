"""The image models' matrix products, written for speed when the matrices are frozen."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp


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


def attention_of_one(query: jax.Array, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Attention for one query [B, 1, heads, D] over tokens x[B, T, W], given their joint QKV layer.

    The layer is applied to the query and to the mixed tokens, so no token's key or value is computed.
    """
    _, to_key, to_value = jnp.unstack(kernel.reshape(len(kernel), 3, *query.shape[2:]), axis=1)
    sought = jnp.einsum("bhd,whd->bhw", query[:, 0] / math.sqrt(query.shape[-1]), to_key)
    mixed = jnp.einsum("bhw,whd->bhd", jax.nn.softmax(sought @ x.mT) @ x, to_value)
    return (mixed if bias is None else mixed + bias.reshape(3, *query.shape[2:])[2])[:, None]
