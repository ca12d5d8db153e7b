import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import dp_jax

pytestmark = pytest.mark.optimised

CLIP = dp_jax.ClipOnly(clip_norm=0.5, batch_size=1)
PARAMS = {"w": jnp.zeros((2, 3)), "b": jnp.zeros(())}


def linear(params, example):
    """A loss whose gradient is the example itself."""
    return sum(jnp.sum(params[name] * example[name]) for name in params)


def examples(count, dtype=np.float32):
    rng = np.random.default_rng(count)
    scale = 10 ** rng.uniform(-2, 1, count)
    return {
        "w": (rng.normal(size=(count, 2, 3)) * scale[:, None, None]).astype(dtype),
        "b": (rng.normal(size=count) * scale).astype(dtype),
    }


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0], np.float64)


def by_hand(batch, mask):
    rows = [flat(jax.tree.map(lambda x, i=i: x[i], batch)) for i in np.flatnonzero(mask)]
    return sum((row / max(1, np.linalg.norm(row) / 0.5) for row in rows), np.zeros(7))


def sum_by_transform(params, batch):
    tx = dp_jax.clipped_mean(CLIP)
    return tx.update(batch, tx.init(params))[0]


def sum_by_clipped_grad(params, batch):
    return dp_jax.clipped_grad(linear, CLIP, microbatch_size=3)(params, batch).total


def test_worked_example():
    grads = jnp.array(
        [[-0.22186219, 0.12791539, 0.06409777, 0.02984904], [-0.10386315, 0.00075180, 0.07899717, 0.02411419]]
    )
    tx = dp_jax.clipped_mean(dp_jax.ClipOnly(clip_norm=0.2, batch_size=2))
    mean, _ = tx.update(grads, tx.init(jnp.zeros(4)))
    np.testing.assert_allclose(mean, [-0.13543958, 0.04852272, 0.06362472, 0.02329215], atol=2e-7)


@pytest.mark.parametrize("microbatch_size", [None, 1, 4, 5, 64])
def test_one_norm_over_the_whole_tree_for_any_microbatch_size(microbatch_size):
    batch, mask = examples(10), np.arange(10) % 3 > 0
    fn = dp_jax.clipped_grad(
        lambda p, e: (linear(p, e), e["w"]), CLIP, microbatch_size=microbatch_size, has_aux=True
    )
    clipped, aux = jax.jit(fn)(PARAMS, batch, mask=mask)
    np.testing.assert_allclose(flat(clipped.total), by_hand(batch, mask), atol=2e-6)
    np.testing.assert_array_equal(aux, batch["w"])
    assert clipped.clip_norm == 0.5


@pytest.mark.parametrize("total", [sum_by_transform, sum_by_clipped_grad])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_a_hostile_example_moves_the_sum_by_at_most_the_clip_norm(total, dtype):
    params, total = optax.tree.cast(PARAMS, dtype), jax.jit(total)
    batch = examples(7, dtype)
    batch["w"][2] = batch["b"][2] = 0
    without = total(params, batch)
    assert without["w"].dtype == jnp.float32
    moves = {}
    for value in (np.nan, np.inf, -np.inf, 60000, float(jnp.finfo(dtype).max)):
        batch["w"][2] = value
        moves[value] = np.linalg.norm(flat(total(params, batch)) - flat(without))
        assert moves[value] <= 0.5
    assert moves[60000] > 0.4999  # a large example is clipped, not dropped


def test_rounding_never_carries_a_gradient_past_the_clip_norm():
    grads = np.random.default_rng(0).lognormal(size=(300, 1, 20_000)).astype(np.float32)
    clipped = jax.vmap(lambda g: sum_by_transform(jnp.zeros(20_000), g))(grads)
    assert np.linalg.norm(np.asarray(clipped, np.float64), axis=1).max() <= 0.5


def test_masked_rows_may_hold_anything():
    batch, mask = examples(4), np.array([True, False, True, True])
    expected = by_hand(batch, mask)
    batch["w"][1] = np.nan
    total = dp_jax.clipped_grad(linear, CLIP)(PARAMS, batch, mask=mask).total
    np.testing.assert_allclose(flat(total), expected, atol=2e-6)


def traced_clipping():
    return str(jax.make_jaxpr(lambda batch: sum_by_clipped_grad(PARAMS, batch))(examples(6)))


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
def test_clipping_uses_no_matrix_product_which_accelerators_would_round(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert "dot_general" not in traced_clipping()


def test_the_product_that_sums_on_a_cpu_keeps_full_precision_wherever_it_is_exported(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with jax.default_matmul_precision("bfloat16"):
        program = traced_clipping()
    assert program.count("dot_general") == program.count("(Precision.HIGHEST, Precision.HIGHEST)") == 1


def test_microbatches_keep_memory_flat():
    def scratch_bytes(rows):
        fn = dp_jax.clipped_grad(lambda w, x: jnp.tanh(x @ w).sum(), CLIP, microbatch_size=2)
        compiled = jax.jit(fn).lower(jnp.zeros((4, 5000)), jnp.zeros((rows, 4))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(256) < 1.1 * scratch_bytes(8)


@pytest.mark.parametrize(
    ("batch", "mask", "cause"),
    [
        (examples(4), np.full(4, 2.0), "mask must be bool"),
        (examples(4), np.ones(3, bool), "mask must be bool"),
        ({"w": np.zeros((4, 2, 3)), "b": np.zeros(5)}, None, "same leading batch axis"),
    ],
)
def test_malformed_batches_are_refused(batch, mask, cause):
    with pytest.raises(ValueError, match=cause):
        dp_jax.clipped_grad(linear, CLIP)(PARAMS, batch, mask=mask)
