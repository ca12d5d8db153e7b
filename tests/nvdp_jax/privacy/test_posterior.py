import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from nvdp_jax import Bounds, Posterior, clip_posterior, published_bounds, sample

BOX = Bounds(slots=2, dim=2, mean_norm=0.5, std=(1.0, 1.1), alpha=(0.8, 1.0))
clip = jax.jit(clip_posterior, static_argnums=1)


def posterior(mean, std=((1.0, 1.05), (1.1, 1.0)), alpha=(0.9, 1.0)):
    with np.errstate(divide="ignore"):
        return Posterior(*(jnp.array(field, jnp.float32) for field in (mean, np.log(std), np.log(alpha))))


def test_each_slot_moves_to_the_nearest_point_of_the_box():
    raw = posterior([[3, -4], [0.1, 0.2]], std=[[0, 1.05], [np.inf, 1]], alpha=[0, 5])
    batched = jax.jit(jax.vmap(lambda p: clip_posterior(p, BOX)))(jax.tree.map(lambda x: x[None], raw))
    for clipped in (clip(raw, BOX), jax.tree.map(lambda x: np.asarray(x)[0], batched)):
        np.testing.assert_allclose(clipped.mean, [[0.3, -0.4], [0.1, 0.2]], rtol=1e-6)
        np.testing.assert_allclose(np.exp(clipped.log_std), [[1, 1.05], [1.1, 1]], rtol=1e-6)
        np.testing.assert_allclose(np.exp(clipped.log_alpha), [0.8, 1], rtol=1e-6)


@pytest.mark.parametrize("size", [0.36, 1e20, 3e38])
def test_a_long_mean_keeps_its_direction(size):
    clipped = clip(posterior([[size, -size], [1e-30, 0]]), BOX)
    np.testing.assert_allclose(clipped.mean, [[0.125**0.5, -(0.125**0.5)], [1e-30, 0]], rtol=1e-6)


def test_half_precision_is_widened():
    clipped = clip(jax.tree.map(lambda x: x.astype(jnp.float16), posterior([[60000, 0], [0, 0]])), BOX)
    assert clipped.mean.dtype == jnp.float32
    np.testing.assert_allclose(clipped.mean[0], [0.5, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "broken",
    [
        posterior([[np.nan, 0.1], [0.1, 0.2]]),
        posterior([[-np.inf, 0.1], [0.1, 0.2]]),
        posterior([[0.3, 0.1], [0.1, 0.2]], std=[[np.nan, 1.05], [1.1, 1]]),
        posterior([[0.3, 0.1], [0.1, 0.2]], alpha=[np.nan, 1]),
    ],
)
def test_an_unusable_slot_becomes_a_fixed_point(broken):
    clipped = clip(broken, BOX)
    np.testing.assert_allclose(clipped.mean, [[0, 0], [0.1, 0.2]])
    np.testing.assert_allclose(np.exp(clipped.log_std), [[1, 1], [1.1, 1]], rtol=1e-6)
    np.testing.assert_allclose(clipped.log_alpha, [0, 0])


def test_clipping_gradient():
    gradient = jax.jit(jax.grad(lambda p: clip_posterior(p, BOX).mean[:, 0].sum()))
    # Outside the ball the Jacobian is (C / |m|) (I - m m' / |m|^2).
    np.testing.assert_allclose(
        gradient(posterior([[3, 4], [0, 0]])).mean, [[0.064, -0.048], [1, 0]], rtol=1e-5
    )
    np.testing.assert_allclose(gradient(posterior([[np.nan, 4], [1e-30, 0]])).mean, [[0, 0], [1, 0]])


def test_published_rules_have_a_floor_and_no_ceiling():
    bounds = published_bounds(slots=2, dim=2, mean_norm=0, alpha_max=0.7)
    clipped = clip(posterior([[3, 4], [0, 0]], std=[[0.1, 50], [1, 1]], alpha=[1e-20, 1]), bounds)
    assert not np.any(clipped.mean)
    np.testing.assert_allclose(np.exp(clipped.log_std)[0], [0.3015113, 50], rtol=1e-6)
    np.testing.assert_allclose(np.exp(clipped.log_alpha), [1e-20, 0.7], rtol=1e-5)


def test_a_box_without_alpha_drops_the_weights():
    assert clip(posterior([[3, 4], [0, 0]]), Bounds(slots=2, dim=2, mean_norm=1)).log_alpha is None


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(3, 2), (3, 2), (3,)], "slots=3"),
        ([(2, 5), (2, 5), (2,)], "dim=5"),
        ([(2, 2), (2, 1), (2,)], "log_std"),
        ([(2, 2), (2, 2), (1,)], "log_alpha"),
        ([(2, 2), (2, 2)], "log_alpha is None"),
        ([(2,), (2,)], "mean"),
    ],
)
def test_wrong_shapes_are_refused(shapes, cause):
    with pytest.raises(ValueError, match=cause):
        clip(Posterior(*map(np.zeros, shapes)), BOX)


@jax.jit
def draws_and_gradient(p):
    """4,000 samples, and the gradient of the mean of |z|^2 + ln pi_0."""

    def objective(p):
        drawn = jax.vmap(sample, in_axes=(0, None))(jax.random.split(jax.random.key(0), 4000), p)
        return jnp.sum(drawn.z**2) / 4000 + drawn.log_pi[:, 0].mean(), drawn

    gradient, drawn = jax.grad(objective, has_aux=True)(p)
    return drawn, gradient


@pytest.mark.parametrize("alpha", [(0.5, 0.7), (2e4, 5e4), (3, 2e4)])
def test_samples_follow_the_posterior(alpha):
    mean, std = np.array([[0.5, -1], [0, 0]]), np.array([[0.8, 1], [2, 0.1]])
    drawn, gradient = jax.device_get(draws_and_gradient(posterior(mean, std, alpha)))
    assert stats.kstest(((drawn.z - mean) / std).ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(np.exp(drawn.log_pi[:, 0]), stats.beta(*alpha).cdf).pvalue > 1e-3
    np.testing.assert_allclose(gradient.mean, 2 * mean, atol=0.25)
    np.testing.assert_allclose(gradient.log_std, 2 * std**2, rtol=0.1)


@pytest.mark.parametrize("alpha", [(0.5, 0.7), (1e-4, 1), (1e12, 3e12)])
def test_weight_gradient_is_unbiased(alpha):
    _, gradient = draws_and_gradient(posterior(np.zeros((2, 2)), alpha=alpha))
    # E[ln pi_0] = digamma(alpha_0) - digamma(A).
    exact = alpha * (special.polygamma(1, alpha) * [1, 0] - special.polygamma(1, sum(alpha)))
    np.testing.assert_allclose(gradient.log_alpha, exact, rtol=0.1)


@pytest.mark.parametrize("alpha", [(1, 0), (1e-40, 1e-40)])
def test_masked_and_vanishing_slots_stay_finite(alpha):
    drawn, gradient = jax.device_get(draws_and_gradient(posterior(np.zeros((2, 2)), alpha=alpha)))
    np.testing.assert_allclose(np.exp(drawn.log_pi).sum(axis=-1), 1, rtol=1e-6)
    assert np.all(np.isneginf(drawn.log_pi) == (np.array(alpha) == 0))
    assert all(np.isfinite(field).all() for field in gradient)


def test_no_alphas_give_no_weights():
    assert (
        jax.eval_shape(sample, jax.random.key(0), Posterior(np.zeros((2, 2)), np.zeros((2, 2)))).log_pi
        is None
    )
