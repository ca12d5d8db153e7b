import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

from nvdp_jax import NVIB, Posterior, kl_dirichlet, kl_gaussian

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


def start(layer, x):
    return jax.device_get(jax.jit(layer.init_with_output)(jax.random.key(0), x)[0])


def test_identity_start():
    posterior = start(NVIB(dim=4, head_dim=9), X)
    np.testing.assert_allclose(posterior.mean, X, rtol=1e-6)
    np.testing.assert_allclose(np.exp(posterior.log_std), 0.1, rtol=1e-6)
    np.testing.assert_allclose(posterior.log_alpha, (X**2).sum(axis=-1) / 6 - 10, rtol=1e-6)


def test_the_head_dimension_defaults_to_that_of_a_single_head():
    np.testing.assert_allclose(start(NVIB(dim=4), X).log_alpha, (X**2).sum(axis=-1) / 4 - 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "x", "cause"),
    [
        ({"dim": 0}, X, "dim"),
        ({"dim": 2, "head_dim": 0.5}, X, "head_dim"),
        ({"dim": 2, "initial_std": 0}, X, "initial_std"),
        ({"dim": 2}, X[0, 0], "x must have shape"),
    ],
)
def test_a_bad_layer_or_input_is_refused_by_name(options, x, cause):
    with pytest.raises(ValueError, match=cause):
        start(NVIB(**options), x)


def test_a_projection_starts_at_the_chosen_deviation_even_for_large_half_precision_inputs():
    posterior = start(NVIB(dim=2, head_dim=9, initial_std=1.05), (1000 * X).astype(np.float16))
    assert posterior.mean.shape == (2, 3, 2)
    assert 100 < posterior.mean.std() < 10_000
    np.testing.assert_allclose(np.exp(posterior.log_std), 1.05, rtol=1e-6)
    np.testing.assert_array_equal(posterior.log_alpha, np.zeros((2, 3)))


@jax.jit
def losses(posterior, mask):
    return kl_gaussian(posterior, mask), *(
        kl_dirichlet(posterior, mask, prior_per_component=x) for x in (0, 1)
    )


def slots(alpha=(0.5, 0.7), padding=np.nan):
    """Two slots and a third that is to be masked."""
    return Posterior(
        np.array([[0.5, -1], [0, 0.25], [padding] * 2]),
        np.log([[0.8, 1], [1, 0.9], [padding] * 2]),
        np.log([*alpha, padding]),
    )


MASK = np.array([True, True, False])


@pytest.mark.parametrize("padding", [np.nan, 5.0])
def test_reference_values_whatever_a_masked_slot_holds(padding):
    expected = 0.08254525832, 0.1266922248, 0.02573654536
    np.testing.assert_allclose(losses(slots(padding=padding), MASK), expected, rtol=1e-5)


def test_the_losses_agree_with_monte_carlo_estimates_of_their_definitions():
    rng, (mean, log_std, _) = np.random.default_rng(0), slots()
    normal = stats.norm(mean[:2], np.exp(log_std[:2]))
    z = normal.rvs((100_000, 2, 2), rng)
    gaussian = np.mean(normal.logpdf(z) - stats.norm.logpdf(z), axis=(0, 2)) @ [2, 3] / 6
    pi = rng.dirichlet([2] * 3, 100_000).T
    ratios = [stats.dirichlet.logpdf(pi, [2] * 3) - stats.dirichlet.logpdf(pi, [a] * 3) for a in (1 / 3, 1)]
    expected = gaussian, *np.mean(ratios, axis=1) / 3
    np.testing.assert_allclose(losses(slots((2, 3)), MASK), expected, rtol=0.02)


def test_a_pseudo_count_of_zero_masks_a_component():
    posterior = slots()._replace(log_alpha=np.array([np.log(0.5), np.log(0.7), -np.inf]))
    np.testing.assert_array_equal(losses(posterior, np.ones(3, bool)), losses(slots(), MASK))


@pytest.mark.parametrize("loss", [kl_gaussian, kl_dirichlet])
def test_a_bad_posterior_or_mask_is_refused(loss):
    with pytest.raises(ValueError, match=r"mask must have shape \(3,\)"):
        loss(slots(), MASK[:2])
    with pytest.raises(ValueError, match="expected a Posterior"):
        loss(X)


def test_the_priors_pseudo_count_cannot_be_negative():
    with pytest.raises(ValueError, match="prior_per_component"):
        kl_dirichlet(slots(), prior_per_component=-1)


def test_the_prior_alone_costs_nothing():
    np.testing.assert_allclose(losses(slots(), np.zeros(3, bool)), 0, atol=1e-12)


def test_no_mask_keeps_all_and_no_alphas_count_one_each():
    mean = np.array([[[1.0, 3.0], [0.0, 2.0]]])
    np.testing.assert_allclose(jax.jit(kl_gaussian)(Posterior(mean, 0 * mean)), [(5 + 2) / 2 / 3], rtol=1e-6)


@pytest.mark.parametrize("alpha", [1e-3, 30.0, 1e9])
def test_dirichlet_loss_is_accurate_for_any_total(alpha):
    with mpmath.workdps(40):
        total, third = 1 + 2 * mpmath.mpf(alpha), mpmath.mpf(1) / 3
        digammas = (total - 1) * (mpmath.digamma(total / 3) - mpmath.digamma(total))
        exact = (mpmath.loggamma(total) + digammas) / 3 + mpmath.loggamma(third) - mpmath.loggamma(total / 3)
    assert losses(slots((alpha, alpha)), MASK)[1].item() == pytest.approx(float(exact), rel=2e-4)


def test_a_masked_slot_has_no_gradient():
    def total(posterior):
        return kl_gaussian(posterior, MASK) + kl_dirichlet(posterior, MASK)

    gradient = jax.device_get(jax.jit(jax.grad(total))(slots()))
    np.testing.assert_allclose(gradient.mean[0], np.array([0.5, -1]) * 0.5 / 2.2 / 2, rtol=1e-5)
    for field in gradient:
        assert np.isfinite(field).all()
        assert not field[2].any()
