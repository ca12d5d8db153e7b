"""The ConvNeXt classifier (Liu et al., arXiv 2201.03545)."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_nn.layers import Activation, Dense, LayerNorm, Patches

_INNER_EPSILON = 1e-6


def _convolved(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=x.shape[-1]
    )


@jax.custom_vjp
@jax.jit
def _by_shifts(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`_convolved` as shifted products, since XLA's grouped convolution is thirty times slower on a CPU."""
    padded = jnp.pad(x, ((0, 0), (3, 3), (3, 3), (0, 0)))
    # On a small feature map, the outer taps of the kernel meet only padding and are skipped.
    rows, columns = (range(max(0, 4 - side), min(7, 3 + side)) for side in x.shape[1:3])

    def add_row(i: jax.Array, total: jax.Array) -> jax.Array:
        return total + sum(
            jax.lax.dynamic_slice(padded, (0, i, j, 0), x.shape) * kernel[i, j] for j in columns
        )

    return jax.lax.fori_loop(rows.start, rows.stop, add_row, jnp.zeros_like(x))


def _by_shifts_backward(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = saved
    (of_kernel,) = jax.vjp(lambda kernel: _by_shifts.fun(x, kernel), kernel)[1](cotangent)
    return _by_shifts(cotangent, kernel[::-1, ::-1]), of_kernel


_by_shifts.defvjp(lambda x, kernel: (_by_shifts(x, kernel), (x, kernel)), _by_shifts_backward)


class Depthwise(nn.Module):
    """A 7x7 convolution of each channel by itself."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (7, 7, 1, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return (_by_shifts if jax.default_backend() == "cpu" else _convolved)(x, kernel) + bias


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
