"""The Vision Transformer classifier (Dosovitskiy et al., arXiv 2010.11929)."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_nn.layers import Activation, Dense, LayerNorm, Patches, attention


def _attention_of_one_query(
    query: jax.Array, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Attention for one query [B, 1, heads, D] over tokens x[B, T, W], given their joint QKV layer.

    The layer is applied to the query and to the mixed tokens, so no token's key or value is computed.
    """
    _, to_key, to_value = jnp.unstack(kernel.reshape(len(kernel), 3, *query.shape[2:]), axis=1)
    projected_query = jnp.einsum("bhd,whd->bhw", query[:, 0] / math.sqrt(query.shape[-1]), to_key)
    mixed = jnp.einsum("bhw,whd->bhd", jax.nn.softmax(projected_query @ x.mT) @ x, to_value)
    return (mixed if bias is None else mixed + bias.reshape(3, *query.shape[2:])[2])[:, None]


class Block(nn.Module):
    heads: int
    hidden: int
    qkv_bias: bool
    norm_epsilon: float
    activation: Activation

    @nn.compact
    def __call__(self, x: jax.Array, *, last: bool) -> jax.Array:
        """Maps [B, T, D] to the same shape or, in the `last` block, to the class token alone."""
        width = x.shape[-1]
        y = LayerNorm(self.norm_epsilon, name="attention_norm")(x)
        x, querying = (x[:, :1], y[:, :1]) if last else (x, y)
        qkv = Dense(3 * width, self.qkv_bias, name="qkv")(querying)
        query, key, value = jnp.split(
            qkv.reshape(*x.shape[:2], 3 * self.heads, width // self.heads), 3, axis=2
        )
        layer: dict[str, jax.Array] = self.get_variable("params", "qkv")
        if last:
            y = _attention_of_one_query(query, y, layer["kernel"], layer.get("bias"))
        else:
            y = attention(query, key, value, dtype=layer["kernel"].dtype)
        x += Dense(width, name="attention_out")(y.reshape(x.shape))

        y = LayerNorm(self.norm_epsilon, name="mlp_norm")(x)
        y = self.activation(Dense(self.hidden, name="mlp_in")(y))
        return x + Dense(width, name="mlp_out")(y)


class ViT(nn.Module):
    classes: int
    patch: int
    width: int
    depth: int
    heads: int
    hidden: int
    qkv_bias: bool
    norm_epsilon: float
    activation: Activation

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps images [B, H, W, C] to logits [B, classes]."""
        chex.assert_rank(images, 4)
        x = Patches(self.width, self.patch, name="patches")(images)
        x = x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)
        class_token = self.param("class_token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.broadcast_to(class_token, (x.shape[0], 1, self.width)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for i in range(self.depth):
            block = Block(
                self.heads, self.hidden, self.qkv_bias, self.norm_epsilon, self.activation, name=f"block_{i}"
            )
            x = block(x, last=i == self.depth - 1)
        features = LayerNorm(self.norm_epsilon, name="final_norm")(x[:, 0])
        return nn.Dense(self.classes, name="head")(features)
