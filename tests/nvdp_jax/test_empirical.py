import math

import numpy as np
import pytest
from scipy import special

from nvdp_jax import _empirical
from nvdp_jax._empirical import measure
from nvdp_jax._posterior import Posterior

DELTA = 1e-5


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(_empirical, "_BLOCK_PAIRS", 5)


def examples(seed, *, spread=0.1, weights=False):
    rng = np.random.default_rng(seed)
    log_alpha = rng.normal(0, 0.2, (13, 2)) if weights else None
    return Posterior(rng.normal(0, 0.4, (13, 2, 3)), rng.normal(0, spread, (13, 2, 3)), log_alpha)


def brute_force(posterior, order):
    """The maximum and the Bayesian epsilon at one order, from the textbook formulas on the whole matrix."""
    mean, variance = posterior.mean, np.exp(2 * posterior.log_std)
    mixed = order * variance[None] - (order - 1) * variance[:, None]
    if mixed.min() <= 0:
        return math.inf, math.inf
    logs = np.log(mixed) - order * np.log(variance[None]) + (order - 1) * np.log(variance[:, None])
    matrix = np.sum(order * (mean[:, None] - mean[None]) ** 2 / mixed - logs / (order - 1), axis=(2, 3)) / 2
    if posterior.log_alpha is not None:
        alpha = np.exp(posterior.log_alpha)
        counts = order * alpha[:, None] - (order - 1) * alpha[None]
        if counts.min() <= 0:
            return math.inf, math.inf
        own, both = (special.gammaln(x).sum(-1) - special.gammaln(x.sum(-1)) for x in (alpha, counts))
        matrix += (both - order * own[:, None]) / (order - 1) + own[None]
    larger = np.maximum(matrix, matrix.T)[~np.eye(len(mean), dtype=bool)].reshape(len(mean), -1)
    moments = special.logsumexp((order - 1) * larger, axis=1, b=1 / (len(mean) - 1))
    return larger.max(), (moments.max() - math.log(DELTA)) / (order - 1)


def test_reference_value():
    matrix = np.array([[0, 1, 2], [0.5, 0, 3], [1.5, 0.25, 0]])
    larger = np.maximum(matrix, matrix.T)
    figures = _empirical.sweep(lambda row, others, _: larger[row, others], 3, DELTA, 1.0)
    assert figures == (3, pytest.approx(14.13303997, rel=1e-9), 2)


@pytest.mark.parametrize("order", [1.1, 50])
@pytest.mark.parametrize(
    "posterior",
    [
        examples(0, weights=True),
        examples(1, spread=0),
        *(examples(seed, spread=seed / 15) for seed in range(1, 9)),
    ],
)
def test_agrees_with_brute_force_over_all_pairs_and_orders(posterior, order):
    result = measure(posterior, order=order, delta=DELTA)
    best = min(brute_force(posterior, each)[1] for each in [order, *(1 + _empirical._EXCESSES)])
    assert result == pytest.approx((order, brute_force(posterior, order)[0], best), rel=2e-5)
    assert all(type(figure) is float for figure in result)


@pytest.mark.parametrize("row", [0, 7, 12])
def test_one_bad_row_is_never_skipped(row):
    posterior = examples(2)
    posterior.mean[row, 0, 0] = np.nan
    assert measure(posterior, order=1.1, delta=DELTA) == (1.1, math.inf, math.inf)


def test_the_search_finds_the_bottom_wherever_it_is():
    for size in (1, 2, 3, 8, 13, 20):
        for bottom in range(size):
            for wall in range(bottom + 1, size + 1):
                values = [abs(index - bottom) if index < wall else math.inf for index in range(size)]
                assert _empirical._bottom_of_valley(lambda x, v=values: v[int(x)], np.arange(size)) == bottom


@pytest.mark.parametrize("shape", [(1, 2, 3), (0, 2, 3), (2, 3)])
def test_needs_two_rows(shape):
    with pytest.raises(ValueError, match="two rows"):
        measure(Posterior(np.zeros(shape), np.zeros(shape)), order=1.1, delta=DELTA)
