"""A verdict is one Gaussian sum of vectors, each of which depends on its own record alone."""

import itertools
import types

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from tta_jax._commands import judging
from tta_jax._images.image_set import Record
from tta_jax._images.stored import File
from tta_jax._verdict import decision, noisy_sum, statistics, views
from tta_jax.models._classifier import Classifier
from tta_jax.models._preprocessing import Preprocessing

LAYOUT, IMAGES = statistics.Layout(3, multi_label=False), 12


def leaky_model(side, seed, classes=3):
    """Its logits depend on the whole batch, and are NaN if that holds a white image."""

    def apply(weights, images):
        logits = (images - images.mean()).reshape(len(images), -1) @ weights
        return jnp.where((images == 1).all(axis=(1, 2, 3)).any(), jnp.nan, logits)

    weights = np.random.default_rng(seed).normal(size=(side * side, classes)).astype(np.float32)
    network = types.SimpleNamespace(params=weights, input_shape=(side, side, 1), apply=apply)
    recipe = Preprocessing(
        shape=(side, side), channels=1, resize=side, resample=0, rescale=1 / 255, mean=0, std=1
    )
    labels = [*map(str, range(classes))]
    return Classifier(network, preprocessing=recipe, labels=labels, multi_label=False, write=None), weights


MODELS = leaky_model(28, 0), leaky_model(20, 1)  # with different preprocessing


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Makes a record of images, which are numbered or are "white" or "broken"."""
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(IMAGES):
        Image.fromarray(rng.integers(0, 256, (28, 28), np.uint8)).save(folder / f"{index}.png")
    Image.new("L", (28, 28), 255).save(folder / "white.png")
    (folder / "broken.png").write_text("not an image")
    return lambda *names, admitted=True: Record("id", [File(folder, f"{n}.png") for n in names], admitted)


def vectors(records):
    return np.array([*judging.vectors(records, *MODELS, LAYOUT)])


@pytest.mark.parametrize("multi_label", [False, True])
def test_no_predictions_give_a_vector_that_clipping_would_shorten(multi_label):
    answers = np.array([*itertools.product([False, True], repeat=3)]) if multi_label else np.eye(3) > 0
    layout = statistics.Layout(3, multi_label)
    norms = [
        np.linalg.norm(layout.vector([np.reshape(four, (2, 2, 3))]))
        for four in itertools.product(answers, repeat=4)
    ]
    assert 0.99 < max(norms) < 0.999


def test_each_vector_is_clipped_on_its_own_and_one_that_is_not_finite_counts_as_zero():
    rows = np.array([[30.0, 40.0], [0.1, 0.0], [np.nan, 1.0], [np.inf, 0.0]])
    np.testing.assert_allclose(noisy_sum.clipped_total(rows, 2), [0.7, 0.8], rtol=1e-5)


def test_a_record_that_is_unusable_or_large_changes_no_other_vector(record):
    others = [record(index) for index in range(1, IMAGES)]
    usual = vectors([record(0), *others])
    assert len(np.unique(usual, axis=0)) > IMAGES / 2
    for odd in (record("white"), record("broken"), record(0, admitted=False)):
        np.testing.assert_array_equal(vectors([odd, *others]), [np.zeros(LAYOUT.size), *usual[1:]])
    np.testing.assert_array_equal(vectors([record(0, 1), *others])[1:], usual[1:])


def test_a_person_gives_the_mean_of_their_usable_images(record):
    names = 0, "white", 1, "broken", 2
    alone = vectors([record(name) for name in names])
    np.testing.assert_allclose(vectors([record(*names)]), [alone.sum(axis=0) / 3])


def test_the_decision_sees_only_the_sum_of_the_first_records_with_new_noise_of_the_stated_size(
    record, monkeypatch
):
    monkeypatch.setattr(decision, "decide", lambda noisy, **public: (noisy, public))
    records = [record(0), record("broken"), record(1, admitted=False), record(2, 3), record(4)]

    def seen(records, noise, seed=None, models=MODELS):
        options = {"noise_multiplier": noise, "class_shares": None, "insecure_seed": seed}
        return judging.verdict_for(records, *models, **options, most_records=4)

    exact, public = seen(records, 0.0)
    np.testing.assert_allclose(exact, vectors(records[:4]).sum(axis=0), atol=1e-6)
    assert public == seen([record(5)] * 4, 0.0)[1]

    wide = [leaky_model(4, 0, classes=2000)] * 2
    first, second = (seen([record(0, admitted=False)] * 4, 3.0, models=wide)[0] for _ in range(2))
    assert (first.std(), (first - second).std()) == pytest.approx((3, 3 * 2**0.5), rel=0.06)
    assert np.all(seen(records, 1e4)[0][:4] != exact[:4])  # the counts get noise too
    np.testing.assert_array_equal(seen([], 3.0, seed=1)[0], seen([], 3.0, seed=1)[0])


def test_the_second_view_is_the_image_moved_by_whole_pixels():
    image = np.random.default_rng(0).normal(size=(28, 56, 2)).astype(np.float32)
    original, moved = np.asarray(views.both(image, 0))
    np.testing.assert_array_equal(original, image)
    np.testing.assert_array_equal(moved, np.pad(image[1:, 2:], [(0, 1), (0, 2), (0, 0)], "edge"))
    back = np.pad(image[:-1, :-3], [(1, 0), (3, 0), (0, 0)], "edge")
    np.testing.assert_array_equal(views.both(image, 3)[1], back)
