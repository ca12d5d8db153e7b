"""The warning for a model that normalises with its batch's own statistics. Steps are only traced."""

import warnings

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dp_jax
import tta_jax
from tta_jax._core import batch_statistics
from tta_jax._core.per_example_model import PerExampleModel

IMAGES = np.ones((2, 6, 6, 4), np.float32)
PARAMS = {"scale": np.ones(4, np.float32)}
PRIVATE = dp_jax.Gaussian(clip_norm=0.1, noise_multiplier=1.0, batch_size=2, insecure_seed=0)


def tent(apply_fn, privacy=None):
    return tta_jax.adapter(apply_fn, tta_jax.tent(), optax.sgd(0.1), privacy=privacy)


def count_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return sum("use_running_average=True" in str(warning.message) for warning in caught)


def warns(apply_fn, params=PARAMS, images=IMAGES):
    adapter = tent(apply_fn)
    return count_warnings(lambda: jax.eval_shape(adapter.step, params, adapter.init(params), images))


def classifier(normalise):
    return lambda params, images: (normalise(images) * params["scale"]).mean(axis=(1, 2))


def linen(layer):
    def apply(variables, images):
        return layer.apply(variables, images, mutable=["batch_stats"])[0].mean(axis=(1, 2))

    return apply, layer.init(jax.random.key(0), IMAGES)


def linen_batch_norm(training):
    return linen(nn.BatchNorm(use_running_average=not training))


def nnx_batch_norm(training):
    layer = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    if not training:
        layer.eval()
    graph, state = nnx.split(layer)
    return lambda state, images: nnx.merge(graph, state)(images).mean(axis=(1, 2)), state


def haiku_batch_norm(training):
    layer = hk.transform_with_state(lambda x, is_training: hk.BatchNorm(True, True, 0.9)(x, is_training))
    params, state = layer.init(jax.random.key(0), IMAGES, True)
    return lambda params, images: layer.apply(params, state, None, images, training)[0].mean((1, 2)), params


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("build", [linen_batch_norm, nnx_batch_norm, haiku_batch_norm])
def test_batch_norm_warns_only_in_training_mode(build, training):
    assert warns(*build(training)) == training


@pytest.mark.parametrize("layer", [nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(2), nn.InstanceNorm()])
def test_norms_of_one_example_do_not_warn(layer):
    assert not warns(*linen(layer))


BY_HAND = {
    "channels last": lambda x: (x - x.mean((0, 1, 2))) / x.std((0, 1, 2)),
    "batch axis moved": lambda x: jax.nn.standardize(x.T, (1, 2, 3)).T,
    "flattened": lambda x: x - x.reshape(-1, 4).mean(0),
    "inside jit and checkpoint": jax.jit(jax.checkpoint(lambda x: x - x.mean(0))),
    "inside scan": lambda x: jax.lax.scan(lambda x, _: (x - x.mean(0), None), x, length=2)[0],
    "named axis": jax.vmap(lambda x: x - jax.lax.pmean(x.mean((0, 1)), "batch"), axis_name="batch"),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_batch_norm_written_by_hand_warns(name):
    assert warns(classifier(BY_HAND[name])) == 1


def instance_norm_of_an_11_by_11_map(image):
    return jax.nn.standardize(jnp.pad(image, [(0, 5), (0, 5), (0, 0)]), (0, 1))


HARMLESS = {
    "statistics that are thrown away": lambda x: (x, x.mean(0))[0],
    "one example at a time": lambda x: jax.lax.map(instance_norm_of_an_11_by_11_map, x),
    "only a batch of one": lambda x: jax.nn.standardize(x.reshape(1, 6, 6, 4), (0, 1, 2)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_only_resembles_batch_norm_does_not_warn(name):
    assert not warns(classifier(HARMLESS[name]))


def test_other_axes_are_not_mistaken_for_the_batch():
    def standardised_weights(params, x):
        return x @ jax.nn.standardize(params["matrix"], 0) * params["scale"]

    params = PARAMS | {"matrix": np.ones((11 * 13, 4), np.float32)}
    rows = np.ones((2, 11 * 13), np.float32)
    assert not warns(standardised_weights, params, rows)
    assert warns(lambda params, x: standardised_weights(params, x - x.mean(0)), params, rows)


def test_an_adapter_warns_once_and_blames_the_callers_line():
    adapter = tent(classifier(BY_HAND["flattened"]), PRIVATE)
    state = adapter.init(PARAMS)
    with pytest.warns(UserWarning, match="one example at a time") as caught:
        jax.eval_shape(lambda: adapter.step(PARAMS, state, IMAGES))
    assert [warning.filename for warning in caught] == [__file__]
    assert not count_warnings(lambda: jax.eval_shape(adapter.step, PARAMS, state, IMAGES[:1]))


def test_looking_leaves_nothing_in_the_program_or_in_an_nnx_state():
    apply, state = nnx_batch_norm(training=True)
    model = PerExampleModel(apply, state)
    with pytest.warns(UserWarning, match="training mode"):
        program = jax.make_jaxpr(lambda images: batch_statistics.warn_if_used(model, images))(IMAGES)
    assert program.eqns == []
    np.testing.assert_array_equal(state["mean"][...], 0)
