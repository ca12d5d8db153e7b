"""A black image, which this model turns into NaN, does to each private rule what an empty slot does."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import dp_jax
import tta_jax
from tta_jax._core import per_person_step

pytestmark = pytest.mark.optimised

IMAGES = np.random.default_rng(0).uniform(0.1, 1, (8, 4, 4, 4)).astype(np.float32)
BLACK = np.where(np.arange(8)[:, None, None, None] == 5, 0, IMAGES)


class Network(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(8, (3, 3), feature_group_count=2)(images / images.max(axis=(1, 2, 3), keepdims=True))
        return nn.Dense(4)(x.mean(axis=(1, 2)))


def published(method):
    privacy = dp_jax.Gaussian(clip_norm=0.01, noise_multiplier=1.0, batch_size=16)
    return tta_jax.adapter(
        Network().apply, method, optax.sgd(0.1), privacy=privacy, window=2, trainable=lambda _: True
    )


def default(records):
    return tta_jax.default_adapter(
        Network().apply, epsilon=10.0, delta=1e-6, records=records, classes=4, trainable=lambda _: True
    )


ADAPTERS = {
    "sar": lambda: published(tta_jax.sar()),
    "deyo": lambda: published(tta_jax.deyo(grid=2)),
    "default, short stream": lambda: default(200),
    "default, few classes": lambda: default(5000),
}


@pytest.fixture(scope="module")
def params():
    return jax.jit(Network().init)(jax.random.key(0), IMAGES)


def assert_same_sum(found, expected):
    found, expected = ravel_pytree(found)[0], ravel_pytree(expected)[0]
    assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_black_image_changes_no_other_images_contribution_or_prediction(params, name):
    adapter = ADAPTERS[name]()
    step, start = jax.jit(adapter.step), adapter.init(params)
    expected, logits = step(params, start, IMAGES, np.arange(8) != 5)
    for mask in (np.ones(8, bool), np.arange(8) != 5):
        found, beside_black = step(params, start, BLACK, mask)
        assert_same_sum(found.window.secret_window_sum, expected.window.secret_window_sum)
        np.testing.assert_array_equal(np.delete(beside_black, 5, axis=0), np.delete(logits, 5, axis=0))


def test_a_black_image_changes_no_other_persons_contribution(params):
    adapter = default(5000)
    by_person, state = per_person_step.ByPerson(adapter, slots=8, lanes=8), adapter.init(params)
    add, (places,) = jax.jit(by_person.add), per_person_step.chunks([1] * 8, lanes=8)
    expected, _ = add(params, state, by_person.start(state), IMAGES, places, np.arange(8) != 5)
    found, _ = add(params, state, by_person.start(state), BLACK, places, np.ones(8, bool))
    assert_same_sum(found.total, expected.total)
