import dataclasses
import functools

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dp_jax
import tta_jax
from tta_jax._core import parameters
from tta_jax.models._flax_network import early_norms

SECRET = dp_jax.Gaussian(clip_norm=0.1, noise_multiplier=1.0, batch_size=8)
SEEDED = dataclasses.replace(SECRET, insecure_seed=0)
FORMS = [None, dp_jax.ClipOnly(clip_norm=0.1, batch_size=8), SEEDED]


def tent(model, privacy, **options):
    return shared_tent(model.apply, privacy, **options)


@functools.cache
def shared_tent(apply, privacy, **options):
    """Equal settings give one adapter, so that `jit` reuses its programs."""
    return tta_jax.adapter(apply, tta_jax.tent(), optax.sgd(0.5, 0.9), privacy=privacy, **options)


@functools.partial(jax.jit, static_argnums=0)
def run(adapter, params, stream, masks=None):
    def step(state, batch):
        return adapter.step(params, state, *batch)

    return jax.lax.scan(step, adapter.init(params), (stream, masks))


def assert_close(a, b, atol=1e-6):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=atol), a, b)


def test_logits_come_from_before_the_update_and_only_norms_move(tiny):
    adapter, stream = tent(tiny, SECRET), tiny.images(2, 8)
    step = jax.jit(adapter.step, donate_argnums=1)
    state, first = step(tiny.params, adapter.init(tiny.params), stream[0])
    merged = jax.device_get(adapter.merge(tiny.params, state))
    _, second = step(tiny.params, state, stream[1])
    assert_close((first, second), (tiny.apply(tiny.params, stream[0]), tiny.apply(merged, stream[1])), 1e-5)
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), merged, tiny.params)
    assert moved == {
        "stem": {"kernel": False},
        "norm": {"scale": True, "bias": True},
        "head": {"kernel": False, "bias": False},
    }


@pytest.mark.parametrize("privacy", FORMS)
def test_single_images_through_a_window_equal_whole_batches(tiny, privacy):
    whole, _ = run(tent(tiny, privacy), tiny.params, tiny.images(3, 8))
    # Three images more leave a window unfinished, which must move neither parameters nor momentum.
    single, _ = run(tent(tiny, privacy, window=8), tiny.params, tiny.images(27, 1))
    assert_close((single.adapted, single.optimizer), (whole.adapted, whole.optimizer), 2e-5)


@pytest.mark.parametrize("privacy", FORMS)
def test_masked_and_broken_images_contribute_nothing(tiny, privacy):
    stream, masks = tiny.images(3, 8), np.tile(np.arange(8) != 3, (3, 1))
    expected, _ = run(tent(tiny, privacy), tiny.params, stream[:, masks[0]])
    stream[:, 3] = np.nan
    assert_close(run(tent(tiny, privacy), tiny.params, stream, masks)[0].adapted, expected.adapted, 2e-5)
    if not isinstance(privacy, dp_jax.ClipOnly):  # which counts the broken image as filtered out
        assert_close(run(tent(tiny, privacy), tiny.params, stream)[0].adapted, expected.adapted, 2e-5)


def test_a_private_step_adds_full_noise_even_when_nothing_is_kept():
    params = {"norm": {"scale": jnp.zeros(20_000)}}
    adapter = tta_jax.adapter(
        lambda p, x: x * p["norm"]["scale"], tta_jax.tent(), optax.sgd(1.0), privacy=SEEDED
    )
    state, _ = jax.jit(adapter.step)(params, adapter.init(params), jnp.ones((2, 1)), jnp.zeros(2, bool))
    assert adapter.merge(params, state)["norm"]["scale"].std() == pytest.approx(0.1 / 8, rel=0.03)


def test_reset_returns_to_the_source_but_never_rewinds_the_noise(tiny):
    adapter, batch = tent(tiny, SEEDED), tiny.images(8)
    step, fresh = jax.jit(adapter.step), adapter.init(tiny.params)
    first, _ = step(tiny.params, fresh, batch)
    again = adapter.reset(tiny.params, first)
    assert_close((again.adapted, again.optimizer), (fresh.adapted, fresh.optimizer), 0)
    second, _ = step(tiny.params, again, batch)
    assert optax.tree.norm(optax.tree.sub(first.adapted, second.adapted)) > 0.01


def test_an_unfinished_window_is_a_secret(tiny):
    adapter = tent(tiny, SECRET, window=4)
    one, other = (run(adapter, tiny.params, tiny.images(1, 2, seed=seed))[0] for seed in (1, 2))
    assert optax.tree.norm(one.window.secret_window_sum) > 0
    assert_close(dp_jax.without_secrets(one), dp_jax.without_secrets(other), 0)
    assert optax.tree.norm(adapter.reset(tiny.params, one).window.secret_window_sum) == 0
    with pytest.raises(ValueError, match="flattened"), pytest.warns(UserWarning, match="secrets"):
        dp_jax.without_secrets(flax.serialization.to_state_dict(one.window))
    with pytest.raises(ValueError, match="reseed"):
        jax.jit(adapter.step)(tiny.params, dp_jax.without_secrets(one), tiny.images(2))
    assert_close(dp_jax.reseed(dp_jax.without_secrets(one)).window, adapter.init(tiny.params).window, 0)


