import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tta_jax
from tta_jax._core import low_rank_backward

pytestmark = pytest.mark.optimised

TOKENS, WIDTH, CLASSES = 132, 768, 50
RANDOM = np.random.default_rng(0)
PARAMS = {
    "norm": {"scale": np.ones(WIDTH, np.float32), "bias": np.zeros(WIDTH, np.float32)},
    "mixer": np.float32(RANDOM.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))),
    "head": np.float32(RANDOM.normal(0, 1, (WIDTH, CLASSES))),
}
BATCH = np.float32(RANDOM.normal(size=(4, TOKENS, WIDTH)))


def apply(params, tokens):
    normed = tokens * params["norm"]["scale"] + params["norm"]["bias"]
    return jnp.tanh(normed @ params["mixer"] / 2).mean(axis=1) @ params["head"]


def gathering(**options):
    """From a batch and its mask to their clipped sum, as one vector, and the logits."""
    adapter = tta_jax.default_adapter(
        apply, epsilon=10, delta=1e-6, records=100, classes=CLASSES, microbatch_size=4, **options
    )
    state, step = adapter.init(PARAMS), jax.jit(adapter.step)

    def gather(batch, mask=(True,) * 4):
        after, logits = step(PARAMS, state, batch, np.array(mask))
        return np.concatenate(jax.tree.leaves(after.window.secret_window_sum)), np.asarray(logits)

    return gather


@pytest.fixture(scope="module")
def approximate():
    return gathering(approximate_gradients=True)


def test_the_sum_is_near_the_exact_one_and_the_predictions_are_exact(approximate):
    (ours, logits), (exact, expected) = approximate(BATCH), gathering()(BATCH)
    np.testing.assert_allclose(logits, expected, atol=1e-6)
    assert 1e-3 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.4


def test_too_few_tokens_keep_exact_gradients_with_a_warning(approximate):
    with pytest.warns(UserWarning, match="gradients stay exact"):
        ours, _ = approximate(BATCH[:, :8])
    np.testing.assert_allclose(ours, gathering()(BATCH[:, :8])[0], atol=1e-7)


def test_it_is_refused_with_reference_images_or_a_published_method(tmp_path):
    with pytest.raises(ValueError, match="not both"):
        gathering(approximate_gradients=True, reference=BATCH)
    with pytest.raises(ValueError, match="needs the default method"):
        tta_jax.adapt_folder(
            tmp_path, model="none", out=tmp_path / "out", epsilon=1, method="tent", approximate_gradients=True
        )


@pytest.mark.parametrize("value", [0, 1e3, 1e30, np.inf, np.nan])
def test_an_examples_vector_is_clipped_and_is_the_same_beside_any_other(approximate, value):
    odd = BATCH.copy()
    odd[1, :70] = value
    first, second = np.arange(4) == 0, np.arange(4) == 1
    np.testing.assert_array_equal(approximate(odd, first)[0], approximate(BATCH, first)[0])
    assert np.linalg.norm(approximate(odd, second)[0].astype(float)) <= 0.1


@pytest.mark.parametrize("rank", [0, 1, 12, TOKENS])
def test_the_factors_keep_the_sum_of_the_rows_and_all_of_a_matrix_of_low_rank(rank):
    rows = np.float32(RANDOM.normal(size=(TOKENS, rank)) @ RANDOM.normal(size=(rank, WIDTH)))
    weights, basis = map(np.asarray, jax.jit(low_rank_backward.factors)(rows))
    assert len(basis) == TOKENS // 6
    np.testing.assert_allclose((weights @ basis).sum(axis=0), rows.sum(axis=0), atol=2e-3)
    assert (np.linalg.norm(weights @ basis - rows) <= 0.01 * np.linalg.norm(rows)) == (rank < len(basis))
