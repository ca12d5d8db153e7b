"""Fits the sender and the head together, through noise with the same law as a release's. Not private."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _dp_io import terminal
from nvdp_jax._bounds import Bounds, Cap
from nvdp_jax._network import Head, Packed, Sender
from nvdp_jax._nvib import dirichlet_kl, gaussian_kl
from nvdp_jax._posterior import Posterior, Sample, sample
from nvdp_jax._release import release
from nvdp_jax._rows import States
from nvdp_jax._tasks import Loss

_EPOCHS = 8
_LEAST_STEPS = 300  # a small table needs more passes
_BATCH_SIZE = 64
_DRAWS = 8  # of noise for each row of a batch; they cost little beside the row's tokens
_LEARNING_RATE = 5e-3
_DROPOUT = 0.15
_WARM_UP = 0.06
_KL_WEIGHT = 1e-3
_COSINES = 4096
# A cap's first steps see at most the noise of this epsilon a slot: under more, a worse classifier is found.
_GENTLE_EPSILON, _GENTLE_SHARE = 8.0, 0.4
# Flattened, AdamW compiles as one kernel instead of one for each tensor.
_DIRECTION = optax.flatten(optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(0.1)))


def fit(
    states: Sequence[States],
    goals: np.ndarray,
    loss: Loss,
    *,
    sender: Sender,
    epochs: int | None,
    insecure_seed: int | None,
) -> tuple[Any, Any]:
    """The variables of `Sender` and of `Head`, from each row's states and the goal of its outputs."""
    # Training promises no privacy, so its randomness need not be secret.
    random = np.random.default_rng(insecure_seed)
    batches = _batches(random, len(states), epochs)
    steps, width = len(batches), states[0].values.shape[-1]
    capacity = np.array([len(row.values) for row in states])[batches].sum(axis=1).max()
    networks = sender, Head(goals.shape[1])
    constants = _standardiser([row.values for row in states])
    gentle = real = None
    if isinstance(cap := sender.mechanism.limits, Cap):
        wider = dataclasses.replace(cap, epsilon=max(cap.epsilon, _GENTLE_EPSILON * cap.slots))
        gentle, real = cap_cosines(wider, insecure_seed), cap_cosines(cap, insecure_seed)
    params, moments, key = _start(networks, width, random.integers(2**31))
    for step, rows in enumerate(terminal.progress(batches, "Training")):
        rate = _LEARNING_RATE * min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
        gain = (random.random((len(rows), width)) >= _DROPOUT) / np.float32(1 - _DROPOUT)
        batch = _packed([states[row] for row in rows], capacity), gain, goals[rows]
        cosines = gentle if step < _GENTLE_SHARE * steps else real
        params, moments, key = _step(networks, loss, params, moments, key, constants, cosines, batch, rate)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise ValueError("training gave weights that are not finite; check the encoder's checkpoint")
    return {"params": params["sender"], "constants": constants}, {"params": params["head"]}


def gists(states: Sequence[States]) -> np.ndarray:
    """The goals of a task-agnostic model: each row's mean state, centred and of unit size."""
    means = np.stack([row.values.mean(axis=0, dtype=np.float32) for row in states])
    means -= means.mean(axis=0)
    # Short rows have the longest means, and would otherwise take most of the release.
    return means / np.sqrt(np.mean(means**2, axis=1, keepdims=True) + 1e-12)


