"""The loss for many classes under much noise, against its formula written out for one small model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special

import dp_jax
import tta_jax
from tta_jax._core import parameters
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import coherent_loss, step_size
from tta_jax._methods import losses


def written_out(norms, params, image, weight):
    """Of three layers, the last alone is late."""
    x = image[..., 0]
    for i, mix in enumerate(params["mix"]):
        scaled = jax.nn.standardize(x @ mix, algorithm="stable") * norms[f"norm{i}"]["scale"]
        x = scaled + norms[f"norm{i}"]["bias"]
    logits = x.ravel() @ params["head"]["kernel"]
    likeness = jnp.log(jnp.sum(scaled.mean(axis=0) ** 2) / scaled.var(axis=0).sum())
    return weight * likeness - jnp.log(jnp.exp(logits - logits.mean()).sum())


def unit(tree):
    flat = ravel_pytree(tree)[0]
    return flat / np.linalg.norm(flat)


def contribution(tokens, image, epsilon, **options):
    adapter = tta_jax.default_adapter(
        tokens.apply, epsilon=epsilon, delta=1e-6, records=128, classes=48, **options
    )
    state, _ = jax.jit(adapter.step)(tokens.params, adapter.init(tokens.params), image[None])
    return adapter, unit(state.window.secret_window_sum)


@pytest.mark.parametrize("epsilon", [0.002, 0.02])
def test_under_much_noise_an_image_gives_the_gradient_of_energy_and_likeness(tokens, epsilon):
    image = tokens.images()
    adapter, found = contribution(tokens, image, epsilon)
    # Two updates with momentum 0.9 weigh their gradients by 1.9 and 1. The correlation of 0.9 undoes that
    # for the noise, which is left as two independent draws.
    noise = adapter.privacy.noise_multiplier / 64 / np.sqrt(1 - 0.9**2) * np.sqrt(2)
    drift = 0.02 / noise * 2.9 / np.sqrt(24)
    norms = {name: value for name, value in tokens.params.items() if name.startswith("norm")}
    expected = jax.grad(written_out)(norms, tokens.params, image, 0.036 / drift)
    np.testing.assert_allclose(found, unit(expected), atol=2e-3)


@pytest.mark.parametrize(("epsilon", "multi_label"), [(10, False), (0.02, True)])
def test_with_little_noise_or_several_labels_it_gives_that_of_entropy(tokens, epsilon, multi_label):
    image = tokens.images()

    def entropy(adapted):
        logits = tokens.apply(parameters.merge(tokens.params, adapted), image[None])[0]
        log_p = jax.nn.log_sigmoid(jnp.r_[logits, -logits]) if multi_label else jax.nn.log_softmax(logits)
        return -jnp.exp(log_p) @ log_p

    expected = jax.grad(entropy)(parameters.select(tokens.params, None))
    _, found = contribution(tokens, image, epsilon, multi_label=multi_label)
    np.testing.assert_allclose(found, unit(expected), atol=1e-4)


def test_the_noise_sets_vit_b_s_rate_at_epsilon_1_and_not_at_10():
    drifts = [
        step_size.Limits.of(
            dp_jax.Gaussian.calibrate(epsilon, delta=1e-6, clip_norm=0.1, batch_size=64, correlation=0.9),
            1024,
        ).drift_allowed_by_noise(38_400)
        for epsilon in (1, 10)
    ]
    assert drifts == [pytest.approx(0.0073, abs=1e-4), None]


def test_a_class_that_is_ruled_out_is_left_out_of_the_energy():
    logits = np.float32([2, -1, 0.5])
    found = jax.grad(coherent_loss.energy)(jnp.append(logits, -jnp.inf))
    np.testing.assert_allclose(found, [*(1 / 3 - special.softmax(logits)), 0], atol=1e-6)


def test_a_blank_image_has_a_gradient(tokens):
    model, adapted = PerExampleModel(tokens.apply, tokens.params), parameters.select(tokens.params, None)
    found, _ = coherent_loss.gradient(model, adapted, np.zeros((4, 4, 1), np.float32), 0.01)
    assert np.isfinite(unit(found)).all()


HIDING = {
    "reads its input": lambda apply: lambda params, x: apply(params, np.asarray(x)),
    "checkpointed": jax.checkpoint,
    "adds a bias to one number": lambda _: lambda params, x: (x.mean() + params["norm0"]["bias"])[None],
}


@pytest.mark.parametrize("name", HIDING)
def test_a_model_that_shows_no_layers_keeps_entropy(tokens, name):
    model, image = PerExampleModel(HIDING[name](tokens.apply), tokens.params), tokens.images()
    adapted = parameters.select(tokens.params, None)
    expected = jax.grad(lambda point: losses.entropy(model.logits(point, image)))(adapted)
    found, _ = coherent_loss.gradient(model, adapted, image, 0.01)
    np.testing.assert_allclose(unit(found), unit(expected), atol=1e-5)
