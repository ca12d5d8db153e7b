"""A black image, which this model turns into NaN, does to each private rule what an empty slot does."""

from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import dp_jax
import tta_jax
from tta_jax._core import per_person_step

IMAGES = np.random.default_rng(0).uniform(0.1, 1, (8, 4, 4, 4)).astype(np.float32)
BLACK = np.where(np.arange(8)[:, None, None, None] == 5, 0, IMAGES)


class Network(nn.Module):
    leak: Callable  # so that the test does not rest on how the compiler batches a convolution

    @nn.compact
    def __call__(self, images):
        images = self.leak(images / images.max(axis=(1, 2, 3), keepdims=True))
        x = nn.Conv(8, (3, 3), feature_group_count=2)(images)
        return nn.Dense(4)(x.mean(axis=(1, 2)))


def published(network, method):
    privacy = dp_jax.Gaussian(clip_norm=0.01, noise_multiplier=1.0, batch_size=16)
    return tta_jax.adapter(
        network.apply, method, optax.sgd(0.1), privacy=privacy, window=2, trainable=lambda _: True
    )


def default(network, records):
    return tta_jax.default_adapter(
        network.apply, epsilon=10.0, delta=1e-6, records=records, classes=4, trainable=lambda _: True
    )


ADAPTERS = {
    "sar": lambda network: published(network, tta_jax.sar()),
    "deyo": lambda network: published(network, tta_jax.deyo(grid=2)),
    "default, short stream": lambda network: default(network, 200),
    "default, few classes": lambda network: default(network, 5000),
}


@pytest.fixture(scope="module")
def network(leak):
    return Network(leak)


@pytest.fixture(scope="module")
def params(network):
    return jax.jit(network.init)(jax.random.key(0), IMAGES)


def assert_same_sum(found, expected):
    found, expected = ravel_pytree(found)[0], ravel_pytree(expected)[0]
    assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.optimised if "few" in name else ()) for name in ADAPTERS]
)
def test_a_black_image_changes_no_other_images_contribution_or_prediction(network, params, name):
    adapter = ADAPTERS[name](network)
    step, start = jax.jit(adapter.step), adapter.init(params)
    expected, logits = step(params, start, IMAGES, np.arange(8) != 5)
    for mask in (np.ones(8, bool), np.arange(8) != 5):
        found, beside_black = step(params, start, BLACK, mask)
        assert_same_sum(found.window.secret_window_sum, expected.window.secret_window_sum)
        np.testing.assert_array_equal(np.delete(beside_black, 5, axis=0), np.delete(logits, 5, axis=0))


def test_a_black_image_changes_no_other_persons_contribution(network, params):
    adapter = default(network, 5000)
    by_person, state = per_person_step.ByPerson(adapter, slots=8, lanes=8), adapter.init(params)
    add, (places,) = jax.jit(by_person.add), per_person_step.chunks([1] * 8, lanes=8)
    expected, _ = add(params, state, by_person.start(state), IMAGES, places, np.arange(8) != 5)
    found, _ = add(params, state, by_person.start(state), BLACK, places, np.ones(8, bool))
    assert_same_sum(found.total, expected.total)


def test_a_persons_lane_does_not_depend_on_how_many_images_the_others_have():
    for counts in ([1] * 7, [9, 1, 1, 5, 1, 2, 1]):
        seen = [
            (slot, lane)
            for places in per_person_step.chunks(counts, 3)
            for lane, slot in enumerate(places.slot)
        ]
        assert sorted(pair for pair in seen if pair[0] >= 0) == [
            (slot, slot % 3) for slot, count in enumerate(counts) for _ in range(count)
        ]
