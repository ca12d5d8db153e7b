"""The nonparametric variational information bottleneck (arXiv 2207.13529, 2312.00662) and its two losses."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_io import checks
from nvdp_jax._divergences import stable_lgamma
from nvdp_jax._privacy.posteriors import Posterior, widen


class NVIB(nn.Module):
    """Maps each vector of x[..., K, features] to one slot of a `Posterior`.

    Where `features == dim` it starts as the identity, with pseudo-counts that cancel the norm term of
    denoising attention, so that the two together begin close to ordinary attention. Otherwise the mean starts
    as a random projection and every pseudo-count at 1.

    Attributes:
        dim: The length of a slot's vector.
        head_dim: The head dimension of the attention that will read the slots.
        initial_std: Every deviation at the start. Put it inside the box, since a clamp passes no gradient.
    """

    dim: int
    head_dim: int
    initial_std: float = 0.1

    @nn.compact
    def __call__(self, x: jax.Array) -> Posterior:
        dim = checks.integer("dim", self.dim)
        scale = math.sqrt(checks.integer("head_dim", self.head_dim))
        log_variance = 2 * math.log(checks.positive("initial_std", self.initial_std))
        chex.assert_shape(x, (..., None, None))
        x = x.astype(jnp.result_type(x, jnp.float32))  # the squares overflow float16
        identity = x.shape[-1] == dim
        zeros, constant = nn.initializers.zeros, nn.initializers.constant
        mean = nn.Dense(
            dim,
            kernel_init=constant(jnp.eye(dim)) if identity else nn.initializers.lecun_normal(),
            name="mean",
        )
        variance = nn.Dense(dim, kernel_init=zeros, bias_init=constant(log_variance), name="log_variance")
        quadratic = nn.Dense(
            1, use_bias=False, kernel_init=constant(0.5 / scale if identity else 0.0), name="alpha_quadratic"
        )
        linear = nn.Dense(
            1, kernel_init=zeros, bias_init=constant(-10.0 if identity else 0.0), name="alpha_linear"
        )
        return Posterior(mean(x), variance(x) / 2, (quadratic(x**2) + linear(x))[..., 0])


def gaussian_kl(posterior: Posterior, mask: jax.Array | None = None) -> jax.Array:
    """L_G: each slot's KL from the standard normal, per dimension, weighted by its share of alpha.

    The prior slot (pseudo-count 1, KL 0) is added here. Without `log_alpha`, every slot counts 1.

    Args:
        posterior: [..., K, d].
        mask: bool[..., K]; True keeps. What a masked slot holds affects neither the loss nor its gradient.

    Returns:
        One loss for each row, [...].
    """
    mean, log_std, log_alpha, _ = _with_prior(posterior, mask)
    slots = jnp.mean(mean**2 + stable_lgamma.exp_gap(2 * log_std), axis=-1) / 2
    return jnp.sum(jax.nn.softmax(log_alpha)[..., 1:] * slots, axis=-1)


def dirichlet_kl(
    posterior: Posterior, mask: jax.Array | None = None, *, prior_per_slot: float = 0.0
) -> jax.Array:
    """L_D: the KL between symmetric Dirichlets with the posterior's and the prior's totals, per slot.

    Arguments and result are as in `gaussian_kl`. The prior's total pseudo-count is 1, plus `prior_per_slot`
    (the papers' Delta) for each slot kept.
    """
    prior_per_slot = checks.non_negative("prior_per_slot", prior_per_slot)
    _, _, log_alpha, kept = _with_prior(posterior, mask)
    log_total = jax.nn.logsumexp(log_alpha, axis=-1)
    t = jnp.log1p(prior_per_slot * kept) - log_total
    # The proportions are equal on both sides, so lgamma's leading part drops out.
    return stable_lgamma.lgamma_rest(log_total - jnp.log1p(kept), t) - stable_lgamma.lgamma_rest(
        log_total, t
    ) / (kept + 1)


def _with_prior(
    posterior: Posterior, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The masked mean and log_std, log_alpha[..., 1 + K] with the prior's in front, and the slots kept."""
    mean, log_std, log_alpha = widen(posterior)
    keep = jnp.ones(mean.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    chex.assert_shape(keep, mean.shape[:-1])
    log_alpha = jnp.where(
        keep, jnp.zeros(keep.shape, mean.dtype) if log_alpha is None else log_alpha, -jnp.inf
    )
    return (
        jnp.where(keep[..., None], mean, 0.0),
        jnp.where(keep[..., None], log_std, 0.0),
        jnp.concatenate([jnp.zeros_like(log_alpha[..., :1]), log_alpha], axis=-1),
        jnp.sum(keep, axis=-1, dtype=mean.dtype),
    )
