"""Statistical tests here are seeded. Unseeded ones fail only if two draws of many bits coincide."""

import dataclasses
import math
import os

import jax
import numpy as np
import pytest
from scipy import special, stats

from nvdp_jax import Bounds, Cap, Posterior, calibrate_bounds, published_bounds, release
from nvdp_jax._privacy import spherical_cap

pytestmark = pytest.mark.optimised

BOX = Bounds(slots=2, dim=2, mean_norm=0.5, std=(1.0, 1.5), alpha=(0.5, 1.0))
CAP = Cap(slots=2, dim=2, epsilon=4.0)
both = pytest.mark.parametrize("limits", [BOX, CAP], ids=["box", "cap"])


def rows(count, mean=((3, -4), (0.1, 0.2)), std=((1e-3, 1.2), (50, 1)), alpha=(1e-3, 20)):
    fields = np.array(mean, float), np.log(std), np.log(alpha)
    return Posterior(*(np.repeat(field[None], count, axis=0) for field in fields))


def seeded(posterior, limits):
    return jax.device_get(release(posterior, limits, insecure_seed=0))


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))


def test_a_box_releases_the_clipped_posterior():
    z, log_pi = seeded(rows(20_000), BOX)
    assert z.dtype == log_pi.dtype == np.float32
    noise = ((z - [[0.3, -0.4], [0.1, 0.2]]) / [[1, 1.2], [1.5, 1]]).reshape(-1, 4)
    assert stats.kstest(noise, "norm").pvalue.min() > 1e-3
    # With a prior slot among the weights they would sum to less than 1.
    np.testing.assert_allclose(np.exp(log_pi).sum(axis=-1), 1, rtol=1e-6)
    assert stats.kstest(np.exp(log_pi[:, 0]), stats.beta(0.5, 1).cdf).pvalue > 1e-3
    assert np.abs(np.corrcoef(np.column_stack([noise, log_pi[:, 0]]).T) - np.eye(5)).max() < 0.03


def test_the_best_attack_on_a_calibrated_box_just_reaches_delta():
    bounds = calibrate_bounds(1.0, delta=0.05, slots=2, dim=2)
    high, low = (seeded(rows(40_000, [[far, 0]] * 2), bounds).z[..., 0].sum(axis=-1) for far in (1e6, -1e6))
    # The privacy loss is 2 C times this sum.
    threshold = 1.0 / (2 * bounds.mean_norm)
    assert np.mean(high > threshold) - math.e * np.mean(low > threshold) == pytest.approx(0.05, abs=0.008)


def test_slots_share_a_caps_epsilon():
    z, log_pi = seeded(rows(40_000, [[5, 0], [0, -1e-3]]), CAP)
    assert z.dtype == np.float32
    assert log_pi is None
    np.testing.assert_allclose(np.linalg.norm(z, axis=-1), 1, rtol=1e-6)
    cosines = np.column_stack([z[:, 0, 0], -z[:, 1, 1]])
    edge = spherical_cap._best_edge(2, 2.0)
    np.testing.assert_allclose(np.log((cosines > edge).sum(0) / (cosines < -edge).sum(0)), 2.0, atol=0.06)
    assert abs(np.corrcoef(cosines.T)[0, 1]) < 0.02


@both
def test_noise_is_fresh_for_each_call_and_each_row(limits):
    np.random.seed(0)
    first = release(rows(20), limits)
    np.random.seed(0)
    second = release(rows(20), limits)
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))
    assert len(np.unique(first.z, axis=0)) > 10


@both
def test_all_randomness_is_the_operating_systems(limits, monkeypatch):
    def with_entropy(seed):
        monkeypatch.setattr(os, "urandom", np.random.default_rng(seed).bytes)
        return release(rows(20), limits)

    assert same(with_entropy(1), with_entropy(1))
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, with_entropy(1), with_entropy(2))))


def test_noise_reaches_as_far_as_a_huge_certificate_needs(monkeypatch):
    # Epsilon 2592.5 is a shift of 68 deviations, and 160 zero words are a draw of 84.
    stream = iter(bytes(4 * 161) + bytes([1]) * 12)
    monkeypatch.setattr(os, "urandom", lambda count: bytes(next(stream) for _ in range(count)))
    z = release(Posterior(np.zeros((1, 1)), np.zeros((1, 1))), Bounds(slots=1, dim=1, mean_norm=34)).z
    assert abs(z.item()) == pytest.approx(84.26, abs=0.02)


