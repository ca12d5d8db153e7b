"""Buffered Toeplitz noise, against dense matrices and dp-accounting."""

import dataclasses
import math

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from dp_accounting.pld import privacy_loss_distribution
from jax.sharding import PartitionSpec as P

import dp_jax
from dp_jax import BufferedToeplitz, Gaussian
from dp_jax._mechanism import buffered_toeplitz
from dp_jax._shared import deviation_of_sum

BUFFERS = BufferedToeplitz(decays=[0.95, 0.6, 0.0], weights=[0.2, 0.4, 0.1])
SECRET = Gaussian(clip_norm=0.5, noise_multiplier=3.0, batch_size=4, correlation=BUFFERS)
STEPS = 256


def dense_noising(buffers, steps):
    """The paper's matrix, scaled for a run so long that its column norm has settled."""
    column = np.r_[1, np.power(buffers.decays, np.arange(1500)[:, None]) @ buffers.weights]
    return np.linalg.inv(np.tril(scipy.linalg.toeplitz(column[:steps]))) * np.linalg.norm(column)


def noises(mechanism, state=None, *, steps, size):
    tx, nothing = dp_jax.private_mean(mechanism), dp_jax.ClippedSum(jnp.zeros(size), mechanism.clip_norm)
    state = tx.init(nothing.total) if state is None else state
    return jax.lax.scan(lambda state, _: tx.update(nothing, state)[::-1], state, length=steps)


@pytest.fixture
def matrix_that_runs(monkeypatch):
    """From draws to `private_mean`'s noise on the sums. Step t draws 1 at parameter t, and 0 elsewhere."""
    monkeypatch.setattr("dp_jax._random.fresh_keys.fresh_key", lambda _: jnp.zeros((), int))
    monkeypatch.setattr(
        "dp_jax._random.normal_noise.normal", lambda step, size: (step + 1, jax.nn.one_hot(step, size))
    )
    monkeypatch.setattr("dp_jax._random.normal_noise.snap", lambda noisy, _: noisy)
    return lambda mechanism: np.float64(noises(mechanism, steps=STEPS, size=STEPS)[1]) * mechanism.batch_size


@pytest.mark.parametrize("correlation", [BUFFERS, 0.9], ids=["buffers", "number"])
def test_the_noise_that_runs_has_the_reported_epsilon_by_dp_accounting(matrix_that_runs, correlation):
    mechanism = Gaussian.calibrate(2.0, delta=1e-6, clip_norm=0.5, batch_size=4, correlation=correlation)
    mu = 2 * 0.5 * np.linalg.norm(np.linalg.inv(matrix_that_runs(mechanism)), axis=0).max()
    assert mu == pytest.approx(2 / mechanism.noise_multiplier, rel=1e-5)
    peer = privacy_loss_distribution.from_gaussian_mechanism(1 / mu, value_discretization_interval=1e-3)
    assert mechanism.epsilon(delta=1e-6) == pytest.approx(peer.get_epsilon_for_delta(1e-6), rel=1e-4)


def test_a_record_in_several_steps_is_charged_in_full(matrix_that_runs):
    shift = np.linalg.inv(matrix_that_runs(SECRET))[:, :4].sum(axis=1)
    assert np.linalg.norm(shift) * 0.5 * 3.0 > 1.5 * math.sqrt(4)  # independent uses would be too cheap
    plain = dataclasses.replace(SECRET, correlation=0)
    assert SECRET.epsilon(delta=1e-6, uses=4, independent=True) == plain.epsilon(delta=1e-6, uses=4)
    query = {"delta": 1e-6, "clip_norm": 1, "batch_size": 1, "uses": 4}
    calibrated = Gaussian.calibrate(2.0, correlation=BUFFERS, independent=True, **query)
    assert calibrated.noise_multiplier == Gaussian.calibrate(2.0, **query).noise_multiplier


def test_sampling_gets_no_credit():
    with pytest.raises(ValueError, match="needs independent noise"):
        SECRET.poisson_epsilon(delta=1e-6, sampling_rate=0.1, steps=10, adjacency="add_remove")


@pytest.mark.parametrize("decay", [0.999, 0.9999, 0.99999])
def test_the_scale_covers_an_endless_run_of_the_rounded_coefficients(decay):
    buffers = BufferedToeplitz(decays=[decay, 0.3], weights=[0.1, 0.7])
    powers = np.exp(np.log(np.float32([decay, 0.3]), dtype=float) * np.arange(int(15 / (1 - decay)))[:, None])
    norm = np.linalg.norm(np.r_[1, powers @ np.float32([0.1, 0.7])])
    assert norm * (1 + 2**-23) < buffered_toeplitz.scale(buffers) < norm * (1 + 1e-6)


