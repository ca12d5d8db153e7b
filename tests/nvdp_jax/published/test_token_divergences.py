import itertools
import math

import numpy as np
import pytest

from nvdp_jax._divergences.empirical import measure, measure_groups
from nvdp_jax._privacy.posteriors import Posterior
from nvdp_jax._published.token_divergences import measure_tokens, papers_average

SETTINGS = {"order": 1.1, "delta": 1e-5}


def examples(lengths, *, spread=0.1, weights=True):
    rng = np.random.default_rng(0)
    rows = []
    for length in lengths:
        fields = [rng.normal(0, spread, shape) for shape in [(length, 3), (length, 3), length]]
        for field in fields:
            field[0] = 0  # the prior slot
        rows.append(Posterior(fields[0], fields[1], 2 * fields[2] if weights else None))
    return rows


def stack(rows):
    return Posterior(*map(np.stack, zip(*rows, strict=True)))


def pair_average(p, q, slots):
    def log_beta(alpha):
        return sum(map(math.lgamma, alpha)) - math.lgamma(sum(alpha))

    def at(row, slot, j):
        return (row.mean[slot, j], math.exp(row.log_std[slot, j])) if slot < len(row.mean) else (0, 1)

    terms = []
    for slot, j in itertools.product(range(slots), range(3)):
        (x, s), (y, t) = at(p, slot, j), at(q, slot, j)
        if (mixed := 1.1 * t**2 - 0.1 * s**2) > 0:
            terms.append(0.55 * (x - y) ** 2 / mixed - math.log(s / t) - 5 * math.log(mixed / t**2))
    if p.log_alpha is None:
        return np.mean(terms)
    counts = zip(np.exp(p.log_alpha), np.exp(q.log_alpha), strict=False)
    a, b = np.transpose([(x, y) for x, y in counts if 1.1 * x > 0.1 * y])
    return np.mean(terms) + ((log_beta(1.1 * a - 0.1 * b) - 1.1 * log_beta(a)) / 0.1 + log_beta(b)) / slots


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize(("spread", "padded_slots"), [(0.1, None), (0.9, None), (0.9, 9)])
def test_the_papers_average_agrees_with_a_double_loop(spread, padded_slots, weights):
    rows = examples([2, 3, 4, 4] * 4 + [6, 2, 5], spread=spread, weights=weights)
    pairs = [pair for batch in (rows[:16], rows[16:]) for pair in itertools.permutations(batch, 2)]
    expected = max(pair_average(*pair, padded_slots or 6) for pair in pairs)
    found = measure_tokens(rows, padded_slots=padded_slots, **SETTINGS)
    assert found.papers_average == pytest.approx(expected, rel=1e-9)


def test_the_papers_average_skips_infinite_terms_of_the_greatest_pair():
    p, q = examples([4, 5])
    p.log_std[1, 0], q.log_std[2, 1], p.log_alpha[1], q.log_alpha[2] = -1.5, -1.5, -3, -3
    expected = max(pair_average(p, q, 5), pair_average(q, p, 5))
    assert papers_average([p, q], order=1.1) == pytest.approx(expected, rel=1e-9)


def test_the_papers_average_keeps_outliers_but_sees_only_its_batch():
    rows = examples([3] * 17)
    usual = papers_average(rows, order=1.1)
    rows[16].mean[1:] += 100
    assert papers_average(rows, order=1.1) == usual
    assert papers_average(rows[1:], order=1.1) > 1000


def test_unequal_lengths_are_infinite_and_equal_ones_are_measured_apart():
    rows = examples([3, 5, 3, 2, 5, 3])
    rows[2].log_alpha[1] = -5
    found = measure_tokens(rows, **SETTINGS)
    assert found[:5] == (1.1, math.inf, math.inf, 13 / 15, 15)
    groups = [stack([rows[index] for index in group]) for group in ([0, 2, 5], [1, 4])]
    assert found.equal_length == measure_groups(groups, **SETTINGS)
    assert found.equal_length[3:] == (0.5, 4)


def test_no_two_rows_of_one_length():
    assert measure_tokens(examples([1, 2, 3]), **SETTINGS)[:6] == (1.1, math.inf, math.inf, 1, 3, None)


def test_one_slot_without_weights():
    mean = np.float32([[[0, 0]], [[3, 4]], [[1, 1]]])
    found = measure_tokens([Posterior(row, 0 * row) for row in mean], **SETTINGS)
    assert found[:5] == found.equal_length == measure(Posterior(mean, 0 * mean), **SETTINGS)
    assert (found.max_divergence, found.papers_average) == pytest.approx((0.55 * 25, 0.55 * 25 / 2))


@pytest.mark.filterwarnings("error")
def test_extreme_values_in_float32_stay_finite():
    rows = [Posterior(*map(np.float32, row)) for row in examples([4] * 3)]
    for row in rows:
        row.log_std[1:] -= 60
        row.log_alpha[1:] += [80, 79, -80]
    found = measure_tokens(rows, **SETTINGS)
    assert 1e45 < found.papers_average < found.max_divergence < math.inf
    assert found.bayesian_epsilon < math.inf


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("field", range(3))
def test_a_diverged_row_counts_as_infinite(field):
    rows = examples([3] * 4)
    rows[1][field][1:] = np.nan
    found = measure_tokens(rows, **SETTINGS)
    assert (*found[:5], found.papers_average) == (1.1, math.inf, math.inf, 0.5, 6, math.inf)
