"""Each form against a plain NumPy loop, on a model whose gradients have a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import dp_jax
import tta_jax

K, B, RATE, CLIP = 40, 8, 0.5, 0.3
E0 = 0.4 * np.log(K)
SOURCE = np.r_[np.ones(K), np.zeros(K)]
FISHER = np.linspace(0, 2e-4, 2 * K)
FORMS = {
    "original": None,
    "clip-only": dp_jax.ClipOnly(clip_norm=CLIP, batch_size=B),
    "private": dp_jax.Gaussian(clip_norm=CLIP, noise_multiplier=0, batch_size=B),
}


def tree(vector):
    return {"norm": {"scale": jnp.float32(vector[:K]), "bias": jnp.float32(vector[K:])}}


def apply(params, x):
    return x * params["norm"]["scale"] + params["norm"]["bias"]


def entropies_and_gradients(theta, x):
    p = softmax(x * theta[:K] + theta[K:], axis=1)
    entropy = -(p * np.log(p)).sum(axis=1)
    slope = -p * (np.log(p) + entropy[:, None])
    return p, entropy, np.c_[slope * x, slope]


def by_hand(name, form, stream):
    theta, momentum, previous, average, recoveries = SOURCE, 0, 0 * SOURCE, None, 0
    for x in stream:
        p, entropy, grads = entropies_and_gradients(theta, x)
        keep = entropy < (np.inf if name == "tent" or form == "private" else E0)
        if name == "eata":
            grads = grads * np.exp(E0 - entropy)[:, None]
            if form != "private" and average is not None:
                keep &= p @ average / np.linalg.norm(p, axis=1) / np.linalg.norm(average) < 0.05
            if keep.any():
                average = p[keep].mean(0) if average is None else 0.9 * average + 0.1 * p[keep].mean(0)
        if name == "sar":
            up = previous if form == "private" else grads[keep].sum(0)
            _, entropy, grads = entropies_and_gradients(theta + 0.05 * up / (np.linalg.norm(up) + 1e-12), x)
            keep &= (entropy < E0) | (form == "private")
            if keep.any():
                mean = entropy[keep].mean()
                average = mean if average is None else 0.9 * average + 0.1 * mean
        if form == "original" and not keep.any():
            continue
        grads = grads[keep] * B / max(keep.sum(), 1)
        if form != "original":
            grads /= np.maximum(1, np.linalg.norm(grads, axis=1, keepdims=True) / CLIP)
        previous = grads.sum(0) / B
        momentum = 0.9 * momentum + previous + (name == "eata") * 2 * 2000 * FISHER * (theta - SOURCE)
        theta = theta - RATE * momentum
        if name == "sar" and form != "private" and average is not None and average < 0.2:
            theta, momentum, average, recoveries = SOURCE, 0, None, recoveries + 1
    return theta, recoveries


def adapted(name, form, stream):
    method = {"tent": tta_jax.tent(), "sar": tta_jax.sar(), "eata": tta_jax.eata(fisher=tree(FISHER))}[name]
    adapter = tta_jax.adapter(apply, method, optax.sgd(RATE, 0.9), privacy=FORMS[form], microbatch_size=3)
    params = tree(SOURCE)
    state, _ = jax.lax.scan(lambda state, x: adapter.step(params, state, x), adapter.init(params), stream)
    return np.concatenate([adapter.merge(params, state)["norm"][leaf] for leaf in ("scale", "bias")])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["tent", "eata", "sar"])
def test_a_stream_ends_where_the_published_algorithm_does(name, form):
    stream = 3.5 * np.random.default_rng(0).normal(size=(6, B, K)).astype(np.float32)
    stream[3] /= 20  # a batch in which the filters keep nothing
    expected, _ = by_hand(name, form, stream)
    assert np.linalg.norm(expected - SOURCE) > 0.05
    np.testing.assert_allclose(adapted(name, form, stream), expected, atol=2e-4)


def test_sar_recovers_from_collapse():
    stream = 3.5 * np.random.default_rng(0).normal(size=(3, B, K)).astype(np.float32)
    stream[0, :, 0] = 16  # every prediction is certain
    expected, recoveries = by_hand("sar", "original", stream)
    assert recoveries == 1
    np.testing.assert_allclose(adapted("sar", "original", stream), expected, atol=2e-4)


def test_fisher_information_is_the_mean_square_of_each_batchs_mean_gradient():
    batches = np.random.default_rng(0).normal(size=(3, B, K)).astype(np.float32)
    slope = softmax(batches, axis=2) - np.eye(K)[batches.argmax(axis=2)]
    params = tree(SOURCE) | {"frozen": jnp.ones(2)}
    fisher = tta_jax.fisher_information(apply, params, batches, microbatch_size=3)
    np.testing.assert_allclose(fisher["norm"]["scale"], ((slope * batches).mean(1) ** 2).mean(0), atol=1e-7)
    np.testing.assert_allclose(fisher["norm"]["bias"], (slope.mean(1) ** 2).mean(0), atol=1e-7)
    assert fisher["frozen"] is None
