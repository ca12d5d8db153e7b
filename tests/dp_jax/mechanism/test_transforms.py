import dataclasses
import os

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

import dp_jax

SECRET = dp_jax.Gaussian(clip_norm=0.5, noise_multiplier=3.0, batch_size=4)
SEEDED = dataclasses.replace(SECRET, insecure_seed=1)
PARAMS = {"a": jnp.zeros(20_000), "b": jnp.zeros(20_000)}
SMALL = jnp.zeros(16)


def nothing(params):
    return dp_jax.ClippedSum(jax.tree.map(jnp.zeros_like, params), 0.5)


def first_noise(mechanism=SECRET, params=SMALL):
    tx = dp_jax.private_mean(mechanism)
    return tx.update(nothing(params), tx.init(params))[0]


def all_differ(draws):
    rows = np.asarray(draws).reshape(-1, 16)
    return len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.optimised
def test_noise_has_the_accounted_scale_and_differs_between_tensors():
    noise = first_noise(SEEDED, PARAMS)
    assert stats.kstest(np.r_[noise["a"], noise["b"]], stats.norm(0, 3.0 * 0.5 / 4).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(noise["a"], noise["b"])[0, 1]) < 0.03


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_noise_across_steps_has_the_stated_covariance(correlation):
    tx = dp_jax.private_mean(dataclasses.replace(SEEDED, correlation=correlation))
    _, noise = jax.lax.scan(lambda s, _: tx.update(nothing(PARAMS), s)[::-1], tx.init(PARAMS), length=5)
    mixing = (np.eye(5) - correlation * np.eye(5, k=-1)) / np.sqrt(1 - correlation**2)
    whitened = np.linalg.solve(mixing, noise["a"]) / (3.0 * 0.5 / 4)
    np.testing.assert_allclose(np.cov(whitened), np.eye(5), atol=0.04)


@pytest.mark.parametrize(("rows", "keep"), [(0, True), (3, False)])
@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_an_empty_or_fully_masked_batch_gives_pure_noise(rows, keep, microbatch_size):
    tx = dp_jax.private_mean(SEEDED)
    grad = dp_jax.clipped_grad(jnp.dot, SEEDED, microbatch_size=microbatch_size)
    step = jax.jit(lambda batch, mask: tx.update(grad(SMALL, batch, mask=mask), tx.init(SMALL))[0])
    np.testing.assert_array_equal(step(jnp.ones((rows, 16)), jnp.full(rows, keep)), first_noise(SEEDED))
    np.testing.assert_array_equal(tx.update(jnp.ones((0, 16)), tx.init(SMALL))[0], first_noise(SEEDED))


@pytest.mark.parametrize("rows", [1, 4, 9])
def test_the_divisor_is_the_constant_batch_size(rows):
    tx = dp_jax.private_mean(SEEDED)
    mean, _ = tx.update(jnp.ones((rows, 16)), tx.init(SMALL))
    np.testing.assert_allclose(mean - first_noise(SEEDED), rows * 0.5 / np.sqrt(16) / 4, atol=3e-4)


@pytest.mark.optimised
def test_noisy_sums_lie_on_a_public_grid():
    tx = dp_jax.private_mean(SECRET)
    mean, _ = jax.jit(tx.update)(jnp.full((3, 16), 0.0123456), tx.init(SMALL))
    steps = np.asarray(mean) * 4 * 2**10
    np.testing.assert_array_equal(steps, np.round(steps))


