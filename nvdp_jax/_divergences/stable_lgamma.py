"""Bregman divergences of log and lgamma that keep their relative accuracy in float32.

Written with lgamma itself, a divergence between close Dirichlets is a small difference of large numbers.
Here the parts that cancel are removed algebraically, and what is left is a sum of terms of its own size.
"""

import jax
import jax.numpy as jnp

# Stirling's series for lgamma: the coefficient of each power of 1 / x.
_STIRLING = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680}


def log_gap(change: jax.Array, log_ratio: jax.Array) -> jax.Array:
    """change - ln(1 + change). The caller gives `log_ratio` = ln(1 + change), which it knows more exactly."""
    near = (change > -0.5) & (change < 1)
    small = jnp.where(near, change, 0.0)
    # ln(1 + u) = 2 atanh(s) for s = u / (2 + u), and u - 2 s = u s.
    s = small / (2 + small)
    series = jnp.zeros_like(s)
    for term in range(16 if change.dtype == jnp.float64 else 6, 0, -1):
        series = s**2 * (series + 1 / (2 * term + 1))
    return jnp.where(near, s * (small - 2 * series), change - log_ratio)


def exp_gap(t: jax.Array) -> jax.Array:
    """exp(t) - 1 - t."""
    return log_gap(jnp.expm1(t), t)


def dirichlet(log_alpha: jax.Array, t: jax.Array, present: jax.Array) -> jax.Array:
    """KL(Dirichlet(alpha) || Dirichlet(alpha exp(t))) over the components `present`: [K, ...] -> [...].

    lgamma(x) is x ln x - x plus a slowly growing rest. The first part's share of the divergence depends only
    on how the proportions differ, and so it can be summed without subtracting the totals' share.
    """
    masked = jnp.where(present, log_alpha, -jnp.inf)
    log_total = jax.nn.logsumexp(masked, axis=0)
    log_share = masked - log_total
    # t is measured relative to the largest component's. Otherwise its huge count multiplies a rounding error.
    largest = jnp.max(jnp.where(masked == masked.max(axis=0), t, -jnp.inf), axis=0)
    u = jnp.where(present, t - largest, 0.0)
    growth = jnp.sum(jnp.exp(log_share) * jnp.expm1(u), axis=0)
    near = growth > -0.5
    total_u = jnp.where(
        near, jnp.log1p(jnp.where(near, growth, 0.0)), jax.nn.logsumexp(log_share + u, axis=0)
    )
    each = jnp.exp(log_alpha + t) * exp_gap(total_u - u) + lgamma_rest(log_alpha, t)
    return jnp.sum(jnp.where(present, each, 0.0), axis=0) - lgamma_rest(log_total, largest + total_u)


def lgamma_rest(log_x: jax.Array, t: jax.Array) -> jax.Array:
    """f(y) - f(x) - f'(x) (y - x), for f(x) = lgamma(x) - x ln x + x and y = x exp(t).

    lgamma(x) = lgamma(x + n) - sum of ln(x + k) for k < n moves both points to where Stirling's series holds.
    """
    n = 12 if log_x.dtype == jnp.float64 else 3
    x, y = jnp.exp(log_x), jnp.exp(log_x + t)
    step = x * jnp.expm1(t)
    total = exp_gap(t)
    for k in range(1, n):
        total += log_gap(step / (x + k), jnp.log((y + k) / (x + k)))
    change, log_ratio = step / (x + n), jnp.log((y + n) / (x + n))
    total -= (n - 0.5) * log_gap(change, log_ratio)
    total -= y * log_gap(n * jnp.expm1(-t) / (x + n), log_ratio - t)
    # The Bregman divergence of each power of 1 / x follows from that of the power before.
    gap, lead = jnp.zeros_like(total), change**2
    for power in range(1, max(_STIRLING) + 1):
        gap, lead = (gap + power * lead) / (y + n), lead / (x + n)
        if power in _STIRLING:
            total += _STIRLING[power] * gap
    return total
