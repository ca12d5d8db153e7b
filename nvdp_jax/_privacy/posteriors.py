"""Posteriors, samples of them, and the reparameterised draw that training uses."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Above this alpha a Gamma variate is drawn as the cube of a normal, which is then exact to 1e-6.
# JAX's own Gamma gradient loops for longer as alpha grows.
_LOG_LARGE_ALPHA = math.log(1e4)
# Below this a component's weight is 0 in any case, and 1 / alpha would soon overflow.
_LOG_SMALL_ALPHA = -60.0
# Stands for the log weight of a masked component inside a softmax, where -inf could give a NaN gradient.
_MASKED = -1e30


class Posterior(NamedTuple):
    """K independent Gaussian components in d dimensions, with Dirichlet weights over exactly these.

    K and d are the `slots` and `dim` of a `Bounds` or a `Cap`. The constant prior component of NVIB
    (arXiv 2207.13529) is not stored. It takes no part in samples, releases, divergences or certificates; a
    model that wants it sampled puts it in front as an ordinary component.

    Attributes:
        mean: [..., K, d].
        log_std: [..., K, d].
        log_alpha: [..., K], the logarithms of the pseudo-counts, or None for no weights.
    """

    mean: jax.Array
    log_std: jax.Array
    log_alpha: jax.Array | None = None


class Sample(NamedTuple):
    """A draw from a posterior.

    Attributes:
        z: [..., K, d].
        log_pi: [..., K], the logarithms of weights that sum to 1 over the K components, or None.
    """

    z: jax.Array
    log_pi: jax.Array | None = None


def reparameterised(key: jax.Array, posterior: Posterior) -> Sample:
    """Gaussian vectors and Dirichlet weights, differentiable in the posterior."""
    mean, log_std, log_alpha = posterior
    noise_key, weight_key = jax.random.split(key)
    z = mean + jnp.exp(log_std) * jax.random.normal(noise_key, mean.shape, mean.dtype)
    if log_alpha is None:
        return Sample(z)
    present = log_alpha != -jnp.inf
    log_pi = jax.nn.log_softmax(jnp.where(present, _log_gamma(weight_key, log_alpha), _MASKED))
    return Sample(z, jnp.where(present, log_pi, -jnp.inf))


def noiseless(posterior: Posterior) -> Sample:
    """The means, and the expected weights."""
    mean, _, log_alpha = posterior
    return Sample(mean, None if log_alpha is None else jax.nn.log_softmax(log_alpha))


def _log_gamma(key: jax.Array, log_alpha: jax.Array) -> jax.Array:
    """ln Gamma(alpha, 1) variates, with a finite gradient for every alpha."""
    gamma_key, boost_key, normal_key = jax.random.split(key, 3)
    shape, dtype = log_alpha.shape, log_alpha.dtype
    large = log_alpha > _LOG_LARGE_ALPHA
    # Gamma(alpha) is Gamma(alpha + 1) U^(1/alpha). JAX's own gradient is lost once the variate underflows.
    modest = jnp.where(large, 0.0, jnp.maximum(log_alpha, _LOG_SMALL_ALPHA))
    exact = jax.random.loggamma(gamma_key, jnp.exp(modest) + 1, dtype=dtype)
    exact -= jax.random.exponential(boost_key, shape, dtype) * jnp.exp(-modest)
    # Wilson and Hilferty's approximation.
    spread = jnp.exp(-jnp.where(large, log_alpha, _LOG_LARGE_ALPHA) / 2) / 3
    cubed = log_alpha + 3 * jnp.log1p(spread * (jax.random.normal(normal_key, shape, dtype) - spread))
    return jnp.where(large, cubed, exact)


def widen(posterior: Posterior) -> Posterior:
    """`posterior` with its shapes checked, as JAX arrays of one type, float32 or wider."""
    check_shapes(posterior)
    arrays = [None if field is None else jnp.asarray(field) for field in posterior]
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(arrays))
    return Posterior(*jax.tree.map(lambda array: array.astype(dtype), arrays))


def check_shapes(posterior: Posterior) -> None:
    """Raises unless the fields' shapes agree with each other. Nothing is broadcast."""
    if not isinstance(posterior, Posterior):
        raise ValueError(f"expected a Posterior, got {type(posterior).__name__}")
    shape = np.shape(posterior.mean)
    if len(shape) < 2 or 0 in shape[-2:]:
        raise ValueError(f"mean must have shape [..., slots, dim], got {shape}")
    if np.shape(posterior.log_std) != shape:
        raise ValueError(f"log_std must have the mean's shape {shape}, got {np.shape(posterior.log_std)}")
    if posterior.log_alpha is not None and np.shape(posterior.log_alpha) != shape[:-1]:
        raise ValueError(f"log_alpha must have shape {shape[:-1]}, got {np.shape(posterior.log_alpha)}")


def check_size(posterior: Posterior, *, slots: int, dim: int) -> None:
    """Raises unless the posterior is well formed and has the size that a certificate was computed for."""
    check_shapes(posterior)
    if (found := np.shape(posterior.mean)[-2:]) != (slots, dim):
        raise ValueError(
            f"the posterior has slots={found[0]} and dim={found[1]}, "
            f"but the certificate is for slots={slots} and dim={dim}"
        )
