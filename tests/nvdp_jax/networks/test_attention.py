import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import special

from nvdp_jax import NVIB, DenoisingAttention, Posterior, Sample
from nvdp_jax._networks.denoising_attention import denoising_attention

sampled = jax.jit(denoising_attention)
RNG = np.random.default_rng(0)
QUERIES, Z = RNG.normal(size=(5, 2, 4)), RNG.normal(size=(7, 3, 6))
KEY, VALUE = RNG.normal(size=(2, 6, 2, 4)) / 2


def closed_form(queries, posterior, key_kernel, value_kernel):
    """Attention over the posterior's Gaussian mixture itself, the limit of ever larger samples."""
    scale = np.sqrt(queries.shape[-1])
    mean, variance = (
        posterior.mean[..., None, None, :, :],
        np.exp(2 * posterior.log_std)[..., None, None, :, :],
    )
    u, total = np.einsum("qhe,dhe->qhd", queries, key_kernel)[:, :, None], variance + scale
    scores = posterior.log_alpha[..., None, None, :] - np.sum((u - mean) ** 2 / total + np.log(total), -1) / 2
    denoised = np.sum(special.softmax(scores, -1)[..., None] * (variance * u + scale * mean) / total, -2)
    return np.einsum("...qhd,dhe->...qhe", denoised, value_kernel)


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


def test_a_large_sample_of_a_mixture_gives_the_closed_form():
    rng, mean, log_alpha = np.random.default_rng(1), Z[0] / 2, np.log([0.2, 0.5, 0.3])
    log_std = rng.uniform(-1, -0.3, mean.shape)
    z = (mean + np.exp(log_std) * rng.normal(size=(20_000, 3, 6))).reshape(-1, 6)
    found = sampled(QUERIES, Sample(z, np.tile(log_alpha, 20_000)), KEY, VALUE)
    expected = closed_form(QUERIES, Posterior(mean, log_std, log_alpha), KEY, VALUE)
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_the_layer_after_a_new_nvib_is_flaxs_own_attention():
    @jax.jit
    def both(queries, x):
        posterior, _ = NVIB(dim=6, head_dim=4).init_with_output(jax.random.key(0), x)
        noiseless = Sample(posterior.mean, jax.nn.log_softmax(posterior.log_alpha))
        ours, variables = DenoisingAttention(8, 2).init_with_output(jax.random.key(1), queries, noiseless)
        own = variables["params"]
        params = {
            name: {"kernel": own[f"{name}_kernel"], "bias": np.zeros((2, 4))} for name in ("key", "value")
        }
        params |= {"query": own["query"], "out": own["output"]}
        return ours, nn.MultiHeadDotProductAttention(2).apply({"params": params}, queries, x)

    np.testing.assert_allclose(*both(QUERIES.reshape(5, 8), Z[0]), atol=1e-5)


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


@pytest.mark.parametrize(
    ("heads", "queries", "sample", "cause"),
    [
        (3, QUERIES, Sample(Z), "multiple of heads"),
        (0, QUERIES, Sample(Z), "heads must be a whole number"),
        (1, QUERIES, Posterior(Z, Z), "expected a Sample.*got Posterior"),
        (1, np.ones(8), Sample(Z), "queries must have shape"),
        (1, QUERIES, Sample(np.ones(6)), "z must have shape"),
        (1, QUERIES, Sample(Z, np.zeros(3)), r"log_pi must have shape \(7, 3\)"),
    ],
)
def test_bad_input_is_refused_by_name(heads, queries, sample, cause):
    with pytest.raises(ValueError, match=cause):
        DenoisingAttention(features=8, heads=heads).init(jax.random.key(0), queries, sample)
