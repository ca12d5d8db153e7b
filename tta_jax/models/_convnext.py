"""The ConvNeXt classifier (Liu et al., arXiv 2201.03545)."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from tta_jax.models._layers import Activation, Dense, LayerNorm, Patches

_INNER_EPSILON = 1e-6


class Depthwise(nn.Module):
    """A 7x7 convolution of each channel by itself."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _, height, width, channels = x.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (7, 7, 1, channels))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        # Shifted products, because XLA's grouped convolution is many times slower on a CPU.
        padded = jnp.pad(x, ((0, 0), (3, 3), (3, 3), (0, 0)))
        taps = [(i, j) for i in range(7) for j in range(7) if abs(i - 3) < height and abs(j - 3) < width]
        return sum((padded[:, i : i + height, j : j + width] * kernel[i, j] for i, j in taps), bias)


class Block(nn.Module):
    layer_scale: bool
    activation: Activation

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        y = LayerNorm(_INNER_EPSILON, name="norm")(Depthwise(name="depthwise")(x))
        y = Dense(width, name="mlp_out")(self.activation(Dense(4 * width, name="mlp_in")(y)))
        if self.layer_scale:
            y *= self.param("layer_scale", nn.initializers.constant(0.1), (width,))
        return x + y


class ConvNeXt(nn.Module):
    classes: int
    patch: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    layer_scale: bool
    final_epsilon: float
    activation: Activation

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps images [B, H, W, C] to logits [B, classes]."""
        chex.assert_rank(images, 4)
        x = Patches(self.widths[0], self.patch, name="patches")(images)
        x = LayerNorm(_INNER_EPSILON, name="stem_norm")(x)
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if stage:
                x = LayerNorm(_INNER_EPSILON, name=f"stage_{stage}_norm")(x)
                x = Patches(width, 2, name=f"stage_{stage}_downsample")(x)
            for i in range(depth):
                x = Block(self.layer_scale, self.activation, name=f"stage_{stage}_block_{i}")(x)
        features = LayerNorm(self.final_epsilon, name="final_norm")(x.mean(axis=(1, 2)))
        return nn.Dense(self.classes, name="head")(features)
