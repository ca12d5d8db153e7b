"""Wav2Vec2 (Baevski et al. 2020), computed so that padding changes nothing."""

import dataclasses
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from _dp_nn import tensor_map
from _dp_nn.layers import LayerNorm, gelu
from nvdp_jax.encoders._inputs import Inputs
from nvdp_jax.encoders._transformer import Transformer

_FEATURE_NORM_EPSILON = 1e-5  # PyTorch's default, which the feature extractor keeps whatever the config says


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wav2Vec2(Transformer):
    conv_dim: tuple[int, ...]
    conv_kernel: tuple[int, ...]
    conv_stride: tuple[int, ...]
    conv_bias: bool = False
    feat_extract_norm: str = "group"
    do_stable_layer_norm: bool = False
    num_conv_pos_embeddings: int = 128
    num_conv_pos_embedding_groups: int = 16
    layer_norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.conv_dim) == len(self.conv_kernel) == len(self.conv_stride):
            raise ValueError("conv_dim, conv_kernel and conv_stride differ in length")
        if self.feat_extract_norm not in ("group", "layer"):
            raise ValueError(f"feat_extract_norm is {self.feat_extract_norm!r}, not 'group' or 'layer'")
        if self.hidden_size % self.num_conv_pos_embedding_groups:
            raise ValueError("hidden_size is not a multiple of num_conv_pos_embedding_groups")

    @property
    def pre_norm(self) -> bool:
        return self.do_stable_layer_norm

    def frames(self, samples: int) -> int:
        """How many states a waveform of this length gives."""
        for kernel, stride in zip(self.conv_kernel, self.conv_stride, strict=True):
            samples = max(0, (samples - kernel) // stride + 1)
        return samples

    def most_samples(self, frames: int) -> int:
        """The length of the longest waveform that gives this many states."""
        for kernel, stride in zip(self.conv_kernel[::-1], self.conv_stride[::-1], strict=True):
            frames = frames * stride + kernel - 1
        return frames

    def embed(self, params: Any, inputs: Inputs) -> Any:
        """The convolutional feature extractor, `params["features"]`, gets no gradient."""
        chex.assert_shape(inputs.waveform, (None, self.most_samples(inputs.mask.shape[1])))
        frozen = {"params": jax.lax.stop_gradient(params["features"])}
        # Clip by clip, because the first layer's output is 64 times as long as the last one's.
        features = jax.lax.map(
            lambda clip: Features(self).apply(frozen, *clip), (inputs.waveform, inputs.samples)
        )
        return Embedding(self).apply({"params": params["embedding"]}, features, inputs.mask)

    def embedding_shapes(self) -> dict[str, Any]:
        waveform = jax.ShapeDtypeStruct((self.most_samples(1),), jnp.float32)
        features = jax.ShapeDtypeStruct((1, 1, self.conv_dim[-1]), jnp.float32)
        return {
            "features": tensor_map.param_shapes(Features(self), waveform, 0),
            "embedding": tensor_map.param_shapes(Embedding(self), features, np.ones((1, 1), bool)),
        }


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """An unpadded convolution of x[..., T, I] with kernel[K, I, O], as one matrix product.

    On a CPU, XLA's own is about 20 times slower inside a loop, and 10 times slower for a grouped gradient.
    """
    starts = jnp.arange(0, x.shape[-2] - len(kernel) + 1, stride)
    windows = x.at[..., starts[:, None] + jnp.arange(len(kernel)), :].get(mode="promise_in_bounds")
    return jnp.tensordot(windows, kernel, 2)


class Convolution(nn.Module):
    width: int
    taps: int
    stride: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.ones, (self.taps, x.shape[-1], self.width))
        x = _convolve(x, kernel, self.stride)
        return x + self.param("bias", nn.initializers.zeros, (self.width,)) if self.use_bias else x


class ChannelNorm(nn.Module):
    """GroupNorm with one channel in each group, over the first `valid` steps of x[T, C]."""

    @nn.compact
    def __call__(self, x: jax.Array, valid: jax.Array) -> jax.Array:
        def mean(values: jax.Array) -> jax.Array:
            kept = jnp.where(jnp.arange(len(x))[:, None] < valid, values, 0)
            return kept.sum(axis=0) / jnp.maximum(valid, 1)

        centred = x - mean(x)
        scale = self.param("scale", nn.initializers.ones, x.shape[1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[1:])
        return centred * (scale * jax.lax.rsqrt(mean(centred**2) + _FEATURE_NORM_EPSILON)) + bias


class Features(nn.Module):
    network: Wav2Vec2

    @nn.compact
    def __call__(self, waveform: jax.Array, samples: jax.Array) -> jax.Array:
        """One padded waveform [S] to [T, C]. No convolution pads, so a clip's frames read no padding."""
        network, x = self.network, waveform[:, None]
        sizes = zip(network.conv_dim, network.conv_kernel, network.conv_stride, strict=True)
        for index, (width, kernel, stride) in enumerate(sizes):
            x = Convolution(width, kernel, stride, network.conv_bias, name=f"conv_{index}")(x)
            if network.feat_extract_norm == "layer":
                x = LayerNorm(_FEATURE_NORM_EPSILON, name=f"norm_{index}")(x)
            elif index == 0:
                x = ChannelNorm(name="norm_0")(x, valid=(samples - kernel) // stride + 1)
            x = gelu(x)
        return x


class Positions(nn.Module):
    """A wide grouped convolution over time, with weight normalisation: each tap has a length of its own."""

    taps: int
    groups: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        direction = self.param("direction", nn.initializers.ones, (self.taps, width // self.groups, width))
        length = self.param("length", nn.initializers.ones, (self.taps, 1, 1))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        kernel = direction * (length * jax.lax.rsqrt(jnp.sum(direction**2, axis=(1, 2), keepdims=True)))
        padded = jnp.pad(x, [(0, 0), (self.taps // 2, (self.taps - 1) // 2), (0, 0)])

        def by_group(array: jax.Array) -> jax.Array:
            return jnp.moveaxis(array.reshape(*array.shape[:2], self.groups, -1), 2, 0)

        # The windows are `taps` times the size of x, so only one group's exist at a time.
        convolve = jax.checkpoint(lambda group: _convolve(*group))
        groups = jax.lax.map(convolve, (by_group(padded), by_group(kernel)))
        return gelu(jnp.moveaxis(groups, 0, 2).reshape(x.shape) + bias)


class Embedding(nn.Module):
    network: Wav2Vec2

    @nn.compact
    def __call__(self, features: jax.Array, mask: jax.Array) -> jax.Array:
        """Features [B, T, C] and their mask [B, T] to [B, T, H]."""
        network = self.network
        x = LayerNorm(network.layer_norm_eps, name="feature_norm")(features)
        x = nn.Dense(network.hidden_size, name="projection")(x)
        # The convolution must read zeros past a clip's end, as it does when the clip is not padded.
        x = jnp.where(mask[..., None], x, 0)
        taps, groups = network.num_conv_pos_embeddings, network.num_conv_pos_embedding_groups
        x = x + Positions(taps, groups, name="positions")(x)
        return x if network.pre_norm else LayerNorm(network.layer_norm_eps, name="norm")(x)