def _standardiser(states: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """One scale serves all coordinates, because an encoder can have constant ones."""
    tokens = sum(map(len, states))
    centre = sum(row.sum(axis=0, dtype=np.float64) for row in states) / tokens
    variance = sum(np.square(row - centre).mean(axis=1).sum() for row in states) / tokens
    return {"centre": np.asarray(centre, np.float32), "scale": np.asarray(np.sqrt(variance), np.float32)}


def _batches(random: np.random.Generator, rows: int, epochs: int | None) -> np.ndarray:
    """Row numbers [steps, batch size]. An epoch's last batch is filled up with its first rows."""
    size = min(_BATCH_SIZE, rows)
    per_epoch = math.ceil(rows / size)
    epochs = epochs or max(_EPOCHS, math.ceil(_LEAST_STEPS / per_epoch))
    return np.concatenate([np.resize(random.permutation(rows), (per_epoch, size)) for _ in range(epochs)])


def _packed(rows: Sequence[States], capacity: int) -> Packed:
    owner = np.repeat(np.arange(len(rows)), [len(row.values) for row in rows])
    values, second = map(np.concatenate, zip(*rows, strict=True))
    spare = (0, capacity - len(owner))
    return Packed(
        np.pad(values, (spare, (0, 0))), np.pad(owner, spare, constant_values=-1), np.pad(second, spare)
    )


def cap_cosines(cap: Cap, insecure_seed: int | None) -> jax.Array:
    """Cosines between an input and its real releases. Their law is the same for every input."""
    pole = jnp.zeros((_COSINES, cap.slots, cap.dim)).at[..., 0].set(1.0)
    return release(Posterior(pole, pole), cap, insecure_seed=insecure_seed).z[..., 0].ravel()


def cap_sample(key: jax.Array, direction: jax.Array, cosines: jax.Array) -> jax.Array:
    """A draw around unit vectors [..., d] that is differentiable in them: a cosine, and a uniform bearing."""
    cosine_key, bearing_key = jax.random.split(key)
    cosine = jax.random.choice(cosine_key, cosines, (*direction.shape[:-1], 1))
    bearing = jax.random.normal(bearing_key, direction.shape)
    bearing -= direction * jnp.sum(bearing * direction, axis=-1, keepdims=True)
    bearing *= jax.lax.rsqrt(jnp.sum(bearing**2, axis=-1, keepdims=True) + 1e-12)
    return cosine * direction + jnp.sqrt(1 - cosine**2) * bearing


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(networks: tuple[Sender, Head], width: int, seed: int) -> tuple[Any, Any, jax.Array]:
    sender, head = networks
    sender_key, head_key, key = jax.random.split(jax.random.key(seed), 3)
    posterior: Any
    row = States(np.zeros((1, width)), np.zeros(1, bool))
    posterior, variables = sender.init_with_output(sender_key, _packed([row], 1), 1)
    params = {"sender": variables["params"], "head": head.init(head_key, Sample(posterior.mean))["params"]}
    return params, _DIRECTION.init(params), key


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    networks: tuple[Sender, Head],
    row_loss: Loss,
    params: Any,
    moments: Any,
    key: jax.Array,
    constants: Any,
    cosines: Any,
    batch: tuple[Packed, jax.Array, jax.Array],
    rate: float,
) -> tuple[Any, Any, jax.Array]:
    (sender, head), (tokens, gain, goals) = networks, batch
    mechanism = sender.mechanism
    key, noise_key = jax.random.split(key)

    def loss(params: Any) -> jax.Array:
        variables = {"params": params["sender"], "constants": constants}
        posterior: Any = sender.apply(variables, tokens, len(goals), gain)
        copies = jax.tree.map(lambda field: jnp.broadcast_to(field, (_DRAWS, *field.shape)), posterior)
        if isinstance(mechanism.limits, Bounds):
            noisy = sample(noise_key, copies)
        elif isinstance(mechanism.limits, Cap):
            noisy = Sample(cap_sample(noise_key, copies.mean, cosines))
        else:
            noisy = Sample(copies.mean)
        outputs: Any = head.apply({"params": params["head"]}, noisy)
        total = row_loss(outputs, goals).mean()
        if mechanism.name == "nvib":
            total += _KL_WEIGHT * jnp.mean(gaussian_kl(posterior) + dirichlet_kl(posterior))
        return total

    direction, moments = _DIRECTION.update(jax.grad(loss)(params), moments, params)
    return jax.tree.map(lambda param, change: param - rate * change, params, direction), moments, key
