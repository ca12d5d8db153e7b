import functools
import math

import jax
import mpmath
import numpy as np
import pytest

from nvdp_jax import Bounds, Posterior, renyi_divergence
from nvdp_jax._divergences import renyi
from nvdp_jax._privacy.box_certificate import renyi_bound

SLOTS = 129
JITTED_DIVERGENCE = jax.jit(renyi.divergence)


def gaussian(mean, std, dtype=np.float32):
    return Posterior(np.array([mean], dtype), np.log([std]).astype(dtype))


def dirichlet(alpha=(), log_alpha=(), dtype=np.float32):
    """Masked slots fill each posterior to one size, so that the tests share a compiled program."""
    with np.errstate(divide="ignore"):
        given = np.concatenate([np.log(alpha), log_alpha])
    zeros = np.zeros((SLOTS, 2), dtype)
    return Posterior(
        zeros, zeros, np.pad(given, (0, SLOTS - len(given)), constant_values=-np.inf).astype(dtype)
    )


def divergence(p, q, order):
    return renyi_divergence(p, q, order=order).item()


def exact_dirichlet(log_a, log_b, order):
    def log_beta(alpha):
        return mpmath.fsum(map(mpmath.loggamma, alpha)) - mpmath.loggamma(mpmath.fsum(alpha))

    with mpmath.workdps(50):
        a, b = ([mpmath.exp(float(x)) for x in side if x > -math.inf] for side in (log_a, log_b))
        order = mpmath.mpf(order)
        mixed = [order * x - (order - 1) * y for x, y in zip(a, b, strict=True)]
        return float((log_beta(mixed) - order * log_beta(a)) / (order - 1) + log_beta(b))


P, Q = (functools.partial(gaussian, *row) for row in [([0.5, -1], [0.8, 1]), ([0, 0.25], [1, 0.9])])
A, B = (functools.partial(dirichlet, row) for row in [[0.5, 0.7, 1], [0.6, 0.4, 0.9]])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-9)])
@pytest.mark.parametrize(
    ("p", "q", "order", "expected"),
    [
        (P, Q, 1.1, 1.278791937),
        (Q, P, 1.1, 1.148578417),
        (P, Q, 2, 2.801682890),
        (Q, P, 2, 2.414461950),
        (A, B, 1.1, 0.1865443674),
        (B, A, 1.1, 0.2666402122),
        (A, B, 2, 0.2898252521),
        (B, A, 2, 0.9139716822),
        *[
            (functools.partial(gaussian, [0], [p]), functools.partial(gaussian, [0], [q]), 1.1, expected)
            for p, q, expected in [(1, 0.3, math.inf), (0.3, 1, 0.7684992701), (1, 1.0001, 1.099802029e-8)]
        ],
        *[
            (functools.partial(dirichlet, p), functools.partial(dirichlet, q), 1.1, expected)
            for p, q, expected in [([0.05, 1], [0.7, 1], math.inf), ([0.2, 0.8], [0.8, 0.2], 3.224405469)]
        ],
    ],
)
def test_reference_values(p, q, order, expected, dtype, tolerance, monkeypatch):
    if dtype == np.float64:
        monkeypatch.setattr(renyi, "divergence", JITTED_DIVERGENCE)
    with jax.enable_x64(dtype == np.float64):
        assert divergence(p(dtype=dtype), q(dtype=dtype), order) == pytest.approx(
            expected, rel=tolerance, abs=0
        )


@pytest.mark.parametrize("order", [1.0001, 1.1, 2])
@pytest.mark.parametrize(
    ("slots", "low", "high", "change"),
    [
        (129, -0.01, 0, 0.01),
        (3, -1, 1, 1e-5),
        (4, -25, -15, 0.5),
        (5, 10, 20, 0.3),
        (6, -8, 8, 0.6),
        (2, 0, 2, 0.6),
    ],
)
def test_dirichlet_part_is_accurate_in_float32(slots, low, high, change, order):
    rng = np.random.default_rng(slots)
    log_a = rng.uniform(low, high, slots)
    p, q = dirichlet(log_alpha=log_a), dirichlet(log_alpha=log_a + rng.uniform(-change, change, slots))
    expected = exact_dirichlet(p.log_alpha, q.log_alpha, order)
    assert divergence(p, q, order) == pytest.approx(expected, rel=3e-5, abs=0)


@pytest.mark.parametrize(
    ("log_a", "log_b"),
    [([15, 0], [15.5, 0]), ([14, 14, 14], [14.5] * 3), ([0, 0], [-60, 1]), ([20, 20], [0, 0])],
)
def test_large_terms_that_cancel(log_a, log_b):
    computed = divergence(dirichlet(log_alpha=log_a), dirichlet(log_alpha=log_b), 1.1)
    assert computed == pytest.approx(exact_dirichlet(log_a, log_b, 1.1), rel=3e-5)


@pytest.mark.parametrize(
    ("p", "q"),
    [
        (gaussian([0], [1]), gaussian([0], [math.sqrt(0.1 / 1.1)])),
        (gaussian([np.nan], [1]), gaussian([0], [1])),
        (gaussian([np.inf], [1]), gaussian([np.inf], [1])),
        (gaussian([0], [1]), gaussian([0], [np.nan])),
        (gaussian([0], [np.inf]), gaussian([0], [1])),
        (gaussian([0], [1]), gaussian([0], [np.inf])),
        (dirichlet([1, 1]), dirichlet([11, 1])),
        (dirichlet([1, 1]), dirichlet([1, 1, 1])),
        (dirichlet([1, 1, 1]), dirichlet([1, 1])),
        (dirichlet([1, 0]), dirichlet([0, 1])),
        (dirichlet([1, np.nan]), dirichlet([1, 1])),
        (dirichlet([1, np.inf]), dirichlet([1, np.inf])),
    ],
)
def test_infinite_and_never_nan(p, q):
    assert divergence(p, q, 1.1) == math.inf


