"""The JAX contestants in private training and in drawing noise: ours, its peers, and no privacy."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from dp_jax._random import fresh_keys, normal_noise

from races import inputs, training_losses
from races.timing import Runner

Loss = Callable[[Any, Any], jax.Array]
Gradient = Callable[[Any, Any], Any]  # from the parameters and a batch


def _training(model: str, gradient_of: Callable[[Loss], Gradient], noise: Any) -> Runner:
    weights, tx = inputs.training_weights(model), optax.chain(noise, optax.sgd(inputs.LEARNING_RATE))
    arrays = weights, training_losses.frozen_weights(model), inputs.training_batch(model)
    params, frozen, batch = jax.tree.map(jnp.array, arrays)

    def step(carry: Any, frozen: Any, batch: Any) -> Any:
        params, state = carry
        gradient = gradient_of(lambda params, example: training_losses.loss(frozen | params, example))
        updates, state = tx.update(gradient(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    carries, compiled = [(params, tx.init(params))], jax.jit(step, donate_argnums=0)
    return Runner(
        lambda: carries.append(jax.block_until_ready(compiled(carries.pop(), frozen, batch))),
        lambda: inputs.update((weights[name], np.array(value)) for name, value in carries[0][0].items()),
    )


def ours(model: str, microbatch: int | None) -> Runner:
    size = inputs.TRAINING_BATCH[model]
    mechanism = dp_jax.Gaussian(
        clip_norm=inputs.CLIP_NORM, noise_multiplier=inputs.NOISE_MULTIPLIER, batch_size=size
    )
    clipped = functools.partial(dp_jax.clipped_grad, mechanism=mechanism, microbatch_size=microbatch)
    return _training(model, clipped, dp_jax.private_mean(mechanism))


def not_private(model: str, microbatch: int | None) -> Runner:
    size = inputs.TRAINING_BATCH[model]

    def gradient_of(loss: Loss) -> Gradient:
        gradient = jax.grad(lambda params, batch: jax.vmap(loss, (None, 0))(params, batch).sum() / size)
        return optax.microbatch(gradient, 1, microbatch) if microbatch else gradient

    return _training(model, gradient_of, optax.scale(1e-3))  # whole unclipped steps would diverge


def jax_privacy(model: str, microbatch: int | None) -> Runner:
    peer, size = importlib.import_module("jax_privacy"), inputs.TRAINING_BATCH[model]
    clipped = functools.partial(
        peer.clipped_grad,
        l2_clip_norm=inputs.CLIP_NORM,
        normalize_by=size,
        keep_batch_dim=False,
        microbatch_size=microbatch,
    )
    deviation = inputs.NOISE_MULTIPLIER * inputs.CLIP_NORM / size
    return _training(model, clipped, peer.noise_addition.gaussian_privatizer(stddev=deviation, prng_key=0))


def optax_contrib(model: str) -> Runner:
    noise = optax.contrib.differentially_private_aggregate(inputs.CLIP_NORM, inputs.NOISE_MULTIPLIER, key=0)
    return _training(model, lambda loss: jax.vmap(jax.grad(loss), (None, 0)), noise)


def noise(size: int, secure: bool) -> Runner:
    key = fresh_keys.fresh_key() if secure else jax.random.key(0)
    draw = jax.jit(
        lambda key: normal_noise.normal(key, size)[1] if secure else jax.random.normal(key, (size,))
    )
    return Runner(lambda: draw(key).block_until_ready())