@both
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, p: jax.jit(f)(p),
        lambda f, p: jax.vmap(f)(p),
        lambda f, p: jax.jit(lambda: f(p))(),
        lambda f, p: jax.vmap(lambda: f(p), axis_size=2)(),
        lambda f, p: jax.lax.scan(lambda carry, _: (carry, f(p)), 0, length=2),
        lambda f, p: jax.grad(lambda x: x * f(p).z.sum())(1.0),
    ],
)
def test_noise_is_never_traced_into_a_program(limits, transform):
    with pytest.raises(ValueError, match="cannot run inside jit"):
        transform(lambda posterior: release(posterior, limits), rows(2))


@both
@pytest.mark.parametrize("change", [{"slots": 1}, {"slots": 3}, {"dim": 3}])
def test_only_the_certified_shape_is_released(limits, change):
    with pytest.raises(ValueError, match="the certificate is for"):
        release(rows(2), dataclasses.replace(limits, **change))


def test_weights_are_released_exactly_when_certified():
    assert release(rows(2), dataclasses.replace(BOX, alpha=None)).log_pi is None
    with pytest.raises(ValueError, match="log_alpha"):
        release(rows(2)._replace(log_alpha=None), BOX)
    lone = Posterior(np.zeros((1, 2)), np.zeros((1, 2)), np.zeros(1))
    assert release(lone, dataclasses.replace(BOX, slots=1)).log_pi.tolist() == [0]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("limits", "fixed_mean"), [(BOX, [0, 0]), (CAP, [1, 0])])
def test_an_unusable_row_releases_a_noised_fixed_point_and_spares_the_others(limits, fixed_mean, bad):
    broken, expected = rows(8), rows(8)
    broken.mean[3, :, 1] = bad
    expected.mean[3], expected.log_std[3], expected.log_alpha[3] = fixed_mean, 0, 0
    assert same(seeded(broken, limits), seeded(expected, limits))


@pytest.mark.parametrize("limits", [dataclasses.replace(BOX, alpha=None), CAP])
def test_a_row_does_not_depend_on_its_neighbours(limits):
    calm, wild = rows(8), rows(8, [[1e300, 1], [np.nan, 0]])
    wild.mean[3] = calm.mean[3]
    np.testing.assert_array_equal(seeded(calm, limits).z[3], seeded(wild, limits).z[3])


@pytest.mark.parametrize("size", [1e300, -np.inf, np.inf])
def test_even_the_published_box_gives_finite_values(size):
    wild = Posterior(np.full((50, 2, 2), size), np.full((50, 2, 2), size), np.full((50, 2), size))
    wild.mean[25:] = 1
    released = seeded(wild, published_bounds(slots=2, dim=2, mean_norm=3, alpha_max=1))
    assert all(np.isfinite(field).all() for field in released)


@pytest.mark.parametrize(
    ("limits", "grid"), [(BOX, 2.0**-10), (dataclasses.replace(BOX, std=(0.3, 9)), 2.0**-12), (CAP, 2.0**-20)]
)
def test_vectors_lie_on_a_public_grid(limits, grid):
    steps = seeded(rows(5000), limits).z / grid
    assert np.all(steps % 1 == 0)
    assert np.any(steps % 2 == 1)
    assert not np.signbit(steps[steps == 0]).any()


def test_weight_ratios_lie_on_a_public_grid():
    steps = np.diff(seeded(rows(2000), BOX).log_pi.astype(float)) * 2**10
    np.testing.assert_allclose(steps, np.rint(steps), atol=0.01)


def test_the_grid_follows_the_noise_of_large_pseudo_counts():
    log_pi = seeded(rows(5000, alpha=(1e6, 1e6)), dataclasses.replace(BOX, alpha=(1e5, 1e6))).log_pi
    assert np.diff(log_pi).std() == pytest.approx(math.sqrt(2 * special.polygamma(1, 1e6)), rel=0.03)
    assert len(np.unique(log_pi[:, 0])) > 1000


@both
@pytest.mark.parametrize("leading", [(), (0,), (3, 4)])
def test_leading_axes_and_narrow_types(limits, leading):
    zeros = np.zeros((*leading, 2, 2), jax.numpy.bfloat16)
    z = release(Posterior(zeros, zeros, zeros[..., 0]), limits).z
    assert (z.shape, z.dtype) == (zeros.shape, np.float32)


@pytest.mark.parametrize("seed", [False, -1, 0.5])
def test_a_seed_must_be_meant(seed):
    with pytest.raises(ValueError, match="insecure_seed"):
        release(rows(1), BOX, insecure_seed=seed)
