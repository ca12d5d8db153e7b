import itertools
import math
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
from scipy import stats

from accounting import shuffled_epsilon
from accounting._cli import main
from accounting._epsilon import shuffling


def exact_delta(candidate, own, records):
    """The theorem's two distributions, compared outcome by outcome in 60-digit arithmetic."""
    with mpmath.workdps(60):
        clone, ratio, total = mpmath.exp(-own), mpmath.exp(candidate), 0
        truth = 1 / (1 + clone)
        for clones in range(records):
            chance = math.comb(records - 1, clones) * clone**clones * (1 - clone) ** (records - 1 - clones)
            ways = [0, *(math.comb(clones, heads) for heads in range(clones + 1)), 0]
            for fewer, as_many in itertools.pairwise(ways):
                first, second = truth * fewer + (1 - truth) * as_many, truth * as_many + (1 - truth) * fewer
                total += chance * max(first - ratio * second, 0) / 2**clones
        return total


def histogram_delta(candidate, first, second, others):
    """The exact delta of a shuffled file, given each row's chances of each output."""
    chances = []
    for replaced in first, second:
        counts = np.zeros((len(others) + 2,) * (len(first) - 1))  # the last output takes the remaining rows
        counts.flat[0] = 1
        for *row, rest in replaced, *others:
            counts = rest * counts + sum(chance * np.roll(counts, 1, axis) for axis, chance in enumerate(row))
        chances.append(counts)
    return max(np.maximum(a - math.exp(candidate) * b, 0).sum() for a, b in (chances, chances[::-1]))


@pytest.mark.parametrize(
    ("own", "records", "floor", "ceiling"),
    [
        (1, 1_000, 0.1266, 0.1824),
        (4, 1_000, 1.6910, 3.9900),
        (4, 10_000, 0.3146, 0.6009),
        (6, 100_000, 0.2677, 0.5242),
        (8, 10_000, 8.0000, 8.0000),
        (8, 100_000, 1.0101, 2.1886),
        (8, 1_000_000, 0.2250, 0.4445),
    ],
)
def test_it_matches_values_that_were_computed_apart(own, records, floor, ceiling):
    """The floor is exact for binary randomised response, and the ceiling is the theorem's bound."""
    found = shuffled_epsilon(own, records=records, delta=1e-6)
    assert floor <= round(found, 4)
    assert found == pytest.approx(ceiling, abs=1e-4)


@pytest.mark.parametrize(
    ("own", "records", "delta"),
    [(1, 1, 0.01), (2, 2, 0.1), (0.5, 40, 1e-3), (2, 70, 0.01), (0.1, 70, 1e-15), (1e-9, 30, 1e-12)],
)
def test_it_is_just_above_the_theorems_exact_bound(own, records, delta):
    found = shuffled_epsilon(own, records=records, delta=delta)
    assert exact_delta(found, own, records) <= delta < exact_delta(found * (1 - 1e-5), own, records)


@pytest.mark.parametrize("delta", [1e-6, 1e-100])
def test_grouping_the_numbers_of_clones_only_raises_epsilon(monkeypatch, delta):
    grouped = shuffled_epsilon(1, records=20_000, delta=delta)
    clones = np.arange(20_000)
    apart = clones, stats.binom.pmf(clones, 19_999, math.exp(-1))
    monkeypatch.setattr(shuffling, "_groups_of_clones", lambda *_: apart)
    assert 1 < grouped / shuffled_epsilon(1, records=20_000, delta=delta) < 1.001


def test_groups_that_are_left_out_count_against_delta(monkeypatch):
    monkeypatch.setattr(shuffling, "_NEGLIGIBLE", 0.1)
    assert exact_delta(shuffled_epsilon(2, records=70, delta=0.01), 2, 70) <= 0.01


def exact_lower_tail(last, tosses, chance):
    """The binomial chances of `last` and of at most `last`, which must lie under the mean."""
    with mpmath.workdps(60):
        chance = mpmath.mpf(chance)
        mass = mpmath.binomial(tosses, last) * chance**last * (1 - chance) ** (tosses - last)
        odds = float((1 - chance) / chance)
    counts = last - np.arange(min(last, 10 * math.isqrt(last) + 100))
    return float(mass), float(mass * (1 + np.cumprod(counts / (tosses - counts + 1) * odds).sum()))


