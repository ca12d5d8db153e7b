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

# Trying offsets
_FIRST_GAIN, _GAIN_DECAY, _LEAST_GAIN = 1.4, 0.8, 0.6  # large steps at first, then enough to track a drift
_MAX_RELATIVE_EXCESS = 3  # the most that one window counts a class as over or under its even share
_MAX_OFFSET = 6.0

# Deciding whether they are safe
_TOLERATED_COST = 0.38  # the share of its margin that the stream may lose for each prediction changed
_EVIDENCE_RATE = 0.13  # the weight of the latest window in the running mean of the evidence
_LEAST_EVIDENCE = 0.008  # small offsets apply in full from this much evidence
_EVIDENCE_FOR_RISK = 0.05  # larger ones need more: this, times their variance and the evidence's noise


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
    """What one example says of the trial offsets, given its logits without any offsets.

    The excess [K] is its probability for each class, minus an even share. The evidence is positive if the
    offsets cost it less margin than is tolerated. Both are of about unit size.
    """
    tried = logits + balance.trial
    before, after = _margin(logits), _margin(tried)
    cost = (before - after) / (before + after + 1e-12)  # a ratio, so that the logits' scale cancels
    changed = tried.argmax() != logits.argmax()
    return jax.nn.softmax(tried) - 1 / len(logits), _TOLERATED_COST * changed - cost


def _margin(logits: jax.Array) -> jax.Array:
    """The lead of the top logit over the second."""
    best = jax.lax.top_k(logits, 2)[0]
    return best[0] - best[1]


def step(balance: Balance, excess: jax.Array, weight: jax.Array) -> Balance:
    """Lowers the trial offsets of the classes that a window's noisy mean `excess` shows too often.

    `weight` is below 1 for a window that was finished early.
    """
    excess -= excess.mean()
    relative_excess = jnp.clip(excess.size * excess, -_MAX_RELATIVE_EXCESS, _MAX_RELATIVE_EXCESS)
    gain = weight * jnp.maximum(_FIRST_GAIN * _GAIN_DECAY**balance.updates, _LEAST_GAIN)
    trial = jnp.clip(balance.trial - gain * relative_excess, -_MAX_OFFSET, _MAX_OFFSET)
    return balance._replace(trial=trial, smooth=(balance.smooth + trial) / 2, updates=balance.updates + 1)


def apply_shrunk(balance: Balance, deviation: jax.Array) -> Balance:
    """Applies the offsets, shrunk towards zero as in the James-Stein estimator.

    `deviation` is the standard deviation of one class's measured share.
    """
    noise = (balance.smooth.size * deviation) ** 2 / 2
    trust = 1 - noise / jnp.maximum(jnp.mean(balance.smooth**2), noise)
    return balance._replace(applied=trust * balance.smooth)


def keep_if_safe(balance: Balance, evidence: jax.Array, deviation: jax.Array, weight: jax.Array) -> Balance:
    """Scales the applied offsets down unless the evidence shows them to be safe.

    `evidence` is a window's noisy mean, and `deviation` is the standard deviation of its noise.
    """
    rate, deviation = _EVIDENCE_RATE * weight, deviation * jnp.sqrt(weight)
    evidence = (1 - rate) * balance.evidence + rate * evidence
    # Large offsets do the most harm when noise lets them through, so they need the most evidence.
    needed = _LEAST_EVIDENCE + _EVIDENCE_FOR_RISK * jnp.var(balance.smooth) * deviation
    return balance._replace(evidence=evidence, applied=jnp.clip(evidence / needed, 0, 1) * balance.applied)


def window(classes: int, noise_multiplier: float) -> int:
    """How many records make a class histogram precise enough to update on, in whole batches of 64."""
    return 64 * math.ceil(max(128, classes * max(12, 1.5 * noise_multiplier)) / 64)
