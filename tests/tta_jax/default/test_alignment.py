"""The default with reference images, on a shift whose exact cure is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dp_jax
import tta_jax
from dp_jax._shared import deviation_of_sum
from tta_jax._default.alignment import steps
from tta_jax._default.alignment.reference_images import ReferenceImages

# Four classes of eight positions in four channels, and their Bayes classifier.
MEANS, EVEN = np.eye(4, dtype=np.float32), (0.25,) * 4
GAIN, OFFSET = np.float32([0.6, 1, 1.5, 1]), np.float32([0.6, -0.5, 0, 0.3])
PARAMS = {"norm": {"scale": jnp.ones(4), "bias": jnp.zeros(4)}, "head": {"kernel": 8 * MEANS}}


def apply(params, x):
    return (x * params["norm"]["scale"] + params["norm"]["bias"]).mean(axis=1) @ params["head"]["kernel"]


def sample(shape, prior=EVEN, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, shape, p=prior)
    return MEANS[labels][..., None, :] + rng.normal(size=(*shape, 8, 4)).astype(np.float32), labels


def build(epsilon=10.0, apply_fn=apply, **options):
    usual = {"records": 6400, "classes": 4, "reference": sample((512,), seed=1)[0], "insecure_seed": 0}
    return tta_jax.default_adapter(apply_fn, epsilon=epsilon, delta=1e-6, **usual | options)


@functools.cache
def compiled(epsilon, classes=4):
    adapter = build(epsilon, classes=classes)
    scan = jax.jit(lambda p, state, xs: jax.lax.scan(functools.partial(adapter.step, p), state, xs))
    return adapter, lambda stream, params=PARAMS: scan(params, adapter.init(params), stream)


def accuracy(logits, labels):
    return np.mean(logits.argmax(-1)[50:] == labels[50:])


@pytest.mark.parametrize("epsilon", [1.0, 10.0])
def test_it_undoes_a_shift_and_leaves_a_clean_stream_alone(epsilon):
    (_, run), (clean, labels) = compiled(epsilon), sample((100, 64))
    best = accuracy(clean.mean(axis=2), labels)
    assert accuracy(run(clean)[1], labels) > best - 0.01
    assert accuracy(run(clean * GAIN + OFFSET)[1], labels) > best - 0.03


def test_comparing_within_classes_spares_a_stream_of_uneven_classes_most_of_the_harm():
    """Some harm remains, because a misclassified example is compared with the wrong class."""
    clean, labels = sample((100, 64), (0.85, 0.15, 0, 0))

    best = accuracy(clean.mean(axis=2), labels)
    within_classes = best - accuracy(compiled(1.0)[1](clean)[1], labels)
    # The same classifier with each logit twelve times over, so that its classes are pooled.
    many = {"norm": PARAMS["norm"] | {"var": jnp.ones(4)}, "head": {"kernel": np.tile(8 * MEANS, 12)}}
    pooled = best - accuracy(compiled(1.0, 48)[1](clean, many)[1][..., :4], labels)
    assert within_classes < min(0.02, pooled / 10)


def test_it_finds_the_parameters_that_invert_the_shift():
    (adapter, run), (clean, labels) = compiled(10.0), sample((100, 64))
    shifted = clean * GAIN + OFFSET
    assert accuracy(shifted.mean(axis=2), labels) < accuracy(clean.mean(axis=2), labels) - 0.15
    found = adapter.merge(PARAMS, run(shifted)[0])["norm"]
    np.testing.assert_allclose(found["scale"], 1 / GAIN, atol=0.12)
    np.testing.assert_allclose(found["bias"], -OFFSET / GAIN, atol=0.12)


def test_the_step_size_follows_the_scale_of_the_parameters():
    """The same function with parameters a tenth the size must adapt in the same way."""
    (_, run), stream = compiled(1.0), sample((100, 64))[0] * GAIN + OFFSET
    small = {"norm": jax.tree.map(lambda x: x / 10, PARAMS["norm"]), "head": {"kernel": 80 * MEANS}}
    np.testing.assert_allclose(run(stream, small)[1], run(stream)[1], atol=0.1)


def test_the_noise_changes_the_logits_as_much_as_is_allowed():
    """With every record masked, only the noise moves the model."""
    wide = {"norm": {"scale": jnp.ones(400), "bias": jnp.zeros(400)}}
    wide["head"] = {"kernel": np.random.default_rng(0).normal(size=(400, 40)).astype(np.float32)}
    x = np.random.default_rng(1).normal(size=(64, 2, 400)).astype(np.float32)
    adapter = build(0.2, classes=40, records=640, reference=x)
    state, step = adapter.init(wide), jax.jit(adapter.step)
    for _ in range(10):
        state, _ = step(wide, state, x, np.zeros(64, bool))
    change = apply(adapter.merge(wide, state), x) - apply(wide, x)
    assert change.std(axis=1).mean() / apply(wide, x).std(axis=1).mean() == pytest.approx(0.15, rel=0.25)


def test_the_reference_images_are_measured_once_and_a_state_may_be_donated(monkeypatch):
    adapter, _ = compiled(10.0)
    first = adapter.init(PARAMS)
    stiffness = float(first.optimizer.calibration.stiffness)
    first.optimizer.calibration.stiffness.delete()
    monkeypatch.setattr(steps, "calibrate", None)
    assert adapter.reset(PARAMS, adapter.init(PARAMS)).optimizer.calibration.stiffness == stiffness > 0


def test_with_nothing_to_align_it_refuses():
    with pytest.raises(ValueError, match="nothing to align"):
        build(reference=np.tile(sample((1,))[0], (64, 1, 1))).init(PARAMS)


def test_batches_far_larger_than_a_window_do_not_overshoot():
    (_, run), (clean, labels) = compiled(1.0), sample((100, 1280))
    assert accuracy(run(clean)[1], labels) > accuracy(clean.mean(axis=2), labels) - 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes": 2}, "rare class"),
        ({"multi_label": True}, "rare class"),
        ({"balanced": True}, "declared shares"),
        ({"class_shares": (0.7, 0.1, 0.1, 0.1)}, "declared shares"),
    ],
)
def test_where_they_are_not_used_it_says_why_and_is_the_usual_default(options, cause):
    with pytest.warns(UserWarning, match=cause):
        adapter = build(**options)
    assert type(adapter._rule) is type(build(**options, reference=None)._rule)


def test_many_classes_without_batch_norm_get_the_same_steps_as_without_them():
    params = PARAMS | {"head": {"kernel": np.tile(MEANS, 12)}}

    def stepped(adapter):
        return jax.jit(adapter.step)(params, adapter.init(params), sample((64,))[0])[0].adapted

    with pytest.warns(UserWarning, match="no batch normalisation"):
        found = stepped(build(classes=48))
    jax.tree.map(np.testing.assert_array_equal, found, stepped(build(classes=48, reference=None)))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (np.zeros((63, 8, 4)), "at least 64"),
        ([np.zeros((64, 8, 4)), np.zeros((65, 8, 4))], "one batch"),
        ("photos", "one batch"),
        (np.full((64, 8, 4), np.nan), "NaN"),
    ],
)
def test_unusable_reference_images_are_refused(reference, cause):
    with pytest.raises(ValueError, match=cause):
        build(reference=reference)


@pytest.mark.parametrize(("count", "used"), [(64, 64), (100, 96), (5000, 512)])
def test_each_batch_of_reference_images_spans_a_sorted_set(count, used):
    batches = np.array(ReferenceImages.of(np.arange(count), None).batches)
    assert len(np.unique(batches)) == batches.size == used
    assert (np.ptp(batches, axis=1) > 0.9 * count).all()


@pytest.mark.parametrize("updates", [4, 50])
def test_no_other_correlation_leaves_less_noise(updates):
    aligning = steps.AligningSteps(apply, None, updates)

    def noise(correlation):
        mechanism = dp_jax.Gaussian(clip_norm=1, noise_multiplier=1, batch_size=1, correlation=correlation)
        return deviation_of_sum(mechanism, aligning.response()[::-1])

    best = aligning.best_correlation()
    assert noise(best) < min(map(noise, (0, 0.5, 0.9, best - 0.002, best + 0.002)))
