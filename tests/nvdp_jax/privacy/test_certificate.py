import dataclasses
import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from scipy import optimize

from nvdp_jax import Bounds, Cap, Posterior, calibrate_bounds, certified_epsilon, published_bounds
from nvdp_jax._divergences import pairwise
from nvdp_jax._privacy import box_certificate
from nvdp_jax._privacy.box import clip_with

DELTA = 1e-5
BOX = Bounds(slots=4, dim=8, mean_norm=0.5, std=(1, 1.1), alpha=(0.8, 1))


def renyi_bound(bounds, order):
    return box_certificate.renyi_bound(bounds, np.array([order - 1.0])).item()


def epsilon_at(bounds, order):
    return box_certificate.epsilon_at(bounds, np.array([order - 1.0]), delta=DELTA).item()


def test_reference_box():
    assert renyi_bound(BOX, 1.1) == pytest.approx(2.775451476, rel=1e-9)
    assert renyi_bound(BOX, 2) == pytest.approx(6.161380727, rel=1e-9)
    assert epsilon_at(BOX, 2) == pytest.approx(16.28801183, rel=1e-9)
    assert epsilon_at(BOX, 2.37596) == pytest.approx(15.26675919, rel=1e-9)
    assert certified_epsilon(BOX, delta=DELTA) == pytest.approx(15.26675919, rel=1e-9)


def test_reference_inverse():
    best = calibrate_bounds(16, delta=DELTA, slots=4, dim=8, std=BOX.std, alpha=BOX.alpha)
    assert best.mean_norm == pytest.approx(0.5271333310, rel=1e-9)
    at_order_two = dataclasses.replace(BOX, mean_norm=0.4855712263)
    assert epsilon_at(at_order_two, 2) == pytest.approx(16, rel=1e-9)


def test_reference_gaussian_mechanism():
    assert certified_epsilon(Bounds(slots=1, dim=8, mean_norm=0.5), delta=DELTA) == pytest.approx(
        4.377178096, rel=1e-9
    )
    bounds = calibrate_bounds(8, delta=DELTA, slots=4, dim=3, std=(3, 3))
    assert 2 * bounds.mean_norm * 2 / 3 == pytest.approx(1.666030598, rel=1e-9)


def test_reference_dirichlet_term():
    bounds = Bounds(slots=2, dim=1, mean_norm=0, alpha=(0.5, 1))
    assert renyi_bound(bounds, 1.1) == pytest.approx(2 * 0.4748566826, rel=1e-9)


@pytest.mark.parametrize(
    ("slots", "dim", "mean_norm", "std", "alpha", "bound", "converted", "certified"),
    [
        (128, 768, 3, (0.3015, math.inf), (0, 0.7), math.inf, math.inf, math.inf),
        (128, 768, 3, (0.5, 1), (0.35, 0.7), 1.217e5, 92046, 92046),
        (128, 768, 3, (1, 1), (1, 1), 2534, 2626, 2592.5),
        (128, 768, 0, (1, 1.1), (1, 1), 1062, 1174, 1174),
        (8, 32, 0.5, (1, 1.1), (0.8, 1), 7.626, 26.75, 26.75),
        (4, 8, 0.5, (1, 1.1), (0.8, 1), 2.775, 15.27, 15.27),
        (4, 8, 0.5, (1, 1), (1, 1), 2.2, 10.725, 9.997),
        (1, 8, 0.5, (1, 1.1), None, 0.648, 7.665, 7.665),
        (1, 8, 0.5, (1, 1), None, 0.55, 4.728, 4.377),
    ],
)
def test_table_of_boxes(slots, dim, mean_norm, std, alpha, bound, converted, certified):
    bounds = Bounds(slots=slots, dim=dim, mean_norm=mean_norm, std=std, alpha=alpha)
    assert renyi_bound(bounds, 1.1) == pytest.approx(bound, rel=5e-4)
    assert box_certificate.best_epsilon(bounds, delta=DELTA) == pytest.approx(converted, rel=4e-4)
    assert certified_epsilon(bounds, delta=DELTA) == pytest.approx(certified, rel=4e-4)


def exact_bound(bounds, order):
    order, low, high = map(mpmath.mpf, (order, *bounds.std))
    a, b = map(mpmath.mpf, bounds.alpha)
    variance, count = order * low**2 - (order - 1) * high**2, order * a - (order - 1) * b
    if variance <= 0 or count <= 0:
        return mpmath.inf
    g = -mpmath.log(high / low) - mpmath.log(variance / low**2) / (2 * (order - 1))
    h = (mpmath.loggamma(count) - order * mpmath.loggamma(a)) / (order - 1) + mpmath.loggamma(b)
    return bounds.slots * (2 * order * mpmath.mpf(bounds.mean_norm) ** 2 / variance + bounds.dim * g + h)


