"""Denoising attention (arXiv 2207.13529): attention over a weighted set of vectors.

Shapes: Q queries, K slots of dimension d, H heads of dimension e. Leading axes broadcast.
"""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_io import checks
from nvdp_jax._privacy.posteriors import Posterior, Sample, widen


def denoising_attention(
    queries: jax.Array, sample: Sample, key_kernel: jax.Array, value_kernel: jax.Array
) -> jax.Array:
    """Attention with scores q . (W_K z) / s + ln pi - |z|^2 / (2 s), where s = sqrt(e).

    Args:
        queries: [..., Q, H, e], already projected.
        sample: z[..., K, d] and log_pi[..., K]. None means equal weights, and -inf masks a slot.
        key_kernel: [d, H, e].
        value_kernel: [d, H, e].

    Returns:
        [..., Q, H, e], without the values' bias.
    """
    z, log_pi = sample
    chex.assert_shape([key_kernel, value_kernel], (z.shape[-1], *queries.shape[-2:]))
    scale = math.sqrt(queries.shape[-1])
    bias = -jnp.sum(z**2, axis=-1) / (2 * scale)
    if log_pi is not None:
        chex.assert_shape(log_pi, z.shape[:-1])
        bias += log_pi
    keys, values = (jnp.einsum("...kd,dhe->...khe", z, kernel) for kernel in (key_kernel, value_kernel))
    scores = jnp.einsum("...qhe,...khe->...qhk", queries, keys) / scale + bias[..., None, None, :]
    return jnp.einsum("...qhk,...khe->...qhe", jax.nn.softmax(scores), values)


def closed_form_attention(
    queries: jax.Array, posterior: Posterior, key_kernel: jax.Array, value_kernel: jax.Array
) -> jax.Array:
    """`denoising_attention` over the posterior's Gaussian mixture itself, instead of over a sample.

    It reads the means directly, so it gives **no privacy**.
    """
    mean, log_std, log_alpha = widen(posterior)
    chex.assert_shape([key_kernel, value_kernel], (mean.shape[-1], *queries.shape[-2:]))
    scale = math.sqrt(queries.shape[-1])
    variance = jnp.exp(2 * log_std)
    total = variance + scale
    bias = -jnp.sum(mean**2 / total + jnp.log(total), axis=-1) / 2
    if log_alpha is not None:
        bias += log_alpha
    # The square (u - mean)^2 is expanded, so that no array has both a slot and a dimension for each query.
    u = jnp.einsum("...qhe,dhe->...qhd", queries, key_kernel)
    match, mix = "...qhd,...kd->...qhk", "...qhk,...kd->...qhd"
    scores = jnp.einsum(match, u, mean / total) - jnp.einsum(match, u**2, 1 / total) / 2
    weights = jax.nn.softmax(scores + bias[..., None, None, :])
    denoised = u * jnp.einsum(mix, weights, variance / total) + scale * jnp.einsum(mix, weights, mean / total)
    return jnp.einsum("...qhd,dhe->...qhe", denoised, value_kernel)


class DenoisingAttention(nn.Module):
    """Multi-head denoising attention: (queries[..., Q, features], Sample) -> [..., Q, features].

    It has query, key, value and output projections and no residual, so the queries only weight the slots.
    That still reveals them: in a private model they must be learned constants or functions of the release,
    never the clean encoder's output.

    Attributes:
        features: The width of the output, a multiple of `heads`.
        heads: The number of heads.
    """

    features: int
    heads: int

    @nn.compact
    def __call__(self, queries: jax.Array, sample: Sample) -> jax.Array:
        if checks.integer("features", self.features) % checks.integer("heads", self.heads):
            raise ValueError(f"features must be a multiple of heads, got {self.features} and {self.heads}")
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
