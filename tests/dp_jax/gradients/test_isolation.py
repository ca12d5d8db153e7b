"""No example changes what another contributes, whatever it holds and however the compiler batches the model.

The expected sums come from runs in which the odd example is absent, and from gradients taken one at a time.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import dp_jax

pytestmark = pytest.mark.optimised

ROWS, SHAPE = 8, (4, 4, 8)
CLIP = dp_jax.ClipOnly(clip_norm=1.0, batch_size=ROWS)


def convolutions(x):
    x = nn.Conv(8, (3, 3))(x)
    x = nn.Conv(8, (3, 3), feature_group_count=2)(jnp.tanh(x))
    x = nn.Conv(8, (3, 3), feature_group_count=8)(jnp.tanh(x))
    return nn.ConvTranspose(4, (2, 2), strides=(2, 2))(x)


def wide_convolutions(x):
    """These run as matrix products over the pixels, or over Winograd's tiles, of all lanes at once."""
    return nn.Conv(4, (1, 1), strides=2)(jnp.tanh(nn.Conv(64, (3, 3))(jnp.tanh(nn.Conv(64, (1, 1))(x)))))


def dense_over_tokens(x):
    """The second layer is wide enough for its norm to come from Gram matrices."""
    return nn.Dense(64)(nn.Dense(64)(x.reshape(4, -1)))


def attention_and_norms(x):
    tokens = nn.GroupNorm(2)(x[None]).reshape(16, 8)
    tokens += nn.Embed(256, 8)((jnp.abs(x[..., 0]) * 200).astype(int).ravel() % 256)
    tokens = nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(tokens))
    return nn.Dense(16)(nn.RMSNorm()(tokens).ravel())


def recurrence(x):
    cell = nn.ConvLSTMCell(2, (2,), dtype=x.dtype, param_dtype=x.dtype)
    return nn.RNN(cell)(x[None])


def hidden_nan(x):
    """The kernel comes from the example, and `where` turns a NaN from another example into a finite value."""
    kernel = jnp.tile(x[:2, :2, :4, None], 8)
    numbers = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", None, None, numbers, 2)
    return nn.Dense(4)(jnp.where(y > 0, y, 0))


def build(layers, dtype=np.float32):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            return layers(x / x.max())  # a black image gives NaN

    def loss(params, x):
        return jnp.sum((Network().apply(params, x) - 1) ** 2)

    random = np.random.default_rng(0)
    shapes = jax.eval_shape(Network().init, jax.random.key(0), jnp.ones(SHAPE, dtype))
    params = jax.tree.map(lambda leaf: random.normal(0, 0.3, leaf.shape).astype(dtype), shapes)
    return loss, params, random.uniform(0.1, 1, (ROWS, *SHAPE)).astype(dtype)


def odd_examples(dtype):
    """Each gives NaN or overflows, in the input or on the way through the model."""
    for value in (np.nan, np.inf, -np.inf, -np.finfo(dtype).max):
        example = np.full(SHAPE, 0.5, dtype)
        example[1, 2, 3] = value
        yield example
    yield np.zeros(SHAPE, dtype)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)


def replaced(batch, slots, example):
    batch = batch.copy()
    batch[slots] = example
    return batch


@pytest.mark.parametrize(
    ("layers", "dtype", "microbatch_size"),
    [
        (convolutions, np.float32, None),
        (convolutions, np.float64, 3),
        (wide_convolutions, np.float32, 3),
        (dense_over_tokens, np.float32, None),
        (attention_and_norms, np.float32, 3),
        (attention_and_norms, np.float64, None),
        (recurrence, np.float32, None),
        (recurrence, np.float64, None),
        (hidden_nan, np.float32, None),
        (hidden_nan, np.float64, None),
    ],
)
def test_an_example_changes_nothing_but_its_own_contribution(layers, dtype, microbatch_size):
    with jax.enable_x64(dtype == np.float64):
        loss, params, batch = build(layers, dtype)

        def weighted(params, example):
            return example["weight"] * loss(params, example["image"])

        clipped = jax.jit(dp_jax.clipped_grad(weighted, CLIP, microbatch_size=microbatch_size))
        random, slots, everyone = np.random.default_rng(1), np.arange(ROWS), np.ones(ROWS, bool)

        def total(images, mask=everyone, weights=everyone):
            return flat(clipped(params, {"image": images, "weight": weights.astype(dtype)}, mask=mask).total)

        for example in odd_examples(dtype):
            watched, odd, *also_odd = random.permutation(ROWS)[:4]
            spoiled, rest = replaced(batch, odd, example), total(batch, mask=slots != odd)
            assert np.linalg.norm(rest) > 3
            np.testing.assert_array_equal(total(spoiled, mask=slots != odd), rest)
            assert np.linalg.norm(total(spoiled) - rest) < 1 + 1e-5

            # Bit for bit, for one example at a time, since a sum's rounding depends on its terms' order.
            alone = total(batch, weights=slots == watched)
            for images in (spoiled, replaced(spoiled, also_odd, example)):
                np.testing.assert_array_equal(total(images, weights=slots == watched), alone)