def test_the_bound_rounds_up_for_narrow_ranges_and_next_to_its_pole():
    rng = np.random.default_rng(0)
    for _ in range(400):
        std, alpha = 10 ** rng.uniform(-3, 3), rng.choice([1.0, 2.0, 10 ** rng.uniform(-8, 5)])
        wider_std, wider_alpha = 1 + 10 ** rng.uniform(-10, 0.9, 2)
        bounds = Bounds(
            slots=3,
            dim=50,
            mean_norm=std * rng.choice([0, 1e-3, 2]),
            std=(std, std * wider_std),
            alpha=(alpha, alpha * wider_alpha),
        )
        gap = 10 ** rng.uniform(-12, -1)
        order = 1 + rng.choice([1 - gap, 1 + gap, gap**0.5]) / (max(wider_std**2, wider_alpha) - 1)
        with mpmath.workdps(60):
            assert renyi_bound(bounds, order) >= exact_bound(bounds, order)


def divergences(box, order, p, q):
    """Exact, between all of two sets of points of the cube [-1, 1]^(K (2 d + 1)), which covers the box."""

    def in_box(points):
        mean, std, alpha = np.split(points.reshape(len(points), box.slots, -1), [box.dim, -1], axis=-1)
        log_std = np.interp(std, (-1, 1), np.log(box.std))
        log_alpha = np.interp(alpha[..., 0], (-1, 1), np.log(box.alpha or (1, 1)))
        clipped = clip_with(np, Posterior(box.mean_norm * mean, log_std, log_alpha), box)
        return [field.reshape(len(points), -1) for field in clipped if field is not None]

    p, q = in_box(p), in_box(q)
    total = pairwise.gaussian(*p[:2], *q[:2], order - 1).exact()
    return total + pairwise.dirichlet(p[2], q[2], order - 1).exact() if box.alpha else total


def greatest_at_corners(box, order, rng):
    corners = np.array(list(itertools.product([-1.0, 1.0], repeat=2 * box.dim + 1)))
    # Each corner of a slot in all slots at once, then mixtures.
    points = np.concatenate(
        [np.tile(corners, box.slots), rng.choice([-1, 1], (32, box.slots * len(corners.T)))]
    )
    return divergences(box, order, points, points).max()


def greatest_by_ascent(box, order, rng):
    size = box.slots * (2 * box.dim + 1)

    def loss(pair):
        # Steps point inwards, since outside the cube nothing changes.
        steps = np.where(pair > 0, -1e-6, 1e-6).reshape(2, size)
        p, q = (x + np.vstack([0 * x, np.diag(h)]) for x, h in zip(pair.reshape(2, size), steps, strict=True))
        values = np.array([divergences(box, order, p, q[:1])[:, 0], divergences(box, order, p[:1], q)[0]])
        return -values[0, 0], -((values[:, 1:] - values[:, :1]) / steps).ravel()

    # D is 0 where p = q, so an ascent keeps each coordinate's sign of p - q. Starts differ in those signs.
    signs = np.tile([1] * 2 * box.dim + [-1], box.slots), rng.choice([-1, 1], size)
    starts = (np.concatenate([sign, -sign]) * rng.uniform(0.1, 0.5, 2 * size) for sign in signs)
    options = {"jac": True, "bounds": [(-1, 1)] * 2 * size, "options": {"maxiter": 15}}
    return max(-optimize.minimize(loss, start, **options).fun for start in starts)


@pytest.mark.parametrize("search", [greatest_at_corners, greatest_by_ascent])
@pytest.mark.parametrize("slots", [1, 2, 3, 6])
@pytest.mark.parametrize("kind", ["gaussian", "nvib without weights", "nvib"])
def test_a_search_of_the_box_nears_the_bound_and_never_passes_it(kind, slots, search):
    rng = np.random.default_rng([slots, len(kind)])
    std, alpha = 10 ** rng.uniform(-1, 1, 2)
    wider_std, wider_alpha = rng.uniform(1.05, 2, 2)
    box = Bounds(
        slots=slots,
        dim=2,
        mean_norm=std * rng.uniform(0.2, 1),
        std=(std, std if kind == "gaussian" else std * wider_std),
        alpha=(alpha, alpha * wider_alpha) if kind == "nvib" else None,
    )
    order = 1 + rng.uniform(0.05, 0.95) / (max(wider_std**2, wider_alpha) - 1)
    # The Gaussian part is attained, so a bound that is 0.1% too low there fails.
    attained = renyi_bound(dataclasses.replace(box, alpha=None), order)
    assert 0.999 * attained < search(box, order, rng) <= renyi_bound(box, order) * (1 + 1e-12)


