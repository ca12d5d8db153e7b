import jax
import numpy as np
import pytest
from scipy import special

from nvdp_jax._networks.denoising_attention import (
    DenoisingAttention,
    closed_form_attention,
    denoising_attention,
)
from nvdp_jax._privacy.posteriors import Posterior, Sample

sampled, closed_form = jax.jit(denoising_attention), jax.jit(closed_form_attention)
RNG = np.random.default_rng(0)
QUERIES, Z = RNG.normal(size=(5, 2, 4)), RNG.normal(size=(7, 3, 6))
KEY, VALUE = RNG.normal(size=(2, 6, 2, 4)) / 2


def test_reference_values():
    query, one = np.full((1, 1, 1), 0.5), np.ones((1, 1, 1))
    z, log_pi = np.array([[0.0], [1], [-2]]), np.log([0.2, 0.5, 0.3])
    assert sampled(query, Sample(z, log_pi), one, one).item() == pytest.approx(0.6575800907, rel=1e-6)
    posterior = Posterior(z, np.log([[1], [0.5], [0.8]]), log_pi)
    assert closed_form(query, posterior, one, one).item() == pytest.approx(0.6319629242, rel=1e-6)


def test_weights_that_cancel_the_norm_term_give_ordinary_attention():
    weights = special.softmax(np.einsum("qhe,dhe,bkd->bqhk", QUERIES, KEY, Z) / 2, axis=-1)
    ordinary = np.einsum("bqhk,bkd,dhe->bqhe", weights, Z, VALUE)
    log_pi = (Z**2).sum(axis=-1) / 4
    np.testing.assert_allclose(sampled(QUERIES, Sample(Z, log_pi), KEY, VALUE), ordinary, atol=1e-5)
    certain = Posterior(Z, np.full_like(Z, -30), log_pi)
    np.testing.assert_allclose(closed_form(QUERIES, certain, KEY, VALUE), ordinary, atol=1e-5)


def test_no_weights_mean_equal_weights():
    equal = sampled(QUERIES, Sample(Z, np.full((7, 3), -np.log(3))), KEY, VALUE)
    np.testing.assert_allclose(sampled(QUERIES, Sample(Z), KEY, VALUE), equal, atol=1e-5)


def test_the_layer_has_no_residual_and_ignores_masked_slots():
    layer, queries = DenoisingAttention(features=8, heads=2), QUERIES.reshape(5, 8)
    z, log_pi = np.stack([Z[0]] * 3), np.array([[0, -np.inf, -np.inf]] * 2 + [[-1.0, -1, -1]])
    z[1, 1:] += 5
    output = np.asarray(jax.jit(layer.init_with_output)(jax.random.key(0), queries, Sample(z, log_pi))[0])
    assert output.shape == (3, 5, 8)
    # With one slot to attend to, a query could show only through a residual.
    np.testing.assert_allclose(output[:2], np.broadcast_to(output[0, 0], (2, 5, 8)), atol=1e-6)
    assert output[2].std(axis=0).max() > 0.01


def test_heads_must_divide_features():
    with pytest.raises(ValueError, match="multiple of heads"):
        DenoisingAttention(features=8, heads=3).init(jax.random.key(0), QUERIES, Sample(Z))
