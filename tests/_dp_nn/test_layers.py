"""The fast forms of the layers compute what the library's do."""

import jax
import numpy as np

from _dp_nn import layers


def test_masked_attention_matches_the_library_and_is_finite_without_keys(monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(3, 3, 5, 2, 4)).astype(np.float32)
    mask = np.arange(5) < np.array([[5], [2], [0]])

    def attend():  # a new function each time, so that it is traced for the current backend
        return np.asarray(jax.jit(lambda *qkv: layers.attention(*qkv, mask=mask))(*inputs))

    ours = attend()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    library = attend()
    np.testing.assert_allclose(ours[:2], library[:2], atol=1e-6)
    assert np.isfinite([ours, library]).all()


def test_gelu_and_its_slope_match_the_library():
    x = np.linspace(-8, 8, 101, dtype=np.float32)
    ours, exact = (
        jax.jit(jax.vmap(jax.value_and_grad(gelu)))(x)
        for gelu in (layers.gelu, lambda x: jax.nn.gelu(x, approximate=False))
    )
    np.testing.assert_allclose(ours, exact, atol=2e-6)
