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
_SURE = 0.008  # evidence at which small offsets apply in full
_STAKE = 0.05  # what is added to that, for each unit of the offsets' variance times the evidence's noise
_MAX_OFFSET = 6.0


class Balance(NamedTuple):
    """Everything here is computed from noisy statistics alone."""

    trial: jax.Array  # [K] the offsets being tried
    smooth: jax.Array  # [K] their running mean
    applied: jax.Array  # [K] the part of `smooth` that the model uses
    evidence: jax.Array  # running mean; positive if the images are shifted, negative if classes are uneven
    updates: jax.Array


def start(classes: int) -> Balance:
    trial, smooth, applied = jnp.zeros((3, classes), jnp.float32)
    return Balance(trial, smooth, applied, jnp.float32(0), jnp.int32(0))


def statistics(balance: Balance, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One example's excess [K] and its evidence, both of about unit size, from logits without offsets."""
    tried = logits + balance.trial
    before, after = _margin(logits), _margin(tried)
    cost = (before - after) / (before + after + 1e-12)  # a ratio, so that the logits' scale cancels
    changed = tried.argmax() != logits.argmax()
    return jax.nn.softmax(tried) - 1 / len(logits), _TOLERATED_COST * changed - cost


def _margin(logits: jax.Array) -> jax.Array:
    best = jax.lax.top_k(logits, 2)[0]
    return best[0] - best[1]


def step(balance: Balance, excess: jax.Array) -> Balance:
    """Moves the trial offsets against a window's noisy mean excess."""
    excess -= excess.mean()
    gain = jnp.maximum(1.4 * 0.8**balance.updates, 0.6)  # quick at first, then steady enough to track
    trial = jnp.clip(balance.trial - gain * jnp.clip(excess.size * excess, -3, 3), -_MAX_OFFSET, _MAX_OFFSET)
    return balance._replace(trial=trial, smooth=(balance.smooth + trial) / 2, updates=balance.updates + 1)


def apply_shrunk(balance: Balance, deviation: jax.Array) -> Balance:
    """Applies the offsets, shrunk as in James and Stein's estimator by the `deviation` of a class's share."""
    noise = (balance.smooth.size * deviation) ** 2 / 2
    trust = 1 - noise / jnp.maximum(jnp.mean(balance.smooth**2), noise)
    return balance._replace(applied=trust * balance.smooth)


def keep_if_safe(balance: Balance, evidence: jax.Array, deviation: jax.Array | float) -> Balance:
    """Keeps as much of the offsets as a window's noisy mean evidence, whose noise has `deviation`, allows."""
    evidence = 0.87 * balance.evidence + 0.13 * evidence
    # Large offsets do the most harm when noise lets them through, so they need the most evidence.
    needed = _SURE + _STAKE * jnp.var(balance.smooth) * deviation
    return balance._replace(evidence=evidence, applied=jnp.clip(evidence / needed, 0, 1) * balance.applied)


def window(classes: int, noise_multiplier: float) -> int:
    """How many records give a class histogram that is worth a step, in whole batches of 64."""
    return 64 * math.ceil(max(128, classes * max(12, 1.5 * noise_multiplier)) / 64)
