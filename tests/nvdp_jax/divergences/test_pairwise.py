import itertools
import math

import mpmath
import numpy as np
import pytest

from nvdp_jax._divergences import pairwise
from nvdp_jax._privacy.posteriors import Posterior

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(
    ("order", "gaussian", "dirichlet"),
    [
        (1.1, (1.278791937, 1.148578417), (0.1865443674, 0.2666402122)),
        (2, (2.801682890, 2.414461950), (0.2898252521, 0.9139716822)),
    ],
)
def test_reference_values(order, gaussian, dirichlet):
    rows = np.array([[0.5, -1], [0, 0.25]]), np.log([[0.8, 1], [1, 0.9]])
    log_alpha = np.log([[0.5, 0.7, 1], [0.6, 0.4, 0.9]])
    for terms, (forth, back) in [
        (pairwise.gaussian(*rows, *rows, order - 1), gaussian),
        (pairwise.dirichlet(log_alpha, log_alpha, order - 1), dirichlet),
    ]:
        assert terms.exact().ravel() == pytest.approx([0, forth, back, 0], rel=1e-9)


@pytest.mark.parametrize("log_scale", [0, -100])
@pytest.mark.parametrize(("these", "those", "features"), [(3, 5, 48), (3, 5, 7), (2, 130, 37), (2, 3, 700)])
def test_gaussian_terms_in_each_layout(these, those, features, log_scale, monkeypatch):
    monkeypatch.setattr(pairwise, "_STEP_TERMS", 1000)
    rng = np.random.default_rng(0)
    p, q = (rng.normal(0, 0.35, (2, rows, features)) for rows in (these, those))
    own, other = np.exp(2 * p[1][:, None]), np.exp(2 * q[1])
    mixed = 1.1 * other - 0.1 * own
    with np.errstate(invalid="ignore"):
        terms = 0.55 * (p[0][:, None] - q[0]) ** 2 / mixed - 5 * np.log(mixed / (other**1.1 * own**-0.1))
    scale = math.exp(log_scale)
    found = pairwise.gaussian(p[0] * scale, p[1] + log_scale, q[0] * scale, q[1] + log_scale, 0.1)
    np.testing.assert_allclose(found.finite_sum, np.nansum(terms, axis=-1), rtol=1e-9)
    np.testing.assert_array_equal(found.infinite, np.isnan(terms).sum(axis=-1))


def test_the_published_floor_is_on_the_pole_however_it_rounds():
    floor, zero = np.float32(math.log(0.1 / 1.1) / 2), np.zeros((1, 1))
    near = np.array([[np.nextafter(floor, -2)], [floor], [np.nextafter(floor, 0)], [floor + 1e-4]])
    assert pairwise.gaussian(zero, zero, 0 * near, near, 0.1).infinite.tolist() == [[1, 1, 1, 0]]


@pytest.mark.parametrize("excess", [2.0**-14, 0.1])
@pytest.mark.parametrize(
    ("log_a", "log_b"),
    [
        ([80, 0, -1], [80.5, 0.2, -1]),
        ([80, 79, 0], [79.5, 79.1, 0]),
        ([80, 80, 0], [80, 80, 1]),
        ([-80, -79, 0], [-79, -80, 0]),
        ([0, 0], [-80, 1]),
        ([6.8, 7], [7.1, 6.7]),
        ([14, 14, 14], [14.5] * 3),
        (np.linspace(-0.01, 0, 129), np.linspace(0, -0.01, 129)),
    ],
)
def test_dirichlet_is_accurate_for_extreme_pseudo_counts(log_a, log_b, excess):
    def log_beta(alpha):
        return mpmath.fsum(map(mpmath.loggamma, alpha)) - mpmath.loggamma(mpmath.fsum(alpha))

    with mpmath.workdps(70):
        a, b = ([mpmath.exp(float(x)) for x in side] for side in (log_a, log_b))
        mixed = [x + excess * (x - y) for x, y in zip(a, b, strict=True)]
        expected = float((log_beta(mixed) - log_beta(a)) / excess + log_beta(b) - log_beta(a))
    found = pairwise.dirichlet(np.array([log_a]), np.array([log_b]), excess).exact()
    assert found.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "finite_sum", "infinite"),
    [
        ([0.2, 0.8, 0], [0.8, 0.2, 0], 3.224405469, 0),
        ([0.2, 0.8, 1], [0.8, 0.2, 0], 3.224405469, 1),
        ([0.2, 0.8, 0, 0.05], [0.8, 0.2, 1, 0.7], 3.224405469, 2),
        ([1, 0], [0, 1], 0, 2),
        ([0.01, 0], [5, 0], 0, 0),
    ],
)
def test_masked_slots_and_slots_past_the_pole(a, b, finite_sum, infinite):
    with np.errstate(divide="ignore"):
        found = pairwise.dirichlet(np.log([a]), np.log([b]), 0.1)
    assert (found.finite_sum.item(), found.infinite.item()) == pytest.approx((finite_sum, infinite), rel=1e-9)


def test_shared_deviations_take_a_product_that_survives_a_large_offset(monkeypatch):
    monkeypatch.delattr(pairwise, "gaussian")
    rng = np.random.default_rng(0)
    mean, log_std = 1e7 + rng.normal(size=(4, 2, 300)), rng.normal(size=(2, 300))
    found = pairwise.PosteriorRows(Posterior(mean, np.broadcast_to(log_std, mean.shape))).larger(
        slice(4), slice(4), 1
    )
    for i, j in itertools.combinations(range(4), 2):
        assert found[i, j] == pytest.approx(np.sum(((mean[i] - mean[j]) / np.exp(log_std)) ** 2), rel=1e-12)


@pytest.mark.parametrize("excess", [1e-4, 0.1, 1.0])
def test_large_tiles_are_compiled_and_give_what_small_ones_do(monkeypatch, excess):
    mean, log_std = np.random.default_rng(0).normal(size=(2, 12, 1, 21)).astype(np.float32)
    log_std /= 8
    mean[0, 0, 0], mean[1, 0, 20], log_std[2:6, 0, 3] = np.nan, np.inf, [np.inf, -np.inf, np.nan, 5.0]
    rows = pairwise.PosteriorRows(Posterior(mean, log_std))
    expected = rows.larger(slice(9), slice(12), excess)
    assert 0 < np.isinf(expected).mean() < 1
    monkeypatch.setattr(pairwise, "_COMPILED_PAIRS", 1)
    monkeypatch.delattr(pairwise, "gaussian")
    np.testing.assert_allclose(rows.larger(slice(9), slice(12), excess), expected, rtol=1e-9, atol=1e-9)
