"""The exact GELU, for the backbones of both methods."""

import math

import jax
import jax.numpy as jnp


def _cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))  # JAX's GELU uses erfc, which is slower on a CPU


@jax.custom_jvp
def gelu(x: jax.Array) -> jax.Array:
    return x * _cdf(x)


# With the slope in one piece, the backward pass keeps one array instead of three.
gelu.defjvps(lambda tangent, _, x: tangent * (_cdf(x) + x * jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)))
