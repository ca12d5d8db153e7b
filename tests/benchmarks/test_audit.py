"""The audit itself, on the steps of benchmarks/audit.py. Noise is unseeded, as in a real run.

A sound step is wrongly accused with a chance under 1e-3 by construction, and in fact far under it, since
even a million trials reach little more than half of the true epsilon.
"""

import pytest


@pytest.fixture
def audits(benchmark, monkeypatch):
    module = benchmark("audit")
    monkeypatch.setattr(module, "DELTA", 1e-4)
    return module


@pytest.mark.optimised
def test_our_mechanism_stays_under_its_claim_and_half_of_it_is_proved(audits):
    assert 0.5 < audits.of_training(1.0, 1_000_000).epsilon < 1


@pytest.mark.parametrize(
    ("fault", "trials"),
    [
        ("half the noise", 200_000),
        ("no clipping", 4000),
        ("clipping per tensor", 100_000),
        ("one key reused across steps", 4000),
        ("division by the number kept", 4000),
    ],
)
def test_each_planted_fault_is_caught(audits, fault, trials):
    assert audits.of_training(1.0, trials, fault).epsilon > 1


@pytest.mark.optimised
def test_a_nan_that_spoils_the_other_lanes_of_vmap_is_caught(audits):
    found = audits.of_training(1.0, 30_000, "no isolation")
    assert found.epsilon > 1
    assert found.canary == "a NaN among long gradients"


def test_one_norm_over_groups_with_unequal_noise_is_caught(audits):
    found = audits.of_groups(1.0, 8000, one_norm=True)
    assert found.epsilon > 1
    assert found.canary == "a long gradient in one group"


def test_membership_shows_in_plain_tent_and_stays_within_the_bound_in_private_tent(audits):
    assert audits.of_tent(None, 4000).epsilon > 4
    assert 0.5 < audits.of_tent(4.0, 50_000).epsilon < 4
