"""The nonparametric variational information bottleneck (arXiv 2207.13529, 2312.00662) and its two losses."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_io import checks
from nvdp_jax._divergences import stable_lgamma
from nvdp_jax._privacy.posteriors import Posterior, widen

# The published start of the log pseudo-counts' bias.
_ALPHA_BIAS = -10.0


class NVIB(nn.Module):
    """A Flax layer that maps K vectors, x[..., K, features], to a `Posterior` of K components [..., K, dim].

    The mean and the log variance are linear in each vector, and the log pseudo-count is quadratic. The layer
    adds no noise and clips nothing: pass its output to `sample` in training, and to `release` afterwards.
    For one vector a row, give `x[..., None, :]`. A certificate needs the same K for every input.

    If `features == dim`, the layer starts as published: the mean is the identity, and the pseudo-counts
    cancel the norm term of `DenoisingAttention`, so that the two together begin close to ordinary attention.
    Otherwise the mean starts as a random projection and every pseudo-count at 1. The published pseudo-counts
    start near exp(-10), and get no gradient from `sample` while they lie outside a box's `alpha` range.

    >>> posterior, variables = NVIB(dim=8).init_with_output(jax.random.key(0), jnp.ones((5, 2, 32)))
    >>> posterior.mean.shape, posterior.log_std.shape, posterior.log_alpha.shape
    ((5, 2, 8), (5, 2, 8), (5, 2))

    Attributes:
        dim: The length of a component's vector.
        head_dim: The head dimension, `features // heads`, of the attention that will read the components.
            It matters only to the published start, and is `dim` by default.
        initial_std: Every standard deviation at the start. To learn deviations within `Bounds`, put this
            inside their `std` range, since clipping passes no gradient from outside.
    """

    dim: int
    head_dim: int | None = None
    initial_std: float = 0.1

    @nn.compact
    def __call__(self, x: jax.Array) -> Posterior:
        dim = checks.integer("dim", self.dim)
        head_dim = dim if self.head_dim is None else checks.integer("head_dim", self.head_dim)
        log_variance = 2 * math.log(checks.positive("initial_std", self.initial_std))
        x = jnp.asarray(x)
        if x.ndim < 2:
            raise ValueError(f"x must have shape [..., slots, features], got {x.shape}")
        x = x.astype(jnp.result_type(x, jnp.float32))  # the squares overflow float16

        zeros, constant = nn.initializers.zeros, nn.initializers.constant
        if x.shape[-1] == dim:
            mean_init = constant(jnp.eye(dim))
            quadratic_init, bias_init = constant(0.5 / math.sqrt(head_dim)), constant(_ALPHA_BIAS)
        else:
            mean_init, quadratic_init, bias_init = nn.initializers.lecun_normal(), zeros, zeros
        mean = nn.Dense(dim, kernel_init=mean_init, name="mean")
        variance = nn.Dense(dim, kernel_init=zeros, bias_init=constant(log_variance), name="log_variance")
        quadratic = nn.Dense(1, use_bias=False, kernel_init=quadratic_init, name="alpha_quadratic")
        linear = nn.Dense(1, kernel_init=zeros, bias_init=bias_init, name="alpha_linear")
        return Posterior(mean(x), variance(x) / 2, (quadratic(x**2) + linear(x))[..., 0])


def kl_gaussian(posterior: Posterior, mask: jax.Array | None = None) -> jax.Array:
    """NVIB's Gaussian loss, L_G: a weighted mean of the components' KL divergences from the standard normal.

        sum over i of (alpha_i / A) KL(N(mean_i, std_i^2) || N(0, I)) / d

    It is divided by the dimension d, as published. A is the total pseudo-count, which includes 1 for the
    prior component; that is added here, so leave it out of `posterior`. Without `log_alpha`, each alpha is 1.
    This is a regulariser for training, and no privacy figure.

    >>> float(kl_gaussian(Posterior(mean=jnp.full((1, 8), 2.0), log_std=jnp.zeros((1, 8)))))
    1.0

    Args:
        posterior: [..., K, d].
        mask: bool[..., K], True for the components to keep; by default all. `log_alpha = -inf` masks one too.
            What a masked component holds affects neither the loss nor its gradient.

    Returns:
        One loss for each row, [...], in float32 or wider.

    Raises:
        ValueError: If the shapes of the posterior's fields and of the mask disagree.
    """
    mean, log_std, _ = posterior = widen(posterior)
    keep, log_alpha = _with_prior(posterior, mask)
    mean, log_std = jnp.where(keep[..., None], mean, 0.0), jnp.where(keep[..., None], log_std, 0.0)
    each = jnp.mean(mean**2 + stable_lgamma.exp_gap(2 * log_std), axis=-1) / 2
    return jnp.sum(jax.nn.softmax(log_alpha)[..., 1:] * each, axis=-1)


def kl_dirichlet(
    posterior: Posterior, mask: jax.Array | None = None, *, prior_per_component: float = 0.0
) -> jax.Array:
    """NVIB's Dirichlet loss, L_D, which pulls the total pseudo-count towards the prior's.

        KL(Dirichlet(A / n, ..., A / n) || Dirichlet(A_p / n, ..., A_p / n)) / n

    n counts the components kept and the prior component, which is added here with a pseudo-count of 1. A is
    their total pseudo-count, and A_p = 1 + prior_per_component (n - 1). Without `log_alpha`, each alpha is 1.
    This is a regulariser for training, and no privacy figure.

    >>> zeros = jnp.zeros((2, 8))
    >>> round(float(kl_dirichlet(Posterior(zeros, zeros, log_alpha=jnp.log(jnp.array([0.5, 0.7]))))), 4)
    0.1267

    Args:
        posterior: [..., K, d].
        mask: bool[..., K], as in `kl_gaussian`.
        prior_per_component: The prior's pseudo-count for each component kept: the papers' Delta.

    Returns:
        One loss for each row, [...], in float32 or wider.

    Raises:
        ValueError: If the shapes disagree, or `prior_per_component` is negative.
    """
    prior_per_component = checks.non_negative("prior_per_component", prior_per_component)
    keep, log_alpha = _with_prior(widen(posterior), mask)
    kept = jnp.sum(keep, axis=-1, dtype=log_alpha.dtype)
    log_total = jax.nn.logsumexp(log_alpha, axis=-1)
    log_ratio = jnp.log1p(prior_per_component * kept) - log_total
    # Both Dirichlets have equal proportions, so the x ln x parts of the lgammas cancel exactly.
    of_each = stable_lgamma.lgamma_rest(log_total - jnp.log1p(kept), log_ratio)
    return of_each - stable_lgamma.lgamma_rest(log_total, log_ratio) / (kept + 1)


def _with_prior(posterior: Posterior, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Which components are kept [..., K], and log_alpha[..., 1 + K]: the prior's first, -inf if masked."""
    shape = posterior.mean.shape[:-1]
    keep = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)
    if keep.shape != shape:
        raise ValueError(f"mask must have shape {shape}, got {keep.shape}")
    log_alpha = jnp.zeros(shape, posterior.mean.dtype) if posterior.log_alpha is None else posterior.log_alpha
    keep &= log_alpha != -jnp.inf
    prior = jnp.zeros_like(log_alpha[..., :1])
    return keep, jnp.concatenate([prior, jnp.where(keep, log_alpha, -jnp.inf)], axis=-1)
