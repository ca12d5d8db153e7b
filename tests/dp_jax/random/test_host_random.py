import collections
import os

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from dp_jax._random.host import HostRandom


def scripted(monkeypatch, *words):
    """A generator whose operating system hands out these 32-bit words."""
    stream = iter(np.array(words, "<u4").tobytes())
    monkeypatch.setattr(os, "urandom", lambda count: bytes(next(stream) for _ in range(count)))
    return HostRandom()


def test_bits_come_from_the_operating_system(monkeypatch):
    assert scripted(monkeypatch, 1, 2, 2**32 - 1).words((3,)).tolist() == [1, 2, 2**32 - 1]


def test_only_a_seed_repeats():
    assert np.array_equal(HostRandom(0).normal((8,)), HostRandom(0).normal((8,)))
    assert not np.array_equal(HostRandom(0).normal((8,)), HostRandom(1).normal((8,)))
    assert not np.array_equal(HostRandom().normal((8,)), HostRandom().normal((8,)))


@pytest.mark.parametrize(
    ("name", "law"),
    [("uniform", stats.uniform), ("normal", stats.norm), ("log_uniform", stats.weibull_max(1))],
)
def test_distribution(name, law):
    draw = getattr(HostRandom(1), name)
    assert stats.kstest(draw((100, 1000)).ravel(), law.cdf).pvalue > 1e-3
    assert draw((0, 3)).shape == (0, 3)
    assert draw(()).shape == ()


def test_uniform_excludes_both_ends(monkeypatch):
    assert scripted(monkeypatch, *[0] * 5).uniform((1,))[0] == 2.0**-161
    assert scripted(monkeypatch, *[2**32 - 1] * 5).uniform((1,))[0] < 1


@pytest.mark.parametrize("zero_words", [0, 1, 3, 6, 40, 5000])
def test_normal_keeps_its_precision_at_any_depth(monkeypatch, zero_words):
    drawn = scripted(monkeypatch, 1, *[0] * zero_words, 1, 2**31, 2**30).normal((1,))[0]
    with mpmath.workdps(40):
        uniform = (1.5 + mpmath.mpf(2) ** -34) * mpmath.mpf(2) ** (-32 * (zero_words + 1))
        exact = mpmath.findroot(lambda x: mpmath.log(2 * mpmath.ncdf(x) / uniform), drawn)
    assert drawn == pytest.approx(float(exact), rel=1e-12)


@pytest.mark.parametrize("alpha", [0.02, 0.35, 1.0, 7.5, 1e6])
def test_gamma_distribution(alpha):
    drawn = HostRandom(2).log_gamma(np.full(50_000, alpha))
    assert stats.kstest(drawn, stats.loggamma(alpha).cdf).pvalue > 1e-3


def test_each_gamma_has_its_own_alpha_and_tiny_ones_do_not_underflow():
    alpha = np.array([1e-15, 1e-3, 0.5, 40.0])
    drawn = HostRandom(3).log_gamma(np.tile(alpha, (20_000, 1)))
    error = (drawn.mean(axis=0) - special.digamma(alpha)) / np.sqrt(special.polygamma(1, alpha) / 20_000)
    assert np.abs(error).max() < 4


@pytest.mark.parametrize("alpha", [0.0, -1.0, np.nan, np.inf])
def test_gamma_refuses_a_bad_alpha(alpha):
    with pytest.raises(ValueError, match="alpha"):
        HostRandom().log_gamma(np.array([1.0, alpha]))


def test_every_order_is_equally_likely():
    random = HostRandom(4)
    counts = collections.Counter(tuple(random.permutation(4)) for _ in range(2400))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3
