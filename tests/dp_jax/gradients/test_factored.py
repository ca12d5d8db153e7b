import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import dp_jax
from dp_jax._gradients import ghost_norms

pytestmark = pytest.mark.optimised

RNG = np.random.default_rng(0)
CLIP = dp_jax.ClipOnly(clip_norm=0.5, batch_size=8)
WEIGHTS = {"table": RNG.normal(size=(50, 32)).astype("f"), "square": RNG.normal(size=(32, 32)).astype("f")}
TOKENS = np.array([[3, 3, 7, 3], [0, 49, 1, 2], [-1, 49, 5, 5], [60, 49, 49, 70]] * 2)


def bag(weights, tokens):
    return jnp.sin(weights["table"][tokens] * jnp.arange(1, 5)[:, None]).mean(axis=0)


def by_linen(weights, tokens):
    x = nn.Embed(50, 32).apply({"params": {"embedding": weights["table"]}}, tokens % 50).sum(axis=0)
    return nn.Dense(32, use_bias=False).apply({"params": {"kernel": weights["square"]}}, x[None])


# Each with the kinds of (square, table) that should be found.
MODELS = {
    "vector times matrix": (lambda w, t: bag(w, t) @ w["square"], ("OuterProduct", "EmbeddingRows")),
    "matrix times vector": (lambda w, t: w["square"] @ bag(w, t), ("OuterProduct", "EmbeddingRows")),
    "linen under jit": (jax.jit(by_linen), ("OuterProduct", "EmbeddingRows")),
    "clipped indices": (
        lambda w, t: w["table"].at[t].get(mode="clip") @ w["square"],
        ("TokenProducts", "EmbeddingRows"),
    ),
    "tokens on two axes": (
        lambda w, t: jnp.einsum("oi,aib->aob", w["square"], w["table"][t].reshape(2, 32, 2)),
        ("TokenProducts", "EmbeddingRows"),
    ),
    "too many tokens": (lambda w, t: w["table"][jnp.tile(t, 3)] @ w["square"], (None, "EmbeddingRows")),
    "tied weights": (lambda w, t: w["table"] @ (w["square"] @ (bag(w, t) @ w["square"])), (None, None)),
    "columns": (lambda w, t: w["square"][:, t % 32], (None, None)),
}


def loss_of(model):
    return lambda weights, tokens: jnp.cos(model(weights, tokens) / 9).sum()


def plainly(loss, params, batch, mask):
    total = {name: np.zeros(value.shape) for name, value in params.items()}
    gradient = jax.jit(jax.grad(loss))
    for example in batch[mask]:
        grads = {name: np.asarray(g, float) for name, g in gradient(params, example).items()}
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        total = {name: total[name] + g * 0.5 / max(norm, 0.5) for name, g in grads.items()}
    return total


@pytest.mark.parametrize("name", MODELS)
def test_factored_gradients_are_found_and_sum_as_whole_ones_do(name):
    model, kinds = MODELS[name]
    loss, mask = loss_of(model), np.arange(8) != 5
    found = jax.eval_shape(
        ghost_norms.factored(lambda t: (jax.grad(loss)(jax.device_put(WEIGHTS), t), None)), TOKENS[0]
    )[0]
    assert (
        tuple(type(g).__name__ if isinstance(g, ghost_norms.Factored) else None for g in found.values())
        == kinds
    )
    ours = jax.jit(dp_jax.clipped_grad(loss, CLIP, microbatch_size=3))(WEIGHTS, TOKENS, mask=mask).total
    for key, expected in plainly(loss, WEIGHTS, TOKENS, mask).items():
        np.testing.assert_allclose(ours[key], expected, atol=2e-6)


def test_without_ghost_clipping_whole_gradients_give_the_same_sum():
    loss = loss_of(MODELS["vector times matrix"][0])
    ghost, plain = (dp_jax.clipped_grad(loss, CLIP, ghost_clipping=on) for on in (True, False))
    norm_of_whole = "f32[8,32,32] = integer_pow"
    assert norm_of_whole in str(jax.make_jaxpr(plain)(WEIGHTS, TOKENS))
    assert norm_of_whole not in str(jax.make_jaxpr(ghost)(WEIGHTS, TOKENS))
    for key, expected in plainly(loss, WEIGHTS, TOKENS, np.ones(8, bool)).items():
        np.testing.assert_allclose(jax.jit(plain)(WEIGHTS, TOKENS).total[key], expected, atol=2e-6)


def test_factored_gradients_are_clipped_on_their_own_device():
    loss, mesh = loss_of(MODELS["vector times matrix"][0]), jax.sharding.Mesh(jax.devices()[:4], "data")
    total = jax.shard_map(
        lambda weights, tokens: jax.lax.psum(dp_jax.clipped_grad(loss, CLIP)(weights, tokens).total, "data"),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
    )
    ours = jax.jit(total)(WEIGHTS, TOKENS)
    for key, expected in plainly(loss, WEIGHTS, TOKENS, np.ones(8, bool)).items():
        np.testing.assert_allclose(ours[key], expected, atol=2e-6)


