"""The Vision Transformer classifier (Dosovitskiy et al., arXiv 2010.11929)."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from tta_jax.models._common import Activation, layer_norm


class Block(nn.Module):
    heads: int
    hidden: int
    qkv_bias: bool
    norm_epsilon: float
    activation: Activation

    @nn.compact
    def __call__(self, x: jax.Array, outputs: int) -> jax.Array:
        """Maps [B, T, D] to the first `outputs` tokens, [B, outputs, D]."""
        width = x.shape[-1]
        y = layer_norm(self.norm_epsilon, "attention_norm")(x)
        qkv = nn.Dense(3 * width, use_bias=self.qkv_bias, name="qkv")(y)
        query, key, value = jnp.split(qkv.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        y = jax.nn.dot_product_attention(query[:, :outputs], key, value)
        x = x[:, :outputs] + nn.Dense(width, name="attention_out")(y.reshape(*y.shape[:2], width))

        y = layer_norm(self.norm_epsilon, "mlp_norm")(x)
        y = self.activation(nn.Dense(self.hidden, name="mlp_in")(y))
        return x + nn.Dense(width, name="mlp_out")(y)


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
        x = nn.Conv(self.width, (self.patch,) * 2, self.patch, "VALID", name="patches")(images)
        x = x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)
        class_token = self.param("class_token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.broadcast_to(class_token, (x.shape[0], 1, self.width)), x], axis=1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for i in range(self.depth):
            block = Block(
                self.heads, self.hidden, self.qkv_bias, self.norm_epsilon, self.activation, name=f"block_{i}"
            )
            # After the last attention, only the class token is read.
            x = block(x, outputs=1 if i == self.depth - 1 else x.shape[1])
        features = layer_norm(self.norm_epsilon, "final_norm")(x[:, 0])
        return nn.Dense(self.classes, name="head")(features)
