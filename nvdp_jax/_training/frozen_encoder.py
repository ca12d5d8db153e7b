"""Fits the sender and the head together, through noise with the same law as a release's. Not private."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._columns.input_columns import States
from nvdp_jax._networks.nvib import kl_dirichlet, kl_gaussian
from nvdp_jax._networks.pooling import Head, Packed, PoolingNetwork
from nvdp_jax._privacy.limits import Sampler
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._tasks import Loss

_EPOCHS = 8
_LEAST_STEPS = 300  # a small table needs more passes
_BATCH_SIZE = 64
_DRAWS = 8  # of noise for each row of a batch; they cost little beside the row's tokens
_LEARNING_RATE = 5e-3
_DROPOUT = 0.15
_WARM_UP = 0.06
_KL_WEIGHT = 1e-3
_GENTLE_SHARE = 0.4  # of the steps, during which a mechanism may train under less noise than it releases
# Flattened, AdamW compiles as one kernel instead of one for each tensor.
DIRECTION = optax.flatten(optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(0.1)))


def fit(
    states: Sequence[States],
    goals: np.ndarray,
    row_loss: Loss,
    *,
    sender: PoolingNetwork,
    epochs: int | None,
    insecure_seed: int | None,
) -> tuple[Any, Any]:
    """The variables of `PoolingNetwork` and of `Head`, from each row's states and the goal of its outputs."""
    # Training promises no privacy, so its randomness need not be secret.
    random, devices = np.random.default_rng(insecure_seed), LocalDevices()
    batches = _batches(random, len(states), epochs)
    steps, width = len(batches), states[0].values.shape[-1]
    capacity = devices.multiple(np.array([len(row.values) for row in states])[batches].sum(axis=1).max())
    networks = sender, Head(goals.shape[1])
    constants = _standardiser([row.values for row in states])
    rate_at, sampler_at = schedule(_LEARNING_RATE, steps), samplers(sender, steps)
    params, moments, key = devices.copy(start(networks, width, random.integers(2**31)))
    for step, rows in enumerate(messages.progress(batches, "Training")):
        gain = (random.random((len(rows), width)) >= _DROPOUT) / np.float32(1 - _DROPOUT)
        batch = devices.split(_packed([states[row] for row in rows], capacity)), gain, goals[rows]
        params, moments, key = _step(
            networks, row_loss, params, moments, key, constants, sampler_at(step), batch, rate_at(step)
        )
    return variables(devices.collect(params), constants)


def schedule(peak: float, steps: int) -> Callable[[int], float]:
    """A short warm-up, then a straight line down to 0."""
    return lambda step: peak * min((step + 1) / (_WARM_UP * steps), 1 - step / steps)


def samplers(sender: PoolingNetwork, steps: int) -> Callable[[int], Sampler]:
    """For each step, the noise that it trains under."""
    gentle, real = sender.mechanism.training_sampler(warm_up=True), sender.mechanism.training_sampler()
    return lambda step: gentle if step < _GENTLE_SHARE * steps else real


def variables(params: Any, constants: Any) -> tuple[Any, Any]:
    """Those of `PoolingNetwork` and of `Head`."""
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def start(networks: tuple[PoolingNetwork, Head], width: int, seed: int) -> tuple[Any, Any, jax.Array]:
    sender, head = networks
    sender_key, head_key, key = jax.random.split(jax.random.key(seed), 3)
    posterior: Any
    row = States(np.zeros((1, width)), np.zeros(1, bool))
    posterior, variables = sender.init_with_output(sender_key, _packed([row], 1), 1)
    params = {"sender": variables["params"], "head": head.init(head_key, Sample(posterior.mean))["params"]}
    return params, DIRECTION.init(params), key


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    networks: tuple[PoolingNetwork, Head],
    row_loss: Loss,
    params: Any,
    moments: Any,
    key: jax.Array,
    constants: Any,
    sampler: Any,
    batch: tuple[Packed, jax.Array, jax.Array],
    rate: float,
) -> tuple[Any, Any, jax.Array]:
    key, noise_key = jax.random.split(key)
    gradient = jax.grad(loss, argnums=2)(networks, row_loss, params, noise_key, constants, sampler, batch)
    direction, moments = DIRECTION.update(gradient, moments, params)
    return jax.tree.map(lambda param, change: param - rate * change, params, direction), moments, key


def loss(
    networks: tuple[PoolingNetwork, Head],
    row_loss: Loss,
    params: Any,
    key: jax.Array,
    constants: Any,
    sampler: Any,
    batch: tuple[Packed, Any, Any],
) -> jax.Array:
    """The mean loss of a batch of tokens, dropout gains and goals, over several draws of a release."""
    (sender, head), (tokens, gain, goals) = networks, batch
    mechanism = sender.mechanism
    posterior: Any = sender.apply(
        {"params": params["sender"], "constants": constants}, tokens, len(goals), gain
    )
    copies = jax.tree.map(lambda field: jnp.broadcast_to(field, (_DRAWS, *field.shape)), posterior)
    outputs: Any = head.apply({"params": params["head"]}, sampler(key, copies))
    total = row_loss(outputs, goals).mean()
    if mechanism.name == "nvib":
        total += _KL_WEIGHT * jnp.mean(kl_gaussian(posterior) + kl_dirichlet(posterior))
    return total
