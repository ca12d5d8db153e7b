import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accounting
import tta_jax

# Five unit Gaussian clusters and their Bayes classifier, which is right 92% of the time.
MEANS = 2.8 * np.eye(5, dtype=np.float32)
PARAMS = {
    "norm": {"scale": jnp.ones(5), "bias": jnp.zeros(5)},
    "head": {"kernel": MEANS, "bias": jnp.zeros(5)},
}
EVEN, SHIFT = np.full(5, 0.2), np.float32([1.2, 0, -1.2, 0.6, -0.6])


def apply(params, x):
    return (x * params["norm"]["scale"] + params["norm"]["bias"]) @ params["head"]["kernel"] + params["head"][
        "bias"
    ]


def default(epsilon=10.0, records=6400, balanced=False):
    return compiled(epsilon, records, balanced)  # the cache would tell a keyword from its default


@functools.cache
def compiled(epsilon, records, balanced):
    adapter = tta_jax.default_adapter(
        apply, epsilon=epsilon, delta=1e-6, records=records, classes=5, balanced=balanced, insecure_seed=0
    )
    scan = jax.jit(
        lambda params, state, stream: jax.lax.scan(functools.partial(adapter.step, params), state, stream)
    )

    def run(params, stream, state=None):
        return scan(params, state or adapter.init(params), stream)

    return adapter, run


def sample(prior, shift, shape=(100, 64)):
    rng = np.random.default_rng(0)
    labels = rng.choice(5, shape, p=prior)
    return MEANS[labels] + rng.normal(size=(*shape, 5)).astype(np.float32) + shift, labels


def gain(run, prior, shift, shape=(100, 64)):
    stream, labels = sample(prior, shift, shape)
    return np.mean(run(PARAMS, stream)[1].argmax(-1) == labels) - np.mean(stream.argmax(-1) == labels)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("epsilon", [1.0, 10.0])
def test_it_recovers_from_a_shift_and_leaves_a_clean_stream_alone(epsilon, balanced):
    _, run = default(epsilon, balanced=balanced)
    assert gain(run, EVEN, SHIFT) > 0.04
    assert gain(run, EVEN, 0) > -0.01


@pytest.mark.parametrize("prior", [[0.5, 0.5, 0, 0, 0], [0.6, 0.1, 0.1, 0.1, 0.1], [1, 0, 0, 0, 0]])
@pytest.mark.parametrize("epsilon", [1.0, 10.0])
def test_the_private_test_protects_uneven_classes_from_being_evened_out(epsilon, prior):
    assert gain(default(epsilon, balanced=False)[1], prior, 0) > -0.01
    assert gain(default(epsilon, balanced=True)[1], prior, 0) < -0.1


@pytest.mark.parametrize("shape", [(6400, 1), (10, 640)])
def test_any_batch_size_works(shape):
    assert gain(default()[1], EVEN, SHIFT, shape) > 0.03


@pytest.mark.parametrize("records", [200, 6400])
def test_parameters_stay_near_the_source_however_long_the_stream_really_is(records):
    adapter, run = default(records=records)
    state = None
    for part in sample([1, 0, 0, 0, 0], 0, (10, 100, 64))[0]:
        state, _ = run(PARAMS, part, state)
    change = optax.tree.sub(adapter.merge(PARAMS, state)["norm"], PARAMS["norm"])
    assert 0.01 < optax.tree.norm(change) / np.sqrt(10) < 0.03


def test_the_merged_model_is_the_one_that_predicts():
    adapter, run = default()
    stream, _ = sample(EVEN, SHIFT)
    state, _ = run(PARAMS, stream)
    merged = adapter.merge(PARAMS, state)
    assert np.abs(merged["head"]["bias"]).max() > 1
    np.testing.assert_allclose(run(PARAMS, stream, state)[1][0], apply(merged, stream[0]), atol=1e-5)


def test_a_single_logit_model_without_normalisation_layers_adapts():
    params = {"head": {"w": jnp.full((1, 1), 3.0), "b": jnp.zeros(1)}}
    adapter = tta_jax.default_adapter(
        lambda p, x: x @ p["head"]["w"] + p["head"]["b"],
        epsilon=10.0,
        delta=1e-6,
        records=3200,
        classes=2,
        insecure_seed=0,
    )
    rng = np.random.default_rng(0)
    stream = np.float32(rng.choice([-1.5, 1.5], (50, 64, 1)) + rng.normal(size=(50, 64, 1)) + 1)
    state, _ = jax.lax.scan(functools.partial(adapter.step, params), adapter.init(params), stream)
    assert adapter.merge(params, state)["head"]["b"][0] == pytest.approx(-3, abs=1)


@pytest.mark.parametrize(("records", "classes"), [(200, 10), (6400, 10), (50_000, 1000)])
def test_its_one_mechanism_spends_the_budget_under_replacement(records, classes):
    privacy = tta_jax.default_adapter(
        apply, epsilon=3.0, delta=1e-6, records=records, classes=classes
    ).privacy
    assert privacy.insecure_seed is None
    assert 2.999 < accounting.epsilon(privacy.noise_multiplier, delta=1e-6, adjacency="replace_one") <= 3.0


def test_a_wrong_number_of_classes_is_named(tiny):
    adapter = tta_jax.default_adapter(tiny.apply, epsilon=3.0, delta=1e-6, records=6400, classes=5)
    with pytest.raises(ValueError, match="classes=5, but the model has 4"):
        adapter.step(tiny.params, adapter.init(tiny.params), tiny.images(2))


def test_a_stream_shorter_than_a_window_is_still_learned_from():
    adapter, run = default(records=60)
    state, _ = run(PARAMS, sample(EVEN, SHIFT, (3, 20))[0])
    assert optax.tree.norm(optax.tree.sub(adapter.merge(PARAMS, state), PARAMS)) > 1e-3


def test_without_a_head_bias_a_declared_balance_does_not_loosen_the_bound():
    params = PARAMS | {"twin": PARAMS["head"]}
    adapter, run = default(balanced=True)
    with pytest.warns(UserWarning, match="balanced=True has no effect"):
        state, _ = run(params, sample([1, 0, 0, 0, 0], 0)[0])
    change = optax.tree.sub(adapter.merge(params, state), params)
    assert 0.01 < optax.tree.norm(change) / np.sqrt(10) <= 0.013 * np.log(5) + 1e-6
