import math
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from nvdp_jax._divergences import empirical, pairwise
from nvdp_jax._divergences.empirical import measure, measure_groups
from nvdp_jax._privacy.posteriors import Posterior

DELTA = 1e-5


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "_TILE_SIDE", 4)


def examples(seed, *, spread=0.1, weights=0, rows=13):
    rng = np.random.default_rng(seed)
    log_alpha = rng.normal(0, weights, (rows, 2)) if weights else None
    return Posterior(rng.normal(0, 0.4, (rows, 2, 3)), rng.normal(0.3, spread, (rows, 2, 3)), log_alpha)


@np.errstate(all="ignore")
def textbook(posterior, order):
    """The larger direction between each row and every other one, [N, N - 1], from the plain formulas."""
    mean, variance = posterior.mean, np.exp(2 * posterior.log_std)
    mixed = order * variance[None] - (order - 1) * variance[:, None]
    logs = np.log(mixed) - order * np.log(variance[None]) + (order - 1) * np.log(variance[:, None])
    matrix = np.sum(order * (mean[:, None] - mean[None]) ** 2 / mixed - logs / (order - 1), axis=(2, 3)) / 2
    if posterior.log_alpha is not None:
        alpha = np.exp(posterior.log_alpha)
        counts = order * alpha[:, None] - (order - 1) * alpha[None]
        own, both = (special.gammaln(x).sum(-1) - special.gammaln(x.sum(-1)) for x in (alpha, counts))
        matrix += (both - order * own[:, None]) / (order - 1) + own[None]
        matrix[counts.min(axis=-1) <= 0] = np.inf
    matrix[np.isnan(matrix)] = np.inf
    return np.maximum(matrix, matrix.T)[~np.eye(len(mean), dtype=bool)].reshape(len(mean), -1)


def brute_force(groups, order):
    def epsilon(order):
        moments = (np.logaddexp.reduce((order - 1) * textbook(g, order), axis=1) for g in groups)
        return (max(m.max() - math.log(len(m) - 1) for m in moments) - math.log(DELTA)) / (order - 1)

    larger = np.concatenate([textbook(group, order).ravel() for group in groups])
    best = min(map(epsilon, [order, *(1 + empirical._EXCESSES)]))
    return order, larger.max(), best, np.isinf(larger).mean(), len(larger) // 2


def test_reference_value():
    class Matrix(list):
        side = 2

        def larger(self, these, those, _):
            return np.maximum(self, np.transpose(self))[these, those]

    sweep = empirical._sweep(Matrix([[0, 1, 2], [0.5, 0, 3], [1.5, 0.25, 0]]), 1.0, DELTA)
    assert (sweep.greatest, sweep.epsilon, sweep.worst_row) == (3, pytest.approx(14.13303997, rel=1e-9), 2)


@pytest.mark.parametrize("order", [1.1, 50])
@pytest.mark.parametrize(
    "posterior",
    [
        examples(0, weights=0.2),
        examples(1, spread=0),
        examples(2, spread=0, weights=1),
        examples(3, rows=2),
        *(examples(seed, spread=seed / 15) for seed in range(1, 9)),
    ],
)
def test_agrees_with_brute_force_over_all_pairs_and_orders(posterior, order):
    result = measure(posterior, order=order, delta=DELTA)
    assert result == pytest.approx(brute_force([posterior], order), rel=1e-8)
    assert [type(figure) for figure in result] == [float] * 4 + [int]


@pytest.mark.parametrize("seed", range(4))
def test_groups_share_one_order(seed):
    groups = [examples(seed, rows=9, spread=0), examples(seed, rows=2, spread=0.15), examples(9, rows=5)]
    groups[0].mean[:] *= 3
    assert measure_groups(groups, order=1.1, delta=DELTA) == pytest.approx(brute_force(groups, 1.1), rel=1e-8)


@pytest.mark.parametrize("seed", [14, 52])
def test_the_search_goes_on_when_it_suspected_the_wrong_rows(seed):
    """With these seeds the second sweep finds a new worst row, and only the third has the best order."""
    expected = brute_force([examples(seed)], 1.1)
    assert measure(examples(seed), order=1.1, delta=DELTA) == pytest.approx(expected, rel=1e-8)


def test_a_lower_order_gives_a_finite_epsilon_despite_infinite_pairs():
    result = measure(examples(0, weights=1), order=1.1, delta=DELTA)
    assert 0 < result.infinite_pairs < 1
    assert result.bayesian_epsilon < result.max_divergence == math.inf


@pytest.mark.parametrize("spread", [0, 0.1])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("field", "row"), [(0, 0), (0, 12), (1, 0), (1, 7), (2, 12)])
def test_one_bad_row_is_never_skipped(field, row, bad, spread):
    posterior = examples(2, spread=spread, weights=0.1)
    posterior[field][row, 0] = bad
    assert measure(posterior, order=1.1, delta=DELTA) == (1.1, math.inf, math.inf, 12 / 78, 78)


def test_equal_rows_are_at_no_distance():
    posterior = Posterior(*(jnp.asarray(field[[0] * 5], "float32") for field in examples(0, weights=1)))
    result = measure(posterior, order=1.1, delta=DELTA)
    assert result == pytest.approx((1.1, 0, -math.log(DELTA) / empirical._EXCESSES[-1], 0, 10))


def test_few_sweeps_and_no_matrix_of_all_pairs(monkeypatch):
    monkeypatch.setattr(pairwise, "_TILE_SIDE", 100)
    sweeps, sweep = [], empirical._sweep
    monkeypatch.setattr(empirical, "_sweep", lambda *a, **k: sweeps.append(a) or sweep(*a, **k))
    posterior = examples(0, spread=0, rows=1000)
    tracemalloc.start()
    try:
        measure(posterior, order=1.1, delta=DELTA)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000**2
    assert len(sweeps) == 2


def test_the_search_finds_the_bottom_wherever_it_is():
    for size in (1, 2, 3, 8, 13, 20):
        for bottom in range(size):
            for wall in range(bottom + 1, size + 1):
                values = [abs(index - bottom) if index < wall else math.inf for index in range(size)]
                assert empirical._unimodal_argmin(lambda x, v=values: v[int(x)], np.arange(size)) == bottom


@pytest.mark.parametrize("shape", [(1, 2, 3), (0, 2, 3), (2, 3)])
def test_needs_two_rows(shape):
    with pytest.raises(ValueError, match="two rows"):
        measure(Posterior(np.zeros(shape), np.zeros(shape)), order=1.1, delta=DELTA)
