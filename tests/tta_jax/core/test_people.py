"""The person as the unit, for each kind of private rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import dp_jax
import tta_jax
from tta_jax._core import per_person_step

SLOTS, LANES = 32, 8
GAUSSIAN = dp_jax.Gaussian(clip_norm=0.1, noise_multiplier=1.0, batch_size=2 * SLOTS)


def published(method, privacy=GAUSSIAN):
    return lambda tiny: tta_jax.adapter(tiny.apply, method, optax.sgd(0.5), privacy=privacy, window=2)


def default(**options):
    return lambda tiny: tta_jax.default_adapter(tiny.apply, epsilon=10.0, delta=1e-6, classes=4, **options)


ADAPTERS = {
    "eata": published(tta_jax.eata()),
    "sar": published(tta_jax.sar(rho=0.5)),
    "deyo": published(tta_jax.deyo(grid=2)),
    "few classes": default(records=5000),
    "balanced": default(records=5000, balanced=True),
}


@pytest.fixture(autouse=True)
def _spy(monkeypatch):
    """The mechanism keeps what it is asked to noise, and always answers the same."""

    def spy(mechanism):
        def update(clipped, _):
            flat, unravel = ravel_pytree(clipped.total)
            return unravel(0.2 * mechanism.clip_norm * jnp.cos(jnp.arange(flat.size))), clipped.total

        return optax.GradientTransformation(lambda zeros: zeros, update)

    monkeypatch.setattr(dp_jax, "private_mean", spy)


def stepper(adapter, params):
    """A step on a list of people, each an array of images. A person's first pixel of 7 masks that image."""
    by_person = per_person_step.ByPerson(adapter, SLOTS, LANES)
    add, finish = jax.jit(by_person.add), jax.jit(by_person.finish)

    def step(state, people):
        pending, idle = by_person.start(state), np.full((4, 4, 1), 7)
        for places in per_person_step.chunks([len(person) for person in people], LANES):
            lanes = zip(places.slot, places.image, strict=True)
            chunk = np.float32([people[slot][image] if slot >= 0 else idle for slot, image in lanes])
            pending, _ = add(params, state, pending, chunk, places, chunk[:, 0, 0, 0] != 7)
        assert add._cache_size() == 1
        return finish(params, state, pending)

    return step


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)


@pytest.mark.parametrize("name", ADAPTERS)
def test_replacing_a_person_moves_one_noisy_sum_by_two_clip_norms_and_nothing_else(tiny, name):
    adapter = ADAPTERS[name](tiny)
    step, batches = stepper(adapter, tiny.params), adapter.privacy.batch_size // SLOTS
    others = [tiny.images(1 + slot % 3, seed=slot) for slot in range(SLOTS)]
    start = adapter.init(tiny.params)
    for _ in range(2 * batches - 1):  # one update, and all but the last batch of the next
        start = step(start, others)
    one = tiny.images(40, 1, seed=99)
    people = [
        np.full((3, 4, 4, 1), 7),
        *(np.full((5, 4, 4, 1), value) for value in (np.nan, np.inf, 0, 1e30)),
        np.concatenate([one[0], np.full((9, 4, 4, 1), np.nan)]),
        *(np.repeat(image, 1 + 3 * (index % 8), axis=0) for index, image in enumerate(one)),
        tiny.images(70, seed=98),
    ]
    states = [step(start, [*others[:7], person, *others[8:]]) for person in people]

    public = np.array([flat(state.replace(mechanism=None)) for state in states])
    np.testing.assert_array_equal(public, np.broadcast_to(public[0], public.shape))
    assert (flat(states[0].adapted) != flat(start.adapted)).any()
    sums = np.array([flat(state.mechanism) for state in states]) / adapter.privacy.clip_norm
    distances = np.linalg.norm(sums[:, None] - sums, axis=2)
    assert 1 < distances.max() <= 2 + 1e-4
    # A masked person adds nothing, whatever their number of images, and nor does a NaN image.
    assert distances[0].max() <= 1 + 1e-4
    assert max(distances[0, 1], distances[5, 6]) < 1e-4


def test_a_persons_gradients_are_averaged_before_they_are_clipped(tiny):
    def entropy(norm, images):
        log_p = jax.nn.log_softmax(tiny.apply(tiny.params | {"norm": norm}, images))
        return -(jnp.exp(log_p) * log_p).sum(axis=1).mean()

    people = [tiny.images(count, seed=count) for count in (1, 19, 2, 19, 1, 2)]
    means = [flat(jax.jit(jax.grad(entropy))(tiny.params["norm"], person)) for person in people]
    norms = np.linalg.norm(means, axis=1)
    clip_norm = float(norms.min() + norms.max()) / 2
    privacy = dp_jax.Gaussian(clip_norm=clip_norm, noise_multiplier=1.0, batch_size=2 * SLOTS)
    adapter = published(tta_jax.tent(), privacy)(tiny)
    state = stepper(adapter, tiny.params)(adapter.init(tiny.params), people)
    expected = np.minimum(1, clip_norm / norms) @ means
    np.testing.assert_allclose(flat(state.window.secret_window_sum), expected, atol=1e-5)


def test_people_with_one_image_each_give_the_statistics_of_those_images(tiny):
    adapter, images = ADAPTERS["few classes"](tiny), tiny.images(SLOTS)
    grouped = stepper(adapter, tiny.params)(adapter.init(tiny.params), images[:, None])
    plain, _ = jax.jit(adapter.step)(tiny.params, adapter.init(tiny.params), images)
    np.testing.assert_allclose(flat(grouped), flat(plain), atol=1e-6)