def test_the_others_gradients_are_those_taken_one_at_a_time_with_or_without_jit():
    loss, params, batch = build(lambda x: nn.Conv(8, (3, 3), feature_group_count=2)(x))
    batch[[2, 3, 6]] = 0
    gradient = jax.jit(jax.grad(loss))
    rows = np.array([flat(gradient(params, example)) for example in batch[[0, 1, 4, 5, 7]]])
    expected = np.sum(rows / np.maximum(1, np.linalg.norm(rows, axis=1, keepdims=True)), axis=0)
    clipped = dp_jax.clipped_grad(lambda *arguments: (loss(*arguments),) * 2, CLIP, has_aux=True)
    for run in (clipped, jax.jit(clipped)):
        found, losses = run(params, batch)
        np.testing.assert_allclose(flat(found.total), expected, atol=1e-5)
        np.testing.assert_array_equal(np.isnan(losses), np.isin(range(ROWS), [2, 3, 6]))
    assert not flat(run(params, 0 * batch)[0].total).any()


def test_an_example_on_a_filters_threshold_in_bfloat16_is_treated_alike_beside_a_nan():
    loss, params, batch = build(convolutions, jnp.bfloat16)

    def filtered(params, example):
        """It counts only if its loss is exactly the threshold, so any change in rounding shows."""
        image, threshold = example
        value = loss(params, image)
        return jnp.where(value == threshold, value, 0), value

    clipped = jax.jit(dp_jax.clipped_grad(filtered, CLIP, has_aux=True))
    _, thresholds = clipped(params, (batch, np.zeros(ROWS, jnp.bfloat16)))
    rest = flat(clipped(params, (batch, thresholds), mask=np.arange(ROWS) != 5)[0].total)
    found, values = clipped(params, (replaced(batch, 5, np.nan), thresholds))
    assert np.linalg.norm(rest) > 3
    np.testing.assert_array_equal(np.delete(values, 5), np.delete(thresholds, 5))
    np.testing.assert_allclose(flat(found.total), rest, atol=1e-5)


@pytest.mark.parametrize("how", ["automatic axes", "explicit axes", "shard_map"])
def test_a_sharded_batch(how):
    loss, params, batch = build(lambda x: nn.Conv(8, (3, 3), feature_group_count=2)(x))
    clipped = dp_jax.clipped_grad(loss, CLIP)
    kind = jax.sharding.AxisType.Auto if how == "automatic axes" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices()[:2])
    rows = PartitionSpec("data")

    def total(params, batch, mask):
        part = clipped(params, batch, mask=mask).total
        return jax.lax.psum(part, "data") if how == "shard_map" else part

    if how == "shard_map":
        total = jax.shard_map(total, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=jax.P())
    total, slots = jax.jit(total), np.arange(ROWS)
    rest = flat(total(params, *jax.device_put((batch, slots != 5), NamedSharding(mesh, rows))))
    found = total(params, *jax.device_put((replaced(batch, 5, 0), slots >= 0), NamedSharding(mesh, rows)))
    assert np.linalg.norm(rest) > 3
    np.testing.assert_allclose(flat(found), rest, atol=1e-5)


@pytest.mark.parametrize("people", [False, True])
def test_a_plans_sums_do_not_feel_a_bad_first_record_nor_padding(people):
    loss, params, images = build(lambda x: nn.Conv(8, (3, 3), feature_group_count=2)(x))
    images = np.tile(images, (5, 1, 1, 1))
    images[0] = np.nan
    owners = np.arange(40) // 2 if people else np.arange(40)
    options = {"people": owners, "max_rows": 3} if people else {}
    plan = dp_jax.Plan(
        records=owners.max() + 1,
        batch_size=5,
        epochs=5,
        adjacency="add_remove",
        epsilon=1.0,
        delta=1e-5,
        clip_norm=1.0,
        insecure_seed=0,
    )
    gradient = jax.jit(jax.grad(loss))
    rows = np.array([flat(gradient(params, image)) for image in images])
    means = np.array([rows[owners == owner].mean(axis=0) for owner in range(plan.records)])
    contributions = np.nan_to_num(means / np.maximum(1, np.linalg.norm(means, axis=1, keepdims=True)))

    clipped, drawn = jax.jit(plan.clipped_grad(lambda params, row: loss(params, row[0]))), set()
    for batch in plan.batches((images, owners), **options):
        present = np.unique(batch.data[1][batch.mask])
        assert not batch.data[0][~batch.mask].any()
        np.testing.assert_allclose(
            flat(clipped(params, batch).total), contributions[present].sum(0), atol=1e-4
        )
        drawn.update(present)
    assert 0 in drawn
