"""The exact Rényi divergence between two posteriors."""

import jax
import jax.numpy as jnp

from nvdp_jax._divergences import stable_lgamma
from nvdp_jax._privacy.limits import check_order
from nvdp_jax._privacy.posteriors import Posterior, widen

# The exponential of anything greater is about to overflow float32.
_MOST_LOG_RATIO = 80.0


def renyi_divergence(p: Posterior, q: Posterior, *, order: float) -> jax.Array:
    """D(p || q) between samples of two posteriors, summed over their components: [..., K, d] -> [...].

    Components are matched by position, leading axes broadcast, and no prior is added. The divergence is not
    symmetric, and privacy needs both directions. Works under `jit`, `vmap` and `grad`, accurately in float32.

    The result is infinite, never NaN, if a variance of p reaches order / (order - 1) times that of q, or a
    pseudo-count of q reaches that multiple of p's. It is also infinite for a NaN argument, for pseudo-counts
    more than e^80 apart, and for a component masked (`log_alpha = -inf`) on one side only. A component masked
    on both sides has no part in the weights, and a lone component's weight is always 1.

    Raises:
        ValueError: If `order` is not above 1, K or d differ, or only one side has weights.
    """
    excess = check_order(order) - 1
    p, q = widen(p), widen(q)
    if p.mean.shape[-2:] != q.mean.shape[-2:]:
        raise ValueError(f"p and q must have the same slots and dim, got {p.mean.shape} and {q.mean.shape}")
    if (p.log_alpha is None) != (q.log_alpha is None):
        raise ValueError("log_alpha must be given for both p and q, or for neither")
    return divergence(p, q, excess)


@jax.jit
def divergence(p: Posterior, q: Posterior, excess: jax.Array | float) -> jax.Array:
    """`renyi_divergence` at order 1 + `excess`, unchecked. Fields broadcast, and `excess` may be traced."""
    total = _gaussian(p, q, excess)
    if p.log_alpha is not None and q.log_alpha is not None and p.log_alpha.shape[-1] > 1:
        total += _dirichlet(p.log_alpha, q.log_alpha, excess)
    return jnp.where(jnp.isnan(total), jnp.inf, total)


def _gaussian(p: Posterior, q: Posterior, excess: jax.Array | float) -> jax.Array:
    t, share, finite = _mix(2 * (p.log_std - q.log_std), excess)
    distance = (p.mean - q.mean) * jnp.exp(-q.log_std)
    spread = stable_lgamma.exp_gap(t) + stable_lgamma.log_gap(-share, jnp.log1p(-share)) / excess
    terms = (1 + excess) * distance**2 / (1 - share) + spread
    return jnp.sum(jnp.where(finite, terms, jnp.inf), axis=(-2, -1)) / 2


def _dirichlet(log_a: jax.Array, log_b: jax.Array, excess: jax.Array | float) -> jax.Array:
    """In an exponential family, D(a || b) = KL(a || b) + KL(a || a + excess (a - b)) / excess."""
    *batch, components = shape = jnp.broadcast_shapes(log_a.shape, log_b.shape)
    # With the short axis of components first, the CPU vectorises over pairs and runs several times as fast.
    log_a, log_b = (jnp.broadcast_to(side, shape).reshape(-1, components).T for side in (log_a, log_b))
    present = (log_a != -jnp.inf) | (log_b != -jnp.inf)
    log_a, log_b = jnp.where(present, log_a, 0.0), jnp.where(present, log_b, 0.0)
    t, share, finite = _mix(jnp.where(log_b - log_a > -_MOST_LOG_RATIO, log_b - log_a, jnp.inf), excess)
    # With every component masked there are no weights, but the sums still need a term.
    present |= ~jnp.any(present, axis=0)
    plain, mixed = stable_lgamma.dirichlet(
        jnp.where(finite, log_a, 0.0)[:, None], jnp.stack([t, jnp.log1p(-share)], axis=1), present[:, None]
    )
    total = plain + mixed / excess
    total = jnp.where(jnp.all(finite, axis=0), jnp.where(total < 0, 0.0, total), jnp.inf)
    return jnp.where(jnp.sum(present, axis=0) > 1, total, 0.0).reshape(batch)


def _mix(t: jax.Array, excess: jax.Array | float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For a log ratio `t`, returns (t, share, finite), where share = excess (exp(t) - 1).

    A term is finite while its share is below 1. Elsewhere t and share are set to 0, which keeps NaN out of
    the gradient. A share within rounding of 1 counts as 1, so that a deviation on the published floor gives
    infinity, as it does in exact arithmetic.
    """
    finite = excess * jnp.expm1(t) < 1 - 8 * jnp.finfo(t.dtype).eps
    t = jnp.where(finite, t, 0.0)
    return t, excess * jnp.expm1(t), finite
