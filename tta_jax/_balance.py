"""Offsets to the logits that even out the predicted classes, learned from noisy statistics.

A shift in the images tends to push predictions towards a few classes, and undoing that gains more than
entropy minimisation does. But a stream whose classes really are uneven looks much the same, and evening it
out is ruinous. Margins tell the two apart. After a shift, the even boundaries run between clusters of
examples; with uneven classes they must cut through one, and the lead of the top logit shrinks. So the offsets
are always tried, but applied only while they cost little margin for each prediction that they change.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

_TOLERATED_COST = 0.38  # relative margin lost, for each prediction changed
_UNEVEN_COST = 0.15  # charged for each prediction that would still have to change
_DOUBT = 0.3  # charged for each deviation of the evidence's noise
_SURE = 0.012  # evidence, after those charges, at which the offsets apply in full
_MAX_OFFSET = 6.0


class Balance(NamedTuple):
    """Everything here is computed from noisy statistics alone."""

    trial: jax.Array  # [K] the offsets being tried
    smooth: jax.Array  # [K] their running mean
    applied: jax.Array  # [K] the part of `smooth` that the model uses
    excess: jax.Array  # [K] running mean of each class's share under `trial`, less 1/K
    evidence: jax.Array  # running mean; positive if the images are shifted, negative if classes are uneven
    updates: jax.Array


def start(classes: int) -> Balance:
    trial, smooth, applied, excess = jnp.zeros((4, classes), jnp.float32)
    return Balance(trial, smooth, applied, excess, jnp.float32(0), jnp.int32(0))


def statistics(balance: Balance, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each example's excess [B, K] and evidence [B], both of about unit size, from logits without offsets."""
    tried = logits + balance.trial
    before, after = _margin(logits), _margin(tried)
    cost = (before - after) / (before + after + 1e-12)  # a ratio, so that the logits' scale cancels
    changed = tried.argmax(axis=1) != logits.argmax(axis=1)
    return jax.nn.softmax(tried) - 1 / logits.shape[1], _TOLERATED_COST * changed - cost


def _margin(logits: jax.Array) -> jax.Array:
    best = jax.lax.top_k(logits, 2)[0]
    return best[:, 0] - best[:, 1]


def step(balance: Balance, excess: jax.Array) -> Balance:
    """Moves the trial offsets against a window's noisy mean excess."""
    excess -= excess.mean()
    gain = jnp.maximum(2 * 0.75**balance.updates, 1.0)  # quick at first, then steady enough to track
    trial = jnp.clip(balance.trial - gain * jnp.clip(excess.size * excess, -2, 2), -_MAX_OFFSET, _MAX_OFFSET)
    return balance._replace(
        trial=trial,
        smooth=0.4 * balance.smooth + 0.6 * trial,
        excess=(balance.excess + excess) / 2,
        updates=balance.updates + 1,
    )


def apply_if_safe(balance: Balance, evidence: jax.Array, deviation: float) -> Balance:
    """Applies the offsets as far as a window's noisy mean evidence, whose noise has `deviation`, allows."""
    evidence = 0.7 * balance.evidence + 0.3 * evidence
    surplus = evidence - _UNEVEN_COST * jnp.abs(balance.excess).sum() / 2 - _DOUBT * deviation
    return balance._replace(evidence=evidence, applied=jnp.clip(surplus / _SURE, 0, 1) * balance.smooth)


def apply_as_declared(balance: Balance, deviation: float) -> Balance:
    """Applies the offsets, shrunk as in James and Stein's estimator by the `deviation` of a class's share."""
    noise = 2 * (balance.smooth.size * deviation) ** 2
    trust = 1 - noise / jnp.maximum(jnp.mean(balance.smooth**2), noise)
    return balance._replace(applied=trust * balance.smooth)


def window(classes: int, noise_multiplier: float) -> int:
    """How many records give a class histogram that is worth a step, in whole batches of 64."""
    return 64 * math.ceil(max(128, classes * max(12, 3 * noise_multiplier)) / 64)
