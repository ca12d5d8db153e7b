import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import accounting
from dp_jax import ClipOnly, Gaussian

SIZES = {"clip_norm": 0.5, "batch_size": 8}


@pytest.mark.parametrize(
    "query", [{}, {"adjacency": "zero_out"}, {"uses": 4}, {"uses": 4, "independent": True}]
)
@pytest.mark.parametrize("target", [0.01, 1.0, 10.0])
def test_calibration_meets_the_target_from_below(target, query):
    mechanism = Gaussian.calibrate(target, delta=1e-6, **SIZES, **query)
    ideal = accounting.noise_multiplier(target, delta=1e-6, **query)
    assert ideal <= mechanism.noise_multiplier <= ideal * (1 + 1e-8)
    assert target * (1 - 1e-8) <= mechanism.epsilon(delta=1e-6, **query) <= target


def test_correlated_uses_are_never_independent():
    query = {"delta": 1e-6, "uses": 15}
    mechanism = Gaussian.calibrate(3.0, correlation=0.9, independent=True, **SIZES, **query)
    assert mechanism.noise_multiplier == pytest.approx(accounting.noise_multiplier(3.0, **query))
    assert mechanism.epsilon(independent=True, **query) == mechanism.epsilon(**query)


@pytest.mark.parametrize("correlation", [0.5, 0.9, 0.99])
def test_correlation_leaves_one_use_at_the_same_sensitivity(correlation):
    mixing = (np.eye(300) - correlation * np.eye(300, k=-1)) / math.sqrt(1 - correlation**2)
    worst_shift = np.linalg.norm(scipy.linalg.inv(mixing), axis=0).max()
    reported = Gaussian(noise_multiplier=2.0, correlation=correlation, **SIZES).epsilon(delta=1e-6)
    assert reported * 0.99 < accounting.epsilon(2.0 / worst_shift, delta=1e-6) <= reported


@pytest.mark.parametrize(
    "options",
    [{"noise_multiplier": 2.0, "insecure_seed": 0}, {"noise_multiplier": 0}, {"noise_multiplier": 0.25}],
)
def test_seeded_absent_or_too_short_tailed_noise_has_no_guarantee(options):
    assert Gaussian(**SIZES, **options).epsilon(delta=1e-6) == math.inf


def test_a_target_beyond_the_noises_tails_is_refused():
    with pytest.raises(ValueError, match="longer tails"):
        Gaussian.calibrate(60.0, delta=1e-6, **SIZES)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("clip_norm", 0),
        ("clip_norm", math.inf),
        ("clip_norm", 1e-30),
        ("clip_norm", jnp.float32(1)),
        ("noise_multiplier", -1),
        ("noise_multiplier", math.nan),
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("correlation", 1),
        ("correlation", -0.1),
        ("insecure_seed", -1),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Gaussian(**{"noise_multiplier": 1.0, **SIZES, name: value})


def test_settings_cannot_change_after_accounting():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ClipOnly(**SIZES).clip_norm = 2.0
