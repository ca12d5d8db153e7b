"""The property behind the guarantee, for every private method and each branch of the default."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import dp_jax
import tta_jax
from tta_jax._core import parameters

pytestmark = pytest.mark.optimised

GAUSSIAN = dp_jax.Gaussian(clip_norm=0.1, noise_multiplier=1.0, batch_size=64)
REFERENCE = np.random.default_rng(3).normal(size=(64, 4, 4, 1))


def published(method):
    return lambda tiny: tta_jax.adapter(
        tiny.apply, method(tiny), optax.sgd(0.5, 0.9), privacy=GAUSSIAN, window=2, microbatch_size=8
    )


def default(classes=4, epsilon=10.0, **options):
    return lambda tiny: tta_jax.default_adapter(
        tiny.apply, epsilon=epsilon, delta=1e-6, classes=classes, **options
    )


ADAPTERS = {
    "tent": published(lambda _: tta_jax.tent()),
    "eata": published(lambda tiny: tta_jax.eata(fisher=optax.tree.full_like(tiny.params, 1e-4))),
    "sar": published(lambda _: tta_jax.sar(rho=0.5)),
    "deyo": published(lambda _: tta_jax.deyo(grid=2)),
    "come": published(lambda _: tta_jax.come()),
    "deyo-come": published(lambda _: tta_jax.deyo(come=True, grid=2)),
    "default, short stream": default(records=200),
    "default, many classes, much noise": default(48, epsilon=0.02, records=200),
    "default, few classes": default(records=5000),
    "default, balanced": default(records=5000, balanced=True),
    "default, no head bias": default(records=5000),
    "default, short stream, batch norm": default(records=200),
    "default, few classes, batch norm": default(records=5000),
    "default, shares": default(records=5000, class_shares=[0.6, 0.3, 0.08, 0.02]),
    "default, reference": default(records=5000, reference=REFERENCE),
    "default, reference, short stream": default(records=200, reference=REFERENCE),
    "default, multi-label": default(3, records=5000, multi_label=True),
    "default, multi-label, shares": default(3, records=5000, multi_label=True, class_shares=[0.6, 0.3, 0.02]),
    "default, two classes": default(2, records=5000),
    "default, two classes, no head bias": default(2, records=5000),
    "default, two classes, short stream": default(2, records=200),
    "default, two classes, shares": default(2, records=5000, class_shares=[0.9, 0.1]),
}


def spy(mechanism):
    """Stands in for the mechanism: keeps what it is asked to noise, and always answers the same."""

    def update(clipped, _):
        flat, unravel = ravel_pytree(clipped.total)
        return unravel(0.2 * mechanism.clip_norm * jnp.cos(jnp.arange(flat.size))), clipped.total

    return optax.GradientTransformation(lambda zeros: zeros, update)


def rows(tree):
    """A tree with leading axes (stream, step) as one array [stream, step, values]."""
    return np.concatenate(
        [np.reshape(x, (*x.shape[:2], -1)) for x in jax.tree.leaves(tree)], axis=2, dtype=float
    )


@pytest.mark.parametrize("name", ADAPTERS)
def test_one_image_moves_one_noisy_sum_by_at_most_two_clip_norms_and_nothing_else(
    tiny, tokens, monkeypatch, name
):
    monkeypatch.setattr(dp_jax, "private_mean", spy)
    if "no head bias" in name:
        monkeypatch.setattr(parameters, "head_bias", lambda *_: {})
    if "batch norm" in name:
        tiny.params["norm"]["var"] = jnp.ones(6)
    if "many classes" in name:
        tiny = tokens
    else:
        outputs = 2 if "two classes" in name else 3 if "multi-label" in name else 4
        tiny.params["head"] = jax.tree.map(lambda x: x[..., :outputs], tiny.params["head"])
    adapter = ADAPTERS[name](tiny)
    # The same stream many times over, differing in one slot after the first update.
    images = [*tiny.images(200, seed=2), *(np.full((4, 4, 1), x) for x in (np.nan, np.inf, 0, 6e4, 1e30))]
    streams = np.tile(tiny.images(13, 32), (len(images), 1, 1, 1, 1, 1))
    streams[:, 4, 7] = images

    def step(state, batch):
        state, _ = adapter.step(tiny.params, state, batch)
        return state, state

    start = adapter.init(tiny.params)
    # In turn, since the lanes of a vmap need not round alike.
    states = jax.lax.map(lambda stream: jax.lax.scan(step, start, stream)[1], streams)

    public = rows(states.replace(mechanism=None, window=states.window.erased()))
    np.testing.assert_array_equal(public, np.broadcast_to(public[0], public.shape))
    assert np.ptp(rows(states.adapted)[0], axis=0).max() > 0
    sums = rows(states.mechanism)[:, np.asarray(states.window.filled[0]) == 0]
    distances = np.linalg.norm(sums[:, None] - sums[None], axis=3) / adapter.privacy.clip_norm
    assert (distances.max(axis=(0, 1)) > 0).sum() == 1
    assert 1 < distances.max() <= 2 + 1e-5
    # A NaN image contributes zero, so the distance to it is the size of a whole contribution.
    assert distances[200].max() <= 1 + 1e-5
