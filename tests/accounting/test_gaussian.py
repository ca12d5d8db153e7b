import math

import mpmath
import numpy as np
import pytest

import accounting
from accounting._epsilon import finite_tail, gaussian_curve

ADJACENCIES = {"replace_one": 2, "add_remove": 1, "zero_out": 1}

# adjacency, noise multiplier, independent uses, delta, epsilon rounded down to 15 digits (from mpmath)
EXACT = [
    ("add_remove", 1.0, 1, 1e-05, 4.37717809568122),
    ("replace_one", 1.0, 1, 1e-05, 9.99725614643430),
    ("add_remove", 0.5, 1, 1e-06, 10.9971512142206),
    ("replace_one", 2.0, 1, 1e-06, 4.88655411746221),
    ("replace_one", 8.0, 1, 1e-06, 1.06070186232827),
    ("replace_one", 0.1, 1, 1e-06, 294.171786257644),
    ("add_remove", 4.0, 100, 1e-05, 13.2067122404519),
    ("replace_one", 50.0, 1000, 1e-08, 7.51808279099722),
    ("add_remove", 0.01, 1, 1e-05, 5425.50984614742),
    ("replace_one", 0.01, 1, 1e-05, 20851.9886797009),
    ("add_remove", 10000.0, 1, 1e-05, 0.0000902370943256350),
    ("add_remove", 10000.0, 1, 0.001, 0),
    ("replace_one", 10000.0, 1, 1e-12, 0.00108521444707170),
    ("add_remove", 1.0, 1, 1e-300, 37.4488479121391),
    ("replace_one", 20.0, 10, 1e-100, 6.71439250888136),
    ("add_remove", 1.0, 10000000, 1e-05, 5013485.76955444),
    ("add_remove", 10000.0, 10000000, 1e-05, 1.19936957375316),
    ("add_remove", 0.3, 1, 0.5, 4.58015396483295),
    ("add_remove", 1.0, 1, 1e-18, 8.99718173366374),
]


def exact_delta(epsilon, mu):
    with mpmath.workdps(60):
        epsilon, mu = mpmath.mpf(epsilon), mpmath.mpf(mu)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


def queries(count=150):
    rng = np.random.default_rng(0)
    corners = [(e, d) for e in (1e-3, 1e3) for d in (1e-30, 1e-5, 0.5)]
    return corners + list(
        zip(10 ** rng.uniform(-3, 3, count), 10 ** rng.uniform(-30, -1, count), strict=True)
    )


@pytest.mark.parametrize(("adjacency", "noise", "uses", "delta", "expected"), EXACT)
def test_matches_exact_values_from_above(adjacency, noise, uses, delta, expected):
    query = {"delta": delta, "adjacency": adjacency, "uses": uses, "independent": True}
    assert expected <= accounting.epsilon(noise, **query) <= expected * (1 + 1e-10)
    if expected:
        assert noise <= accounting.noise_multiplier(expected, **query) <= noise * (1 + 1e-10)


@pytest.mark.parametrize(
    ("epsilon", "delta", "noise"),
    [(1, 1e-6, 8.44935778), (10, 1e-6, 1.08217366), (20, 1e-6, 0.61816936), (1000, 1e-5, 0.049164)],
)
def test_known_noise_multipliers(epsilon, delta, noise):
    assert accounting.noise_multiplier(epsilon, delta=delta) == pytest.approx(noise, abs=5e-7)


def test_both_directions_are_tight_and_never_err_towards_less_noise():
    for epsilon, delta in queries():
        noise = accounting.noise_multiplier(epsilon, delta=delta)
        assert exact_delta(epsilon, 2 / noise) <= delta < exact_delta(epsilon, 2 / noise * (1 + 1e-9))
        back = accounting.epsilon(noise, delta=delta)
        assert exact_delta(back, 2 / noise) <= delta
        assert back <= epsilon


def test_rounding_error_of_the_curve_is_far_inside_the_margin():
    for epsilon, delta in queries():
        mu = gaussian_curve.mu_of(epsilon, delta)
        exact = float(mpmath.log(exact_delta(epsilon, mu)))
        assert gaussian_curve.log_delta(epsilon, mu) == pytest.approx(exact, rel=1e-13)


@pytest.mark.parametrize(("adjacency", "sensitivity"), ADJACENCIES.items())
@pytest.mark.parametrize(("independent", "factor"), [(False, 9), (True, 3)])
def test_repeated_uses_add_linearly_unless_declared_independent(adjacency, sensitivity, independent, factor):
    epsilon = accounting.epsilon(20.0, delta=1e-6, adjacency=adjacency, uses=9, independent=independent)
    assert float(exact_delta(epsilon, sensitivity * factor / 20)) == pytest.approx(1e-6, rel=1e-8)


def test_defaults_are_the_cautious_ones():
    assert accounting.epsilon(4.0, delta=1e-6, uses=2) == accounting.epsilon(
        1.0, delta=1e-6, adjacency="zero_out"
    )


@pytest.mark.parametrize(
    ("noise", "expected"), [(0, math.inf), (1e-200, math.inf), (5e-324, math.inf), (1e300, 0)]
)
def test_extreme_noise(noise, expected):
    assert accounting.epsilon(noise, delta=1e-6) == expected


@pytest.mark.parametrize("epsilon", [1e-300, 1e-9, 1e9, 1e100, 1e300])
def test_extreme_targets_are_answered(epsilon):
    noise = accounting.noise_multiplier(epsilon, delta=1e-6)
    assert accounting.epsilon(noise, delta=1e-6) <= epsilon


@pytest.mark.parametrize("function", [accounting.epsilon, accounting.noise_multiplier])
@pytest.mark.parametrize(
    ("value", "options", "named"),
    [
        (-1.0, {}, "noise_multiplier|epsilon"),
        (math.nan, {}, "finite"),
        (math.inf, {}, "finite"),
        ("1", {}, "finite number"),
        (1.0, {"delta": 0}, "delta"),
        (1.0, {"delta": 1}, "delta"),
        (1.0, {"adjacency": "replace"}, "adjacency"),
        (1.0, {"uses": 0}, "uses"),
        (1.0, {"uses": 1.5}, "uses"),
        (1.0, {"independent": "no"}, "independent"),
    ],
)
def test_bad_arguments_are_named(function, value, options, named):
    with pytest.raises(ValueError, match=named):
        function(value, **{"delta": 1e-6, **options})


@pytest.mark.parametrize("epsilon", [1.0, 10.0, 40.0, 48.0])
def test_delta_pays_for_the_samplers_missing_tail(epsilon):
    mu = finite_tail.mu_of(epsilon, 1e-6)
    beyond_reach = mpmath.ncdf(mu - 11.3)
    assert exact_delta(epsilon, mu) + beyond_reach <= 1e-6
    assert exact_delta(finite_tail.epsilon_of(mu, 1e-6), mu) + beyond_reach <= 1e-6
    assert epsilon * 0.98 < finite_tail.epsilon_of(mu, 1e-6) <= epsilon


def test_a_tail_larger_than_delta_gives_no_guarantee():
    assert finite_tail.epsilon_of(gaussian_curve.mu_of(55.0, 1e-6), 1e-6) == math.inf
    with pytest.raises(ValueError, match="lower epsilon"):
        finite_tail.mu_of(55.0, 1e-6)
    with pytest.raises(ValueError, match="raise delta"):
        finite_tail.mu_of(1.0, 1e-20)