@pytest.mark.parametrize("search", [greatest_at_corners, greatest_by_ascent])
@pytest.mark.parametrize(
    ("slots", "low", "reached"), [(2, 0.05, 0.5), (3, 2, 0.3), (6, 0.5, 0.7), (40, 0.01, 0.97)]
)
def test_a_search_of_the_weights_alone(slots, low, reached, search):
    """The bound leaves out the totals' term, so it is nearly attained only by many small pseudo-counts."""
    box = Bounds(slots=slots, dim=1, mean_norm=0, alpha=(low, 1.8 * low))
    assert reached < search(box, 2, np.random.default_rng(slots)) / renyi_bound(box, 2) <= 1


@pytest.mark.parametrize("mean_norm", [1e-3, 0.5, 6, 500])
def test_a_fixed_box_meets_its_delta_exactly(mean_norm):
    epsilon = certified_epsilon(
        Bounds(slots=3, dim=2, mean_norm=mean_norm, std=(2, 2)), delta=DELTA, releases=3
    )
    with mpmath.workdps(60):
        eta = 3 * mpmath.mpf(mean_norm)
        delta = mpmath.ncdf(eta / 2 - epsilon / eta) - mpmath.exp(epsilon) * mpmath.ncdf(
            -eta / 2 - epsilon / eta
        )
        assert DELTA * (1 - 1e-6) < delta <= DELTA


def test_repeated_releases_cost_as_much_as_more_slots():
    assert certified_epsilon(BOX, delta=DELTA, releases=3) == pytest.approx(
        certified_epsilon(dataclasses.replace(BOX, slots=12), delta=DELTA), rel=1e-12
    )


def test_a_cap_is_pure_and_its_releases_add_upwards():
    cap = Cap(slots=4, dim=8, epsilon=0.7)
    assert certified_epsilon(cap, delta=0) == certified_epsilon(cap, delta=0.1) == 0.7
    for releases in range(2, 12):
        excess = Fraction(certified_epsilon(cap, delta=0, releases=releases)) - releases * Fraction(0.7)
        assert 0 <= excess < 1e-14


def test_open_ranges_certify_nothing():
    for bounds in (
        published_bounds(slots=1, dim=1, mean_norm=0.1, alpha_max=1, alpha_min=1),
        dataclasses.replace(BOX, std=(1, 1), alpha=(0, 1)),
    ):
        assert certified_epsilon(bounds, delta=0.5) == math.inf


def test_weights_cost_something_from_two_slots_on():
    def cost(slots, alpha):
        return certified_epsilon(Bounds(slots=slots, dim=2, mean_norm=0.5, alpha=alpha), delta=DELTA)

    assert cost(1, (0, 1)) == cost(1, None)
    assert cost(2, (0.5, 1)) > cost(2, (1, 1)) == cost(2, None)


@pytest.mark.parametrize(
    ("epsilon", "ranges"),
    [(1e-3, {}), (1e4, {}), (2, {"std": (2, 2.02)}), (5, {"alpha": (0.9, 1)}), (300, {"std": (0.1, 0.3)})],
)
def test_calibration_is_safe_and_tight(epsilon, ranges):
    bounds = calibrate_bounds(epsilon, delta=DELTA, slots=2, dim=4, **ranges)
    assert epsilon * (1 - 1e-9) < certified_epsilon(bounds, delta=DELTA) <= epsilon


@pytest.mark.parametrize("ranges", [{"std": (1, 2)}, {"std": (1, math.inf)}, {"alpha": (0, 1)}])
def test_an_unreachable_target_is_refused(ranges):
    with pytest.raises(ValueError, match="out of reach"):
        calibrate_bounds(8, delta=DELTA, slots=4, dim=8, **ranges)


@pytest.mark.parametrize("limits", [BOX, Cap(slots=1, dim=2, epsilon=1)])
@pytest.mark.parametrize(
    ("name", "value"),
    [("delta", -1e-5), ("delta", 1), ("delta", math.nan), ("releases", 0), ("releases", 1.5)],
)
def test_bad_arguments(limits, name, value):
    with pytest.raises(ValueError, match=name):
        certified_epsilon(limits, **{"delta": DELTA, name: value})


def test_a_box_needs_a_positive_delta():
    with pytest.raises(ValueError, match="delta"):
        certified_epsilon(BOX, delta=0)