@pytest.mark.parametrize(
    ("tosses", "own"), [(1000, None), (10**6, None), (10**10, None), (10**6, 8), (10**9, 1), (10**12, 24)]
)
def test_the_margin_covers_the_errors_of_the_binomial_functions(tosses, own):
    chance = 0.5 if own is None else shuffling._clone_chance(own)
    for deviations in 0.5, 5, 28:
        last = max(int(tosses * chance - deviations * math.sqrt(tosses * chance * (1 - chance))), 0)
        found = stats.binom.pmf(last, tosses, chance), stats.binom.cdf(last, tosses, chance)
        exact = exact_lower_tail(last, tosses, chance)
        assert found == pytest.approx(exact, rel=shuffling._MARGIN / 10, abs=0)


@pytest.mark.parametrize(("own", "records", "delta"), [(0.3, 5, 0.01), (1, 300, 1e-6), (3, 1000, 1e-4)])
def test_shuffled_binary_randomised_response_stays_within_it(own, records, delta):
    yes = np.array([math.exp(own), 1]) / (1 + math.exp(own))
    no, found = yes[::-1], shuffled_epsilon(own, records=records, delta=delta)
    for agreeing in 0, 1, records // 2:
        assert histogram_delta(found, yes, no, [yes] * agreeing + [no] * (records - 1 - agreeing)) <= delta


def test_a_mechanism_whose_other_rows_avoid_the_replaced_rows_outputs_stays_within_it():
    first, second, third = (np.eye(3) * math.expm1(3) + 1) / (math.exp(3) + 2)
    found = shuffled_epsilon(3, records=150, delta=0.01)
    assert histogram_delta(found, first, second, [third] * 149) <= 0.01


@pytest.mark.parametrize(
    "queries",
    [
        [(own, 5000, 1e-6) for own in (5e-324, 1e-9, 0.01, 1, 1.001, 4, 8, 36, 37, 800, sys.float_info.max)],
        [(4, records, 1e-9) for records in (10**400, 10**12, 10**9, 100_001, 100_000, 1000, 2, 1)],
        [(2, 50_000, delta) for delta in (1 - 1e-16, 0.5, 1e-3, 1e-6, 1e-30, 1e-200, 1e-201, 5e-324)],
    ],
    ids=["greater epsilon", "fewer records", "smaller delta"],
)
def test_it_never_falls_as_the_query_gets_harder_nor_exceeds_the_rows_own(queries):
    found = [shuffled_epsilon(own, records=records, delta=delta) for own, records, delta in queries]
    assert found == sorted(found)
    for answer, (own, _, _) in zip(found, queries, strict=True):
        assert type(answer) is float
        assert 0 <= answer <= own
    assert found[-1] == pytest.approx(queries[-1][0])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("epsilon", [0, -1, math.inf, math.nan, "1", None]),
        ("records", [0, -5, 2.5, True, None]),
        ("delta", [0, 1, -0.1, math.nan]),
    ],
)
def test_a_bad_argument_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must"):
            shuffled_epsilon(**{"epsilon": 1, "records": 100, "delta": 1e-6, name: value})


def test_the_manuals_table_is_rounded_up_from_the_code():
    page = (Path(__file__).parents[2] / "docs/methods/accounting.md").read_text(encoding="utf-8")
    table = page.partition("| A row's epsilon |")[2].partition("\n\n")[0]
    headings, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    sizes = [int(heading.removesuffix(" rows").replace(",", "")) for heading in headings]
    assert rows
    for own, *cells in rows:
        for records, cell in zip(sizes, cells, strict=True):
            assert 0 <= float(cell) - shuffled_epsilon(float(own), records=records, delta=1e-6) < 0.001


def test_the_command_gives_the_same_answer_rounded_up(run_command):
    query = ["shuffle", "--epsilon", 8, "--delta", 1e-6, "--records"]
    found = shuffled_epsilon(8, records=100_000, delta=1e-6)
    assert run_command(main, *query, 100_000, "--json").json == {
        "epsilon": found,
        "delta": 1e-6,
        "row_epsilon": 8,
        "records": 100_000,
        "adjacency": "replace_one",
    }
    printed = run_command(main, *query, 100_000).out.partition("give epsilon ")[2].split()[0]
    assert found <= float(printed) < found + 1e-7
    refused = run_command(main, *query, 0)
    assert (refused.status, refused.out, refused.err.count("\n")) == (2, "", 1)
