"""The audit, on steps with noise of their own, and the confidence of its bound."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import dp_jax
from dp_jax._audit import distinguisher


def own_step(slip):
    """DP-SGD written without dp_jax, at epsilon 1."""

    def build(loss_fn):
        def step(params, key, batch, mask):
            grads = jax.lax.map(lambda row: jax.grad(loss_fn)(params, row), batch)
            rows = jax.vmap(lambda g: jax.flatten_util.ravel_pytree(g)[0])(grads)
            rows /= jnp.maximum(jnp.linalg.norm(rows, axis=1, keepdims=True), 1)
            rows = rows if slip == "NaN" else jnp.nan_to_num(rows)
            key, noise_key = jax.random.split(key)
            total = rows.sum(axis=0, where=mask[:, None] | (slip == "mask"))
            total += 8.45 * jax.random.normal(noise_key, total.shape)
            return optax.tree.sub(params, jax.flatten_util.ravel_pytree(params)[1](total)), key

        return (lambda params, key: jax.random.key(0) if slip == "default key" else key), step

    return build


@pytest.mark.parametrize("slip", [None, "default key", "NaN", "mask"])
def test_a_step_with_noise_of_its_own(slip):
    found = dp_jax.audit(own_step(slip), clip_norm=1, batch_size=16, delta=1e-6, trials=8000, with_key=True)
    assert (found.epsilon > 1) == (slip is not None)


def test_a_wide_model_is_attacked_through_a_projection():
    def step(params, key, batch, mask):
        return params + batch.sum(axis=0) + jax.random.normal(key, params.shape), key

    batches, canary = np.zeros((1, 2, 400), np.float32), np.full(400, 0.1, np.float32)
    found = dp_jax.audit_record(
        lambda _, key: key, step, jnp.zeros(400), batches, canary, delta=1e-5, trials=20_000, with_key=True
    )
    assert 2.5 < found.epsilon < 9.997  # mu = 2
    with pytest.raises(ValueError, match="one row"):
        dp_jax.audit_record(None, step, jnp.zeros(400), batches, canary[:5], delta=1e-5)


def test_the_bound_has_its_stated_confidence_where_it_is_tight():
    # Randomised response at epsilon 1, whose best test reaches it exactly.
    random, chance = np.random.default_rng(0), 1 / (1 + math.exp(-1))
    found = []
    for first_yes, first_no, second_yes, second_no in random.multinomial(
        4000, np.array([chance, 1 - chance, 1 - chance, chance]) / 2, size=2000
    ):
        counts = np.array([[first_yes], [first_no]]), np.array([[second_yes], [second_no]])
        found.append(distinguisher.lower_bound(*counts, 4000, delta=1e-12, confidence=0.9))
    assert 0.05 < np.mean(np.array(found) > 1) < stats.binom.ppf(0.99, 2000, 0.1) / 2000


def test_a_failure_as_rare_as_delta_proves_nothing():
    counts = np.array([[1000], [0]]), np.array([[0], [0]])
    assert distinguisher.lower_bound(*counts, 2_000_000, delta=1e-3, confidence=0.999) == 0
    assert distinguisher.lower_bound(*counts, 2_000_000, delta=1e-6, confidence=0.999) > 4