def test_training_in_a_jitted_chain_fits_a_line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 256, 2)).astype(np.float32)
    mechanism = dp_jax.Gaussian.calibrate(4.0, delta=1e-6, clip_norm=1.0, batch_size=256, correlation=0.5)
    tx = optax.chain(dp_jax.private_mean(mechanism), optax.sgd(0.1, momentum=0.5))
    grad = dp_jax.clipped_grad(lambda w, row: (row[0] @ w - row[1]) ** 2, mechanism, microbatch_size=64)

    def step(carry, batch):
        updates, state = tx.update(grad(carry[0], batch), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    train = jax.jit(lambda w: jax.lax.scan(step, (w, tx.init(w)), (x, x @ np.float32([2, -1])))[0][0])
    np.testing.assert_allclose(train(jnp.zeros(2)), [2, -1], atol=0.05)


def test_each_init_gives_new_noise():
    compiled = jax.jit(first_noise)
    assert all_differ([first_noise(), first_noise(), compiled(), compiled()])
    assert all_differ(jax.jit(lambda: jnp.stack([first_noise(), first_noise()]))())
    assert all_differ(jax.lax.map(lambda _: first_noise(), jnp.arange(3)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_each_vmap_lane_gets_its_own_noise(wrap):
    assert all_differ(wrap(jax.vmap(lambda p: first_noise(params=p)))(jnp.zeros((3, 16))))
    unbatched = wrap(lambda _: first_noise())  # as in a sweep over learning rates
    assert all_differ(jax.vmap(jax.vmap(unbatched))(jnp.zeros((3, 4))))


def test_the_key_is_256_bits_from_the_operating_system(monkeypatch):
    def noise_given(entropy):
        monkeypatch.setattr(os, "urandom", lambda size: entropy[:size])
        return first_noise()

    np.testing.assert_array_equal(noise_given(bytes(32)), noise_given(bytes(32)))
    assert all_differ([noise_given(bytes(i) + b"\1" + bytes(31 - i)) for i in range(32)])


def test_a_seed_repeats_the_noise():
    np.testing.assert_array_equal(first_noise(SEEDED), jax.jit(lambda: first_noise(SEEDED))())
    assert all_differ([first_noise(SEEDED), first_noise(dataclasses.replace(SEEDED, insecure_seed=2))])


def test_update_lowers_for_accelerators_without_leaving_the_device():
    tx = dp_jax.private_mean(SECRET)
    exported = jax.export.export(jax.jit(tx.update), platforms=["cpu", "cuda", "tpu"])
    assert "callback" not in exported(nothing(SMALL), tx.init(SMALL)).mlir_module()


def test_a_saved_state_holds_no_secret_and_needs_reseeding():
    tx = optax.chain(dp_jax.private_mean(dataclasses.replace(SECRET, correlation=0.5)), optax.trace(0.9))
    _, state = tx.update(nothing(SMALL), tx.init(SMALL))
    assert str(int(state[0].secret_noise_key[0])) not in repr(state)
    clean = dp_jax.without_secrets(state)
    (momentum,) = jax.tree.leaves(clean)
    np.testing.assert_array_equal(momentum, state[1].trace)
    restored = flax.serialization.from_bytes(clean, flax.serialization.to_bytes(clean))
    with pytest.raises(ValueError, match="reseed"):
        jax.jit(tx.update)(nothing(SMALL), restored)
    states = [state, dp_jax.reseed(restored), dp_jax.reseed(restored)]
    assert all_differ([tx.update(nothing(SMALL), s)[0] for s in states])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.masked(tx, {"a": True, "b": False}),
        lambda tx: optax.multi_transform({"x": tx, "y": tx}, {"a": "x", "b": "y"}),
    ],
    ids=["masked", "multi_transform"],
)
def test_wrapping_is_refused(wrap):
    with pytest.raises(ValueError, match="must not be wrapped"):
        wrap(dp_jax.private_mean(SECRET)).init(PARAMS)


WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 2),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step > 0),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, lambda step: step > 0),
    "flatten": optax.flatten,
    "contrib.mechanize": optax.contrib.mechanize,
    "contrib.sam": lambda tx: optax.contrib.sam(tx, optax.sgd(0.1)),
    "contrib.scale_by_galore": lambda tx: optax.contrib.scale_by_galore(base_optimizer=tx),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_that_acts_on_raw_gradients_is_named_but_may_follow(name):
    for first in (
        dp_jax.private_mean(SECRET),
        dp_jax.clipped_mean(dp_jax.ClipOnly(clip_norm=0.5, batch_size=4)),
    ):
        with pytest.raises(ValueError, match=rf"wrapped in optax\.{name}, .* microbatch_size"):
            jax.jit(WRAPPERS[name](optax.chain(first, optax.sgd(0.1))).init)(SMALL)
    tx = optax.chain(dp_jax.private_mean(SECRET), WRAPPERS[name](optax.sgd(0.1)))
    updates, _ = jax.eval_shape(tx.update, nothing(SMALL), tx.init(SMALL), SMALL)
    assert updates.shape == SMALL.shape


