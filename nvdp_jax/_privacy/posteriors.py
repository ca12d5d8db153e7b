"""Posteriors over slots, their clipping, and differentiable samples for training."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nvdp_jax._privacy.limits import MOST, Bounds, Cap

# JAX's Gamma gradient loops for longer as alpha grows, while the cube of a normal becomes exact to 1e-6.
_LOG_LARGE_ALPHA = math.log(1e4)
# Below this a slot's weight is 0 in any case, and 1 / alpha would soon overflow.
_LOG_SMALL_ALPHA = -60.0


class Posterior(NamedTuple):
    """Independent Gaussian slots, with Dirichlet weights over exactly these slots.

    The constant prior slot of NVIB (arXiv 2207.13529) is not stored. It takes no part in samples, releases,
    divergences or certificates; a model that wants it sampled puts it in front as an ordinary slot.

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
        log_pi: [..., K], the logarithms of weights that sum to 1 over the K slots, or None.
    """

    z: jax.Array
    log_pi: jax.Array | None = None


def clip_posterior(posterior: Posterior, bounds: Bounds) -> Posterior:
    """The nearest posterior inside `bounds`, up to rounding. Works under `jit`, `vmap` and `grad`.

    Each slot's mean is shrunk to `bounds.mean_norm`, and its deviations and pseudo-count are clamped, which
    passes no gradient outside the box. A slot with a non-finite mean, or a NaN anywhere, becomes the fixed
    point of mean 0, least deviation and greatest pseudo-count. If `bounds.alpha` is None, the weights are
    dropped. The result is float32 or wider.

    Raises:
        ValueError: If the slots or dimension differ from those of `bounds`, or its weights are missing.
    """
    if not isinstance(bounds, Bounds):
        raise ValueError(f"bounds must be a Bounds, got {type(bounds).__name__}")
    return clip_with(jnp, widen(posterior), bounds)


def sample(key: jax.Array, posterior: Posterior) -> Sample:
    """A reparameterised draw, for training. It gives no guarantee: `release` is the private one.

    z is Gaussian and pi is Dirichlet over the K slots given. A slot with `log_alpha = -inf` is masked, and
    gets `log_pi = -inf`.
    """
    mean, log_std, log_alpha = widen(posterior)
    noise_key, weight_key = jax.random.split(key)
    z = mean + jnp.exp(log_std) * jax.random.normal(noise_key, mean.shape, mean.dtype)
    if log_alpha is None:
        return Sample(z)
    present = log_alpha != -jnp.inf
    log_pi = jax.nn.log_softmax(jnp.where(present, _log_gamma(weight_key, log_alpha), -(MOST**2)))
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


def check_shapes(posterior: Posterior, limits: Bounds | Cap | None = None) -> None:
    """Raises unless the fields agree with each other and with `limits`. Nothing is broadcast."""
    if not isinstance(posterior, Posterior):
        raise ValueError(f"expected a Posterior, got {type(posterior).__name__}")
    shape = np.shape(posterior.mean)
    if len(shape) < 2 or 0 in shape[-2:]:
        raise ValueError(f"mean must have shape [..., slots, dim], got {shape}")
    if np.shape(posterior.log_std) != shape:
        raise ValueError(f"log_std must have the mean's shape {shape}, got {np.shape(posterior.log_std)}")
    if posterior.log_alpha is not None and np.shape(posterior.log_alpha) != shape[:-1]:
        raise ValueError(f"log_alpha must have shape {shape[:-1]}, got {np.shape(posterior.log_alpha)}")
    if limits is not None and shape[-2:] != (limits.slots, limits.dim):
        raise ValueError(
            f"the posterior has slots={shape[-2]} and dim={shape[-1]}, "
            f"but the certificate is for slots={limits.slots} and dim={limits.dim}"
        )


def clip_with(xp: ModuleType, posterior: Posterior, bounds: Bounds) -> Posterior:
    """`clip_posterior` in the array library `xp`, so that training and releases share one rule."""
    check_shapes(posterior, bounds)
    mean, log_std, log_alpha = posterior
    usable = xp.all(xp.isfinite(mean) & ~xp.isnan(log_std), axis=-1)
    if bounds.alpha is None:
        log_alpha = None
    elif log_alpha is None:
        raise ValueError("the bounds have an alpha range, but the posterior's log_alpha is None")
    else:
        usable &= ~xp.isnan(log_alpha)
        low, high = (math.log(end) if end else -math.inf for end in bounds.alpha)
        log_alpha = xp.clip(xp.where(usable, log_alpha, high), low, high)
    low, high = (math.log(min(end, MOST)) for end in bounds.std)
    log_std = xp.clip(xp.where(usable[..., None], log_std, low), low, high)
    return Posterior(
        _shrink(xp, xp.where(usable[..., None], mean, 0.0), bounds.mean_norm), log_std, log_alpha
    )


def _shrink(xp: ModuleType, mean: Any, limit: float) -> Any:
    if limit == 0:
        return xp.zeros_like(mean)
    # Scaling keeps the squares in range. The scale has a ceiling because XLA may multiply by its reciprocal,
    # which must not be flushed to zero.
    peak = xp.max(xp.abs(mean), axis=-1, keepdims=True)
    scale = xp.clip(peak, limit, float(xp.finfo(mean.dtype).max) * 2.0**-20)
    scaled = mean / scale
    square = xp.sum(scaled**2, axis=-1, keepdims=True)
    outside = square > (limit / scale) ** 2
    return xp.where(outside, scaled * (limit / xp.sqrt(xp.where(outside, square, 1.0))), mean)