def test_real_noise_has_the_papers_covariance_and_a_restart_is_independent_of_it():
    state, before = noises(SECRET, steps=6, size=40_000)
    clean = dp_jax.without_secrets(state)
    assert not jax.tree.leaves(clean)
    clean = flax.serialization.from_bytes(clean, flax.serialization.to_bytes(clean))
    after = [noises(SECRET, dp_jax.reseed(kept), steps=6, size=40_000)[1] for kept in (clean, state)]
    noising = scipy.linalg.block_diag(*[dense_noising(BUFFERS, 6) * 3.0 * 0.5 / 4] * 3)
    draws = np.linalg.solve(noising, np.concatenate([before, *after]))
    np.testing.assert_allclose(np.cov(draws), np.eye(18), atol=0.045)  # over six standard errors


def test_a_number_keeps_the_shape_that_its_saved_states_have():
    state = dp_jax.private_mean(dataclasses.replace(SECRET, correlation=0.5)).init(jnp.zeros(2))
    assert state.secret_last_noise.shape == (2,)


def test_devices_share_one_set_of_buffers_for_all_groups():
    groups = dp_jax.ClipGroups({"a": 1.0, "b": 0.1}, ["a", "b"], shares={"a": 1, "b": 1})
    tx = dp_jax.private_mean(dataclasses.replace(SECRET, clip_norm=groups, insecure_seed=0))
    rows, mesh = [np.float32([[3], [0.5]]), np.float32([[3], [0.05]])], jax.make_mesh((2,), ("data",))

    def means(state, rows):
        return jax.lax.scan(lambda state, _: tx.update(rows, state)[::-1], state, length=3)[1]

    state = tx.init([np.zeros(1)] * 2)
    shared = jax.jit(means)(
        dp_jax.replicate(state, mesh), jax.device_put(rows, jax.NamedSharding(mesh, P("data")))
    )
    np.testing.assert_allclose(shared, jax.jit(means)(state, rows), atol=1e-3)


def test_buffers_without_a_key_still_count_as_a_secret():
    state = dp_jax.private_mean(SECRET).init(jnp.zeros(2))
    assert state.replace(secret_noise_key=None).secrets()


@pytest.mark.parametrize("correlation", [0.0, 0.9, BUFFERS], ids=["independent", "number", "buffers"])
def test_the_deviation_of_a_weighted_sum_is_that_of_the_noise_that_runs(matrix_that_runs, correlation):
    mechanism = dataclasses.replace(SECRET, correlation=correlation)
    means = matrix_that_runs(mechanism) / mechanism.batch_size
    for steps in (1, 2, STEPS):
        weights = np.random.default_rng(0).uniform(size=steps)
        expected = np.linalg.norm(weights @ means[:steps]) / mechanism.clip_norm
        assert deviation_of_sum(mechanism, weights) == pytest.approx(expected, rel=1e-5)


def test_a_fit_is_a_minimum_of_the_noise_along_the_run_and_beats_every_number():
    steps, momentum = 150, 0.9
    velocity = np.tril(scipy.linalg.toeplitz(momentum ** np.arange(steps)))

    def carried(decays, weights):
        noising = dense_noising(BufferedToeplitz(decays=decays, weights=weights), steps)
        return np.linalg.norm(np.cumsum(velocity @ noising, axis=0))

    fitted = BufferedToeplitz.fit(steps, momentum=momentum)
    rates, weights = 1 - np.array(fitted.decays), np.array(fitted.weights)
    least = carried(1 - rates, weights)
    for change in 1 + np.r_[np.eye(len(rates)), -np.eye(len(rates))] / 5:
        assert least < min(carried(1 - rates * change, weights), carried(1 - rates, weights * change))
    assert least < min(carried([number], [number]) for number in 1 - np.geomspace(0.01, 0.5, 10))


def test_one_step_has_nothing_to_cancel():
    assert BufferedToeplitz.fit(1, momentum=0.9).decays == ()


def test_equal_buffers_are_one_static_setting():
    same = BufferedToeplitz(decays=np.array([0.95, 0.6, 0]), weights=(0.2, 0.4, 0.1))
    assert len({SECRET, dataclasses.replace(SECRET, correlation=same)}) == 1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: BufferedToeplitz(decays=[1 - 1e-9], weights=[0.1]), "decays must be less than 1"),
        (lambda: BufferedToeplitz(decays=[math.nan], weights=[0.1]), "decays must be a finite"),
        (lambda: BufferedToeplitz(decays=[0.5], weights=[-0.1]), "weights must be at least 0"),
        (lambda: BufferedToeplitz(decays=[0.5], weights=[1.6]), "grow without end"),
        (lambda: BufferedToeplitz(decays=[0.5, 0.1], weights=[0.1]), "2 decays and 1 weights"),
        (lambda: BufferedToeplitz(decays=0.5, weights=0.5), "one number for each buffer"),
        (lambda: BufferedToeplitz.fit(0), "steps"),
        (lambda: BufferedToeplitz.fit(10, momentum=1), "momentum"),
        (lambda: dataclasses.replace(SECRET, correlation=1 - 1e-9), "correlation must be less than 1"),
    ],
)
def test_bad_settings_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