def test_multi_steps_after_the_noise_averages_the_noisy_means():
    def run(tx):
        return jax.lax.scan(lambda s, _: tx.update(nothing(SMALL), s)[::-1], tx.init(SMALL), length=2)[1]

    private = dp_jax.private_mean(SEEDED)
    averaged = run(optax.chain(private, optax.MultiSteps(optax.identity(), 2)))
    np.testing.assert_allclose(averaged, [SMALL, run(private).mean(axis=0)], atol=1e-6)


@pytest.mark.parametrize("earlier", [optax.scale(10.0), optax.scale(10), optax.scale_by_learning_rate(0.1)])
def test_scaling_a_clipped_sum_is_refused(earlier):
    tx = optax.chain(earlier, dp_jax.private_mean(SECRET))
    with pytest.raises(ValueError, match="first in the chain"):
        jax.jit(tx.update)(nothing(SMALL), tx.init(SMALL))


def test_clipped_sums_can_be_added():
    tx, grad = dp_jax.private_mean(SEEDED), dp_jax.clipped_grad(jnp.dot, SEEDED)
    batch = jnp.eye(16)[:6]
    added = jax.tree.map(jnp.add, grad(SMALL, batch[:2]), grad(SMALL, batch[2:]))
    np.testing.assert_array_equal(tx.update(added, tx.init(SMALL))[0], tx.update(batch, tx.init(SMALL))[0])


@pytest.mark.parametrize(
    ("grads", "cause"),
    [
        (jnp.ones(16), "leading batch axis"),
        (jnp.ones((2, 4, 16)), "leading batch axis"),
        (dp_jax.ClippedSum(jnp.ones(16), 1.0), "same mechanism"),
        (dp_jax.ClippedSum(jnp.ones((2, 16)), 0.5), "init saw"),
    ],
)
def test_gradients_of_the_wrong_form_are_refused(grads, cause):
    tx = dp_jax.private_mean(SECRET)
    with pytest.raises(ValueError, match=cause):
        tx.update(grads, tx.init(SMALL))


def test_mechanisms_cannot_be_swapped():
    with pytest.raises(ValueError, match="needs a Gaussian"):
        dp_jax.private_mean(dp_jax.ClipOnly(clip_norm=1.0, batch_size=1))
    with pytest.raises(ValueError, match="needs a ClipOnly"):
        dp_jax.clipped_mean(SECRET)
    with pytest.raises(ValueError, match="another mechanism"):
        dp_jax.private_mean(SECRET).update(nothing(SMALL), dp_jax.private_mean(SEEDED).init(SMALL))


@pytest.mark.filterwarnings("ignore:.*holds secrets")
@pytest.mark.parametrize("change", [dp_jax.without_secrets, dp_jax.reseed])
def test_a_flattened_state_is_refused_rather_than_left_with_its_key(change):
    tx = optax.chain(dp_jax.private_mean(SECRET), optax.sgd(0.1))
    optimizer = nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)
    for flattened in (nnx.state(optimizer), flax.serialization.to_state_dict(tx.init(SMALL))):
        with pytest.raises(ValueError, match="flattened"):
            change(flattened)
