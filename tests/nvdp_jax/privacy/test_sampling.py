"""`sample` with limits, against `release` and against closed forms. Every draw here is seeded."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from nvdp_jax import Bounds, Cap, Posterior, release, sample
from nvdp_jax._privacy import spherical_cap
from nvdp_jax._privacy.mechanisms import Mechanism

DRAWS = 20_000
KEY = jax.random.key(0)
BOX = Bounds(slots=2, dim=2, mean_norm=0.5, std=(1.0, 1.5), alpha=(0.5, 1.0))
CAP = Cap(slots=2, dim=4, epsilon=6.0)


def copies(*fields):
    return Posterior(*(jnp.broadcast_to(field, (DRAWS, *jnp.shape(field))) for field in fields))


@functools.partial(jax.jit, static_argnums=0)
def draws(limits, *fields):
    return sample(KEY, copies(*fields), limits)


def assert_same_distribution(ours, real):
    """Column by column. Equal distributions pass 0.02 with 20,000 draws in all but 1 of 1,500 cases."""
    distances = stats.ks_2samp(ours.reshape(DRAWS, -1), real.reshape(DRAWS, -1), method="asymp").statistic
    assert distances.max() < 0.02


@pytest.mark.parametrize(
    "cap", [CAP, Cap(slots=1, dim=2, epsilon=1.0), Cap(slots=1, dim=16, epsilon=40.0)], ids=repr
)
def test_a_cap_sample_is_distributed_as_a_release(cap):
    mean = np.random.default_rng(0).normal(0, 3, (cap.slots, cap.dim))
    ours, log_pi = jax.device_get(draws(cap, mean, mean, mean[:, 0]))
    real = np.asarray(release(copies(mean, mean), cap, insecure_seed=1).z)
    assert log_pi is None
    np.testing.assert_allclose(np.linalg.norm(ours, axis=-1), 1, rtol=1e-5)
    assert_same_distribution(ours, real)
    assert_same_distribution(np.sum(ours * mean, axis=-1), np.sum(real * mean, axis=-1))


@pytest.mark.parametrize("dim", [2, 3, 768, 4096])
@pytest.mark.parametrize("epsilon", [1e-20, 4.0, 500.0])
def test_the_training_angles_are_a_releases_at_the_extremes(dim, epsilon):
    z = spherical_cap.draw(spherical_cap.HostRandom(0), np.tile(np.eye(1, dim), (200, 1)), epsilon)
    angles = np.arctan2(np.linalg.norm(z[:, 1:], axis=-1), z[:, 0])
    assert stats.ks_2samp(angles, spherical_cap._angle_quantiles(dim, epsilon), method="asymp").pvalue > 1e-3


def test_a_box_sample_is_distributed_as_a_release():
    fields = np.array([[3, -4], [0.1, 0.2]]), np.log([[1e-3, 1.2], [50, 1]]), np.log([1e-3, 20])
    real = release(copies(*fields), BOX, insecure_seed=1)
    for ours, theirs in zip(draws(BOX, *fields), real, strict=True):
        assert_same_distribution(np.asarray(ours), np.asarray(theirs))


@jax.jit
def gradient_of_mean_z0(mean):
    cap = Cap(slots=1, dim=8, epsilon=4.0)
    return jax.grad(lambda mean: sample(KEY, copies(mean, mean), cap).z[..., 0].mean())(mean)


def test_the_gradient_through_a_cap_is_that_of_the_expected_release():
    """E[z] = 0.512 u for dim 8 at epsilon 4, where u = mean / |mean|."""
    u = np.array([0.6, 0, -0.8, 0, 0, 0, 0, 0])
    expected = 0.512 * (np.eye(8)[0] - u[0] * u) / 5
    np.testing.assert_allclose(gradient_of_mean_z0(5 * u[None])[0], expected, atol=2e-3)


@pytest.mark.parametrize("bad", [0, np.nan, np.inf])
def test_an_unusable_mean_is_the_first_axis_and_has_no_gradient(bad):
    first, broken = np.eye(1, 4).repeat(2, axis=0), np.array([[1, 0, 0, 0], [0, bad, 0, 0]], float)
    np.testing.assert_array_equal(
        draws(CAP, broken, first, first[:, 0]).z, draws(CAP, first, first, first[:, 0]).z
    )
    assert not np.any(gradient_of_mean_z0(np.full((1, 8), bad, float)))


@pytest.mark.parametrize("size", [1e-30, 3e38])
def test_only_a_means_direction_matters_to_a_cap(size):
    mean = np.array([[1, -1, 0, 0], [0, 0.5, 1, 0]])
    scaled, plain = (draws(CAP, scale * mean, mean, mean[:, 0]).z for scale in (size, 1))
    np.testing.assert_allclose(scaled, plain, atol=1e-4)


def test_a_warm_up_has_less_noise_and_shares_the_compiled_step():
    mechanism, traces = Mechanism.calibrate("cap", 1.0, delta=0, slots=1, dim=8), []

    @jax.jit
    def mean_cosine(sampler):
        traces.append(sampler)
        return sampler(KEY, copies(np.eye(1, 8), np.eye(1, 8))).z[..., 0].mean()

    assert mean_cosine(mechanism.training_sampler()) == pytest.approx(0.144, abs=0.01)
    assert mean_cosine(mechanism.training_sampler(warm_up=True)) == pytest.approx(0.792, abs=0.01)
    assert len(traces) == 1


def test_limits_are_optional_and_arguments_may_be_named():
    posterior = Posterior(np.ones((2, 2)), np.full((2, 2), math.log(1e-4)))
    z = sample(KEY, posterior).z
    np.testing.assert_allclose(z, 1, atol=1e-3)
    np.testing.assert_array_equal(sample(key=KEY, posterior=posterior).z, z)
    np.testing.assert_array_equal(sample(KEY, posterior, limits=None).z, z)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [(4.0, "a Bounds or a Cap"), (CAP, "is for slots=2 and dim=4"), (BOX, "log_alpha is None")],
)
def test_limits_that_do_not_fit_are_refused(limits, cause):
    with pytest.raises(ValueError, match=cause):
        sample(KEY, Posterior(np.ones((2, 2)), np.ones((2, 2))), limits)
