"""Denoising attention (arXiv 2207.13529): attention over a weighted set of vectors."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_io import checks
from nvdp_jax._privacy.posteriors import Sample


class DenoisingAttention(nn.Module):
    """A Flax layer in which queries [..., Q, any width] attend to a `Sample`, giving [..., Q, features].

    With s the square root of the head dimension, a projected query q gives component i the score

        q . (W_K z_i) / s + ln pi_i - |z_i|^2 / (2 s)

    The sample is z[..., K, d] and log_pi[..., K]. A `log_pi` of None means equal weights, and -inf masks a
    component. The leading axes of the queries and the sample broadcast, so one set of queries serves a batch.

    The layer has query, key, value and output projections and no residual, so the queries only weight the
    components. That still reveals them: in a private model they must be learned constants or functions of
    the release, never the clean encoder's output.

    >>> layer, released = DenoisingAttention(features=16, heads=2), Sample(z=jnp.ones((5, 3, 8)))
    >>> output, variables = layer.init_with_output(jax.random.key(0), jnp.ones((1, 16)), released)
    >>> output.shape
    (5, 1, 16)

    Attributes:
        features: The width of the output, a multiple of `heads`.
        heads: The number of heads.
    """

    features: int
    heads: int = 1

    @nn.compact
    def __call__(self, queries: jax.Array, sample: Sample) -> jax.Array:
        if checks.integer("features", self.features) % checks.integer("heads", self.heads):
            raise ValueError(f"features must be a multiple of heads, got {self.features} and {self.heads}")
        _check_shapes(queries, sample)
        per_head = (self.heads, self.features // self.heads)
        init = nn.initializers.lecun_normal(in_axis=0, out_axis=(1, 2))
        attended = denoising_attention(
            nn.DenseGeneral(per_head, name="query")(queries),
            sample,
            self.param("key_kernel", init, (sample.z.shape[-1], *per_head)),
            self.param("value_kernel", init, (sample.z.shape[-1], *per_head)),
        )
        # The weights sum to 1, so the output's bias stands in for that of the values.
        return nn.DenseGeneral(self.features, axis=(-2, -1), name="output")(attended)


def denoising_attention(
    queries: jax.Array, sample: Sample, key_kernel: jax.Array, value_kernel: jax.Array
) -> jax.Array:
    """Projected queries [..., Q, H, e] and kernels [d, H, e] give [..., Q, H, e], for H heads of size e."""
    z, log_pi = sample
    scale = math.sqrt(queries.shape[-1])
    bias = -jnp.sum(z**2, axis=-1) / (2 * scale)
    if log_pi is not None:
        bias += log_pi
    keys, values = (jnp.einsum("...kd,dhe->...khe", z, kernel) for kernel in (key_kernel, value_kernel))
    scores = jnp.einsum("...qhe,...khe->...qhk", queries, keys) / scale + bias[..., None, None, :]
    return jnp.einsum("...qhk,...khe->...qhe", jax.nn.softmax(scores), values)


def _check_shapes(queries: jax.Array, sample: Sample) -> None:
    if not isinstance(sample, Sample):
        raise ValueError(f"expected a Sample, from `sample` or `release`, got {type(sample).__name__}")
    if queries.ndim < 2:
        raise ValueError(f"queries must have shape [..., queries, features], got {queries.shape}")
    if sample.z.ndim < 2:
        raise ValueError(f"z must have shape [..., slots, dim], got {sample.z.shape}")
    if sample.log_pi is not None and sample.log_pi.shape != sample.z.shape[:-1]:
        raise ValueError(f"log_pi must have shape {sample.z.shape[:-1]}, got {sample.log_pi.shape}")
