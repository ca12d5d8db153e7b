"""Isolation against a planted leak, which does not depend on how today's compiler batches a layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import dp_jax

CLIP = dp_jax.ClipOnly(clip_norm=1.0, batch_size=1)
WEIGHTS = np.zeros(3, np.float32)
BATCH = np.random.default_rng(0).uniform(0.1, 1, (2, 7, 3)).astype(np.float32)
BATCH[0, [1, 2, 5]] = np.nan

# Each calls `fn` once. The first ones are opened and checked, and the last two run one example at a time.
PLACES = {
    "plain": lambda fn, x: fn(x),
    "jit": lambda fn, x: jax.jit(fn)(x),
    "checkpoint": lambda fn, x: jax.checkpoint(fn)(x),
    "scan": lambda fn, x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=1)[0],
    "cond": lambda fn, x: jax.lax.cond(x.sum() < 0, jnp.negative, fn, x),
    "while": lambda fn, x: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (1, fn(s[1])), (0, x))[1],
}


def by_hand(rows):
    rows = np.nan_to_num(rows)
    return np.sum(rows / np.maximum(1, np.linalg.norm(rows, axis=-1, keepdims=True)), axis=-2)


@pytest.mark.parametrize("place", PLACES)
def test_a_nan_is_noticed_even_if_the_model_hides_it(leak, place):
    def loss(weights, x):
        return weights @ PLACES[place](lambda x: jnp.nan_to_num(leak(x)), x)

    # Ghost clipping would inline the call to `jit` first.
    found = jax.jit(dp_jax.clipped_grad(loss, CLIP, ghost_clipping=False))(WEIGHTS, BATCH[0]).total
    np.testing.assert_allclose(found, by_hand(BATCH[0]), atol=1e-5)


def test_a_nan_that_reaches_the_gradients_and_one_in_a_masked_row(leak):
    clipped = dp_jax.clipped_grad(lambda weights, x: weights @ leak(x), CLIP, microbatch_size=4)
    for run in (clipped, jax.jit(clipped)):
        found = run(WEIGHTS, BATCH[0], mask=np.arange(7) != 2).total
        np.testing.assert_allclose(found, by_hand(BATCH[0]), atol=1e-5)


def test_batches_under_a_callers_vmap_are_kept_apart_too(leak):
    def total(scale, batch):
        return dp_jax.clipped_grad(lambda weights, x: scale * weights @ leak(x), CLIP)(WEIGHTS, batch).total

    scales = np.float32([1, 0.1])
    found = jax.jit(jax.vmap(jax.vmap(total, (0, None)), (None, 0)))(scales, BATCH)
    np.testing.assert_allclose(found, by_hand(scales[:, None, None] * BATCH[:, None]), atol=1e-5)


def test_a_check_in_the_loss_reaches_checkify():
    def loss(weights, x):
        checkify.check(x[0] < 9, "too bright")
        return weights @ x

    checked = jax.jit(checkify.checkify(dp_jax.clipped_grad(loss, CLIP)))
    assert checked(WEIGHTS, BATCH[1])[0].get() is None
    assert "too bright" in checked(WEIGHTS, 100 * BATCH[1])[0].get()


def test_an_example_draws_from_its_own_rbg_key():
    def total(seeds):
        clipped = dp_jax.clipped_grad(lambda weights, key: weights @ jax.random.uniform(key, (3,)), CLIP)
        keys = jnp.stack([jax.random.key(seed, impl="rbg") for seed in seeds])
        return jax.jit(clipped)(WEIGHTS, keys).total

    np.testing.assert_allclose(total([1, 2]), total([1]) + total([2]), atol=1e-6)


def test_the_sum_has_the_derivative_of_the_loss_as_it_was_written():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(jnp.arcsinh(x) * 8) / 8

    straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))

    def loss(weights, x):
        return weights @ jax.lax.cond(x[0] > 0, jnp.sinh, jnp.sin, 0 * x) + weights @ straight_through(x)

    def total(batch):
        return dp_jax.clipped_grad(loss, CLIP)(WEIGHTS, batch).total.sum()

    # The second example is clipped, so moving along its own direction changes nothing.
    found = jax.jit(jax.grad(total))(np.float32([[0.1, 0.2, 0.3], [5, 5, 5]]))
    np.testing.assert_allclose(found, [[1, 1, 1], [0, 0, 0]], atol=1e-5)
