"""A user's own loss, in each of the three forms, against gradients derived by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dp_jax
import tta_jax

PARAMS = {"norm": {"scale": np.ones(3, np.float32)}}
INPUTS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
FORMS = {
    "plain": None,
    "clip-only": dp_jax.ClipOnly(clip_norm=2.0, batch_size=8),
    "private": dp_jax.Gaussian(clip_norm=2.0, noise_multiplier=1e-6, batch_size=8),
}


def stepped(loss, privacy):
    adapter = tta_jax.adapter(
        lambda params, x: x * params["norm"]["scale"],
        tta_jax.Method(loss=loss),
        optax.sgd(1.0),
        privacy=privacy,
    )
    state, _ = jax.jit(adapter.step)(PARAMS, adapter.init(PARAMS), INPUTS)
    return adapter.merge(PARAMS, state)["norm"]["scale"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_descends_the_users_loss(form):
    gradients = -(INPUTS**2)
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    assert norms.min() < 2 < norms.max()
    if form != "plain":
        gradients *= np.minimum(1, 2 / norms)
    found = stepped(lambda logits: -jnp.sum(logits**2) / 2, FORMS[form])
    np.testing.assert_allclose(found, 1 - gradients.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("loss", [jnp.square, jnp.argmax, lambda logits: (logits.sum(), logits), "entropy"])
def test_a_loss_that_is_no_function_to_a_float_scalar_is_refused(loss):
    with pytest.raises(ValueError, match="scalar"):
        stepped(loss, FORMS["private"])