def test_a_layer_that_mixes_examples_sees_only_one(tiny):
    def mixing(params, images):
        return tiny.apply(params, images + images.mean(axis=0))

    adapter, batch = tta_jax.adapter(mixing, tta_jax.tent(), optax.sgd(1.0), privacy=SECRET), tiny.images(8)
    with pytest.warns(UserWarning, match="averages over its batch"):
        _, logits = jax.jit(adapter.step)(tiny.params, adapter.init(tiny.params), batch)
    assert_close(logits, tiny.apply(tiny.params, 2 * batch), 1e-5)


def test_small_steps_add_up_in_a_half_precision_model(tiny):
    params = optax.tree.cast(tiny.params, jnp.bfloat16)
    adapter = tta_jax.adapter(tiny.apply, tta_jax.tent(), optax.sgd(1e-3), privacy=FORMS[1])
    state, _ = run(adapter, params, tiny.images(1, 8))
    assert 0 < optax.tree.norm(optax.tree.sub(state.adapted, adapter.init(params).adapted)) < 1e-3
    assert adapter.merge(params, state)["norm"]["scale"].dtype == jnp.bfloat16


def chosen(params, trainable=None):
    names = parameters.select(params, trainable)
    paths = jax.tree.leaves_with_path(params)
    return {"/".join(parameters._path(keys)) for keys, _ in paths if jax.tree_util.keystr(keys) in names}


def test_the_default_selection_finds_normalisation_layers_in_any_framework():
    linen = nn.Sequential([nn.Dense(2), nn.LayerNorm()]).init(jax.random.key(0), jnp.ones(2))
    assert chosen(linen) == {"params/layers_1/scale", "params/layers_1/bias"}
    rngs = nnx.Rngs(0)
    state = nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)))
    assert chosen(state) == {"layers/1/scale", "layers/1/bias"}
    haiku = {"net/~/linear": {"w": 1.0, "b": 1.0}, "net/~/layer_norm": {"scale": 1.0, "offset": 1.0}}
    assert chosen(haiku) == {"net/~/layer_norm/scale", "net/~/layer_norm/offset"}
    torch_like = {"ln_1": {"weight": 1.0}, "fc": {"weight": 1.0, "bias": 1.0}, "layer_scale": {"scale": 1.0}}
    assert chosen(torch_like) == {"ln_1/weight"}
    assert chosen(torch_like, lambda path: path == ("fc", "bias")) == {"fc/bias"}


def test_sar_and_deyo_leave_the_last_quarter_of_blocks_frozen():
    params = {f"block_{i}": {"mlp_norm": {"scale": 1.0}, "qkv": {"bias": 1.0}} for i in range(12)}
    params |= {"final_norm": {"scale": 1.0}, "positions": 1.0}
    assert chosen(params, early_norms(params)) == {f"block_{i}/mlp_norm/scale" for i in range(9)}


def test_mistakes_are_named(tiny):
    with pytest.raises(ValueError, match="selects no parameter"):
        tent(tiny, SECRET, trainable=lambda path: False).init(tiny.params)
    with pytest.raises(ValueError, match="no normalisation layer"):
        tent(tiny, SECRET).init({"w": jnp.ones(2)})
    with pytest.raises(ValueError, match="privacy must be"):
        tent(tiny, 10.0)
    with pytest.raises(ValueError, match="ClipGroups are for training"):
        tent(tiny, dp_jax.ClipOnly(clip_norm=dp_jax.ClipGroups({"all": 1.0}, "all"), batch_size=8))
    with pytest.raises(ValueError, match="window"):
        tent(tiny, SECRET, window=0)
    with pytest.raises(TypeError, match="privacy"):
        tta_jax.adapter(tiny.apply, tta_jax.tent(), optax.sgd(0.1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_rule_runs_with_64_bit_jax(tiny, dtype):
    options = {"microbatch_size": 32}
    methods = (tta_jax.sar(), tta_jax.eata(), tta_jax.deyo(grid=2))
    with jax.enable_x64():
        adapters = [
            tta_jax.default_adapter(
                tiny.apply, epsilon=9.0, delta=1e-6, records=records, classes=4, **options
            )
            for records in (100, 1000)
        ]
        adapters += [
            tta_jax.adapter(
                tiny.apply, method, optax.sgd(0.1, 0.9), privacy=privacy, window=window, **options
            )
            for method, privacy, window in zip(methods * 2, FORMS + FORMS[::-1], (1, 2) * 3, strict=True)
        ]
        for adapter in adapters:  # `scan` insists that a step keeps the state's types
            stream = tiny.images(2, 64).astype(np.float64)
            _, logits = jax.eval_shape(
                functools.partial(run, adapter), optax.tree.cast(tiny.params, dtype), stream
            )
            assert (logits.shape, logits.dtype) == ((2, 64, 4), np.float64)
