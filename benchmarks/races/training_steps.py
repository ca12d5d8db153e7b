"""The JAX contestants in private training and in drawing noise: ours, jax-privacy and optax.contrib."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from dp_jax._random import fresh_keys, normal_noise

from races import inputs
from races.timing import Runner


def loss(weights: dict[str, jax.Array], example: tuple[jax.Array, jax.Array]) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}_w"] + weights[f"{name}_b"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * weights[f"{name}_scale"] + weights[f"{name}_b"]

    x, label = example
    if "words" in weights:
        x = weights["words"][x] + weights["places"]
        for i in range(inputs.BLOCKS):
            qkv = dense(f"qkv{i}", norm(f"first{i}", x)).reshape(len(x), 3, inputs.HEADS, -1)
            x += dense(f"out{i}", jax.nn.dot_product_attention(*qkv.swapaxes(0, 1)).reshape(x.shape))
            x += dense(f"down{i}", jax.nn.relu(dense(f"up{i}", norm(f"second{i}", x))))
        logits = dense("head", x.mean(axis=0))
    else:
        for i in range(len(inputs.MLP_WIDTHS) - 1):
            logits = dense(f"layer{i}", x)
            x = jax.nn.relu(logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, label)


def _training(model: str, gradient: Callable[[Any, Any], Any], noise: Any) -> Runner:
    weights, tx = inputs.training_weights(model), optax.chain(noise, optax.sgd(inputs.LEARNING_RATE))
    params, batch = jax.tree.map(jnp.array, (weights, inputs.training_batch(model)))

    def step(carry: Any, batch: Any) -> Any:
        params, state = carry
        updates, state = tx.update(gradient(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    carries, compiled = [(params, tx.init(params))], jax.jit(step, donate_argnums=0)
    return Runner(
        lambda: carries.append(jax.block_until_ready(compiled(carries.pop(), batch))),
        lambda: inputs.update((weights[name], np.array(value)) for name, value in carries[0][0].items()),
    )


def ours(model: str, microbatch: int | None) -> Runner:
    mechanism = dp_jax.Gaussian(
        clip_norm=inputs.CLIP_NORM, noise_multiplier=inputs.NOISE_MULTIPLIER, batch_size=inputs.TRAINING_BATCH
    )
    gradient = dp_jax.clipped_grad(loss, mechanism, microbatch_size=microbatch)
    return _training(model, gradient, dp_jax.private_mean(mechanism))


def jax_privacy(model: str, microbatch: int | None) -> Runner:
    peer = importlib.import_module("jax_privacy")
    gradient = peer.clipped_grad(
        loss,
        l2_clip_norm=inputs.CLIP_NORM,
        normalize_by=inputs.TRAINING_BATCH,
        keep_batch_dim=False,
        microbatch_size=microbatch,
    )
    deviation = inputs.NOISE_MULTIPLIER * inputs.CLIP_NORM / inputs.TRAINING_BATCH
    return _training(model, gradient, peer.noise_addition.gaussian_privatizer(stddev=deviation, prng_key=0))


def optax_contrib(model: str) -> Runner:
    noise = optax.contrib.differentially_private_aggregate(inputs.CLIP_NORM, inputs.NOISE_MULTIPLIER, key=0)
    return _training(model, jax.vmap(jax.grad(loss), (None, 0)), noise)


def noise(size: int, secure: bool) -> Runner:
    key = fresh_keys.fresh_key() if secure else jax.random.key(0)
    draw = jax.jit(
        lambda key: normal_noise.normal(key, size)[1] if secure else jax.random.normal(key, (size,))
    )
    return Runner(lambda: draw(key).block_until_ready())
