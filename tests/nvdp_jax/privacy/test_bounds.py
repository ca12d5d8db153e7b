import dataclasses
import math

import numpy as np
import pytest

from nvdp_jax import Bounds, Cap, published_bounds

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("slots", value) for value in (0, 1.5, True)],
        ("dim", 0),
        *[("mean_norm", value) for value in (-1, math.nan, math.inf, "1", np.ones(1))],
        *[("std", value) for value in (1.0, None, (0, 1), (2, 1), (1, math.nan), (math.inf,) * 2, (1, 2, 3))],
        *[("alpha", value) for value in (0.5, (-1, 1), (0, 0), (1, 0.5), (1, math.inf), (1, 1e7))],
    ],
)
def test_a_bad_box_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        Bounds(**{"slots": 2, "dim": 3, "mean_norm": 1.0, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("slots", 0), ("dim", 1), *[("epsilon", v) for v in (0, -1, math.nan, math.inf, 1001)]],
)
def test_a_bad_cap_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        Cap(**{"slots": 2, "dim": 3, "epsilon": 1.0, name: value})


def test_limits_cannot_change_after_they_are_checked():
    std = [1, 2]
    bounds = Bounds(slots=np.int64(2), dim=3, mean_norm=1, std=std)
    std[0] = 1e-3
    assert {bounds} == {Bounds(slots=2, dim=3, mean_norm=1.0, std=(1.0, 2.0))}
    for limits in (bounds, Cap(slots=2, dim=3, epsilon=1000)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            limits.slots = 1


def test_published_rules():
    bounds = published_bounds(slots=128, dim=768, mean_norm=3, alpha_max=0.7)
    assert bounds.std == (pytest.approx(0.3015113446, rel=1e-9), math.inf)
    assert (bounds.mean_norm, bounds.alpha) == (3, (0, 0.7))
    with pytest.raises(ValueError, match="order"):
        published_bounds(slots=1, dim=1, mean_norm=3, alpha_max=0.7, order=1)