def test_a_lone_slot_has_no_dirichlet_part():
    p, q = P()._replace(log_alpha=np.float32([-9])), Q()._replace(log_alpha=np.float32([9]))
    assert divergence(p, q, 1.1) == pytest.approx(1.278791937, rel=1e-6)
    assert divergence(dirichlet([1e-3]), dirichlet([5]), 1.1) == 0


def test_the_certified_bound_holds_and_its_gaussian_part_is_attained():
    box = Bounds(slots=SLOTS, dim=2, mean_norm=0.5, std=(1, 1.1))
    mean = np.tile(np.float32([0.3, 0.4]), (SLOTS, 1))
    p = dirichlet([0.8] * SLOTS)._replace(mean=mean, log_std=np.full_like(mean, math.log(1.1)))
    assert divergence(p, dirichlet([0.8] * SLOTS)._replace(mean=-mean), 2) == pytest.approx(
        renyi_bound(box, np.ones(1)).item(), rel=1e-5
    )
    rng = np.random.default_rng(0)
    for slots in (2, 3, 6, 100):
        low = rng.uniform(0.05, 3)
        bound = renyi_bound(
            Bounds(slots=slots, dim=2, mean_norm=0, alpha=(low, 1.8 * low)), np.ones(1)
        ).item()
        corners = rng.choice([low, 1.8 * low], (30, 2, slots))
        assert 0.2 * bound < max(divergence(dirichlet(a), dirichlet(b), 2) for a, b in corners) <= bound


def test_gradients_under_jit_and_vmap():
    rng = np.random.default_rng(1)
    p, q = (
        Posterior(*(rng.normal(0, 0.3, s).astype(np.float32) for s in [(4, 3, 2), (4, 3, 2), (4, 3)]))
        for _ in "pq"
    )
    for field_p, field_q in zip(p, q, strict=True):
        field_p[1] = field_q[1] = 0  # equal arguments, with zero means
    p.log_std[2], p.log_alpha[2] = 3, -9  # past both poles
    p.log_alpha[3, 2] = q.log_alpha[3, 2] = -np.inf
    program = jax.vmap(jax.value_and_grad(functools.partial(renyi_divergence, order=1.1), argnums=(0, 1)))
    values, gradients = jax.device_get(jax.jit(program)(p, q))
    assert (values[1], values[2]) == (0, math.inf)
    for gradient in jax.tree.leaves(gradients):
        assert np.isfinite(gradient).all()
        assert not gradient[1].any()

    def exact(p, q):
        variance = 1.1 * np.exp(2 * q.log_std) - 0.1 * np.exp(2 * p.log_std)
        terms = 0.55 * (p.mean - q.mean) ** 2 / variance - 5 * np.log(variance) + 11 * q.log_std - p.log_std
        return terms.sum() + exact_dirichlet(p.log_alpha, q.log_alpha, 1.1)

    for row in (0, 3):
        point, slope = (
            jax.tree.map(lambda x, row=row: x[row].astype(float), tree) for tree in ((p, q), gradients)
        )
        step = jax.tree.map(lambda x: rng.normal(0, 1e-6, x.shape), point)
        change = exact(*jax.tree.map(np.add, point, step)) - exact(*jax.tree.map(np.subtract, point, step))
        assert values[row] == pytest.approx(exact(*point), rel=1e-5)
        assert sum(jax.tree.leaves(jax.tree.map(np.vdot, slope, step))) == pytest.approx(change / 2, rel=1e-4)


def test_leading_axes_broadcast():
    many = Posterior(np.zeros((5, 1, 3, 2)), np.zeros((5, 1, 3, 2)), np.zeros((5, 1, 3)))
    few = Posterior(np.zeros((4, 3, 2)), np.zeros((4, 3, 2)), np.zeros((4, 3)))
    assert jax.eval_shape(functools.partial(renyi_divergence, order=2), many, few).shape == (5, 4)


@pytest.mark.parametrize(
    ("q", "order", "cause"),
    [
        (Q(), 1, "order"),
        (gaussian([0], [1]), 2, "dim"),
        (Q()._replace(log_alpha=np.zeros(1)), 2, "log_alpha"),
    ],
)
def test_bad_arguments(q, order, cause):
    with pytest.raises(ValueError, match=cause):
        renyi_divergence(P(), q, order=order)


def test_one_huge_pseudo_count_does_not_swamp_the_divergence():
    """Beside it, the other slot's weight is a Gamma(1) variate over that count: an exponential."""
    zeros = np.zeros((2, 1), np.float32)
    p, q = (Posterior(zeros, zeros, np.float32([big, 0])) for big in (40, 40.5))
    expected = (-1.1 * 0.5 - np.log(1.1 * np.exp(-0.5) - 0.1)) / 0.1
    np.testing.assert_allclose(renyi_divergence(p, q, order=1.1), expected, rtol=1e-3)