def test_no_scale_of_the_two_factors_escapes_the_clip_norm():
    summed = jax.jit(dp_jax.clipped_grad(lambda w, pair: pair[0] @ w @ pair[1], CLIP))
    scales = [0, 1e-37, 1e-25, 1e-20, 1e-19, 1, 1e18, 1e19, 1e25, 3e38, np.inf, np.nan]
    for left in scales:
        for right in scales:
            pair = np.full((1, 2, 32), np.array([left, right])[:, None], np.float32)
            norm = np.linalg.norm(np.asarray(summed(WEIGHTS["square"], pair).total, float))
            assert norm <= 0.5, (left, right)
            if 1 <= left * right <= 1e6 and max(left, right) < 1e38:
                assert norm > 0.499, (left, right)


def over_tokens(weights, pair):
    """Its gradient is `pair[0].T @ pair[1]`."""
    return jnp.sum(pair[0] @ weights * pair[1])


def test_tokens_that_nearly_cancel_do_not_escape_the_clip_norm():
    summed = jax.jit(dp_jax.clipped_grad(over_tokens, CLIP))
    for gap in np.logspace(-7, -1, 200):
        orthogonal = np.linalg.qr(RNG.normal(size=(4, 2)))[0].T[:, :, None]
        pair = np.float32(
            1e3 * (orthogonal * RNG.normal(size=(2, 1, 32)) + gap * RNG.normal(size=(1, 2, 4, 32)))
        )
        norm = np.linalg.norm(np.asarray(summed(WEIGHTS["square"], pair).total, float))
        assert (0.49 if gap > 0.03 else 0) <= norm <= 0.5, gap


def test_tokens_that_are_much_alike_are_not_clipped_too_far():
    pair = RNG.normal(size=(1, 2, 64, 512))
    pair[0, 0] += 10 * RNG.normal(size=512)
    pair[0, 1] -= pair[0, 1].mean(axis=0)
    total = jax.jit(dp_jax.clipped_grad(over_tokens, CLIP))(np.zeros((512, 512), "f"), np.float32(pair)).total
    assert 0.499 < np.linalg.norm(np.asarray(total, float)) <= 0.5


def test_no_scale_of_one_token_escapes_the_clip_norm_or_spoils_the_sum():
    summed = jax.jit(dp_jax.clipped_grad(over_tokens, dp_jax.ClipOnly(clip_norm=1e-3, batch_size=1)))
    scales = [0, 1e-37, 1e-25, 1e-20, 1e-19, 1, 1e18, 1e19, 1e25, 3e38, np.inf, np.nan]
    for left in scales:
        for right in scales:
            pair = np.zeros((1, 2, 4, 32), np.float32)
            pair[0, 0, 0], pair[0, 1, 0] = left, right
            assert np.linalg.norm(np.asarray(summed(WEIGHTS["square"], pair).total, float)) <= 1e-3, (
                left,
                right,
            )


@pytest.mark.parametrize(
    ("dtype", "rows", "mode"), [("uint8", 256, "fill"), ("uint8", 300, "clip"), ("int8", 130, "fill")]
)
def test_tokens_of_a_narrow_type_reach_their_rows(dtype, rows, mode):
    def loss(weights, tokens):
        return jnp.sin(jnp.take(weights["table"], tokens, axis=0, mode=mode)).sum()

    weights, tokens = {"table": RNG.normal(size=(rows, 8)).astype("f")}, np.array([[1, 127, 1, 90]], dtype)
    ours = jax.jit(dp_jax.clipped_grad(loss, CLIP))(weights, tokens).total
    np.testing.assert_allclose(ours["table"], plainly(loss, weights, tokens, [True])["table"], atol=1e-6)


def test_a_table_may_be_split_over_devices_and_an_eager_loss_may_read_values():
    loss, mesh = loss_of(bag), jax.make_mesh((4,), ("model",))
    expected = plainly(loss, WEIGHTS, TOKENS[:2], [True, True])["table"]
    eager = dp_jax.clipped_grad(lambda *both: int(jnp.ones(1).sum()) * loss(*both), CLIP)
    np.testing.assert_allclose(eager(WEIGHTS, TOKENS[:2]).total["table"], expected, atol=2e-6)
    table = jax.device_put(WEIGHTS["table"], jax.NamedSharding(mesh, PartitionSpec(None, "model")))
    split = jax.jit(dp_jax.clipped_grad(loss, CLIP))({"table": table}, TOKENS[:2])
    np.testing.assert_allclose(split.total["table"], expected, atol=2e-6)
