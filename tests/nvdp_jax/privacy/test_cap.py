import math

import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

from dp_jax._random.host import HostRandom
from nvdp_jax._privacy import spherical_cap

pytestmark = pytest.mark.optimised


def best_fraction(dim, epsilon):
    """The share of the sphere's area in the cap that releases use."""
    return spherical_cap._fraction(dim, spherical_cap._best_edge(dim, epsilon))


def mean_cosine(dim, epsilon):
    """E[z . u] with that cap."""
    return spherical_cap._mean_cosine(dim, epsilon, spherical_cap._best_edge(dim, epsilon))


def cosine_law(dim):
    """The law of z . u for z uniform on the sphere."""
    return stats.beta((dim - 1) / 2, (dim - 1) / 2, loc=-1, scale=2)


def fit(cosine, dim, epsilon):
    """The p-value of these z . u under a density exp(epsilon) times higher on the best cap."""
    fraction, boost = best_fraction(dim, epsilon), math.expm1(epsilon)
    area = cosine_law(dim).sf(cosine)
    chance = (area + boost * np.minimum(area, fraction)) / (1 + boost * fraction)
    return stats.kstest(chance, "uniform").pvalue


@pytest.mark.parametrize(
    ("epsilon", "fraction", "cosine"),
    [(1, 0.356, 0.144), (2, 0.232, 0.281), (4, 0.0794, 0.512), (8, 0.00551, 0.792)],
)
def test_reference_values(epsilon, fraction, cosine):
    assert best_fraction(8, epsilon) == pytest.approx(fraction, rel=2e-3)
    assert mean_cosine(8, epsilon) == pytest.approx(cosine, abs=5e-4)


@pytest.mark.parametrize(("dim", "epsilon"), [(2, 3), (3, 0.5), (100, 12)])
def test_the_best_fraction_beats_its_neighbours(dim, epsilon):
    law, boost = cosine_law(dim), math.expm1(epsilon)

    def mean(fraction):
        moment = integrate.quad(law.isf, 0, fraction, epsrel=1e-7, epsabs=0)[0]
        return boost * moment / (1 + boost * fraction)

    best = best_fraction(dim, epsilon)
    assert mean_cosine(dim, epsilon) == pytest.approx(mean(best), rel=1e-6)
    assert mean(best) > max(mean(best * 0.98), mean(best * 1.02))


@pytest.mark.parametrize("dim", [2, 3, 8, 768, 4096])
@pytest.mark.parametrize("epsilon", [1e-12, 1.0, 16.0, 60.0, 500.0])
def test_the_density_ratio_never_exceeds_epsilon(dim, epsilon):
    edge = spherical_cap._best_edge(dim, epsilon)
    with mpmath.workdps(50):
        sine = mpmath.sin(math.acos(edge))
        area = mpmath.betainc((dim - 1) / 2, 0.5, 0, sine**2, regularized=True) / 2
        spent = mpmath.log1p(spherical_cap._odds(dim, epsilon, edge) / area)
        assert epsilon * (1 - 1e-8) < spent <= epsilon


@pytest.mark.parametrize(("dim", "epsilon"), [(2, 1), (2, 8), (3, 2), (8, 0.1), (8, 8), (64, 4), (64, 100)])
def test_samples_have_the_stated_density(dim, epsilon):
    rng = np.random.default_rng(dim)
    mean = rng.normal(size=(20_000, dim))
    z = spherical_cap.draw(HostRandom(0), mean, epsilon)
    np.testing.assert_allclose(np.linalg.norm(z, axis=-1), 1, rtol=1e-12)
    cosine = np.sum(z * mean, axis=-1) / np.linalg.norm(mean, axis=-1)
    assert fit(cosine, dim, epsilon) > 1e-3


@pytest.mark.parametrize("direction", [(1, 0, 0), (-1, 0, 0), (0, 0.6, -0.8)])
def test_samples_are_symmetric_around_the_mean(direction):
    z = spherical_cap.draw(HostRandom(1), np.tile(np.array(direction, float), (10_000, 1)), 4)
    across = np.linalg.svd([direction])[2][1:]
    assert stats.kstest(np.arctan2(*(across @ z.T)), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-3
    np.testing.assert_allclose(z.mean(axis=0), mean_cosine(3, 4) * np.array(direction), atol=0.02)


def test_only_the_direction_matters_and_unusable_means_are_the_first_axis():
    def draw(mean):
        return spherical_cap.draw(HostRandom(2), np.tile(np.array(mean, float), (50, 1)), 8)

    for scale in (1e-320, 1e308):
        np.testing.assert_array_equal(draw([scale, -scale]), draw([1, -1]))
    for unusable in ([0, 0], [np.nan, 1], [1, -np.inf]):
        np.testing.assert_array_equal(draw(unusable), draw([1, 0]))


@pytest.mark.parametrize("dim", [2, 3, 768])
def test_extreme_epsilons(dim):
    mean = np.tile(np.eye(1, dim, 1), (400, 1))
    for epsilon in (5e-324, 1e-20, 500):
        cosine = spherical_cap.draw(HostRandom(3), mean, epsilon)[:, 1]
        assert fit(cosine, dim, epsilon) > 1e-3
    with pytest.raises(ValueError, match="at most 500"):
        spherical_cap.Cap(slots=1, dim=dim, epsilon=501)


def test_the_whole_sphere_stays_possible_when_its_chance_is_below_rounding():
    class Deep:
        def log_uniform(self, shape):
            return np.array([-229.0, -231.0])

    assert spherical_cap._coin(Deep(), (2,), math.exp(230)).tolist() == [True, False]
