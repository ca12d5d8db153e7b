"""Trains a certified model's sender and head on the stored states of a frozen encoder. Not private."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._columns.input_columns import States
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._networks.pooling import Packed, SenderNetwork
from nvdp_jax._privacy.limits import Sampler
from nvdp_jax._privacy.posteriors import Posterior
from nvdp_jax._training.certified_objective import (
    CertifiedObjective,
    TokenBatch,
    Weights,
    adamw,
    trained_weights,
)
from nvdp_jax._training.optimisation import State, update

_EPOCHS = 8
_LEAST_STEPS = 300  # a small table needs more passes
_BATCH_SIZE = 64
_LEARNING_RATE = 5e-3
_DROPOUT = 0.15


def fit(
    objective: CertifiedObjective,
    states: Sequence[States],
    goals: np.ndarray,
    *,
    epochs: int | None,
    insecure_seed: int | None,
) -> Weights:
    """Trains on each row's states, so that the head's outputs approach its `goals`."""
    # Training promises no privacy, so its randomness need not be secret.
    random, devices = np.random.default_rng(insecure_seed), LocalDevices()
    batches = _batches(random, len(states), epochs)
    steps, width = len(batches), states[0].values.shape[-1]
    lengths = np.array([len(row.values) for row in states])
    capacity = devices.multiple(lengths[batches].sum(axis=1).max())
    constants = _standardiser([row.values for row in states])
    sampler_at = objective.sampler_schedule(steps)
    state, key = devices.copy(_init(objective, width, random.integers(2**31)))
    for index, rows in enumerate(messages.progress(batches, "Training")):
        dropout = (random.random((len(rows), width)) >= _DROPOUT) / np.float32(1 - _DROPOUT)
        tokens = devices.split(_packed([states[row] for row in rows], capacity))
        batch = TokenBatch(tokens, goals[rows], dropout)
        state, key = _step(
            objective, state, key, batch, constants=constants, sampler=sampler_at(index), steps=steps
        )
    return trained_weights(devices.collect(state.params), constants)


def posteriors(sender: CertifiedSender, states: Sequence[States]) -> Posterior:
    """The rows' posteriors, for measuring a sender. Unlike a release's, the rows are not kept apart."""
    parts = [states[start : start + _BATCH_SIZE] for start in range(0, len(states), _BATCH_SIZE)]
    longest = max(sum(len(row.values) for row in part) for part in parts)
    capacity = 1 << (longest - 1).bit_length()  # so that few programs are compiled
    found = [
        jax.device_get(_send(sender.network, sender.variables, _packed(part, capacity))) for part in parts
    ]
    whole: Posterior = jax.tree.map(lambda *fields: np.concatenate(fields)[: len(states)], *found)
    return whole


@functools.partial(jax.jit, static_argnums=0)
def _send(network: SenderNetwork, variables: Any, tokens: Packed) -> Any:
    return network.apply(variables, tokens, _BATCH_SIZE)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(objective: CertifiedObjective, width: int, seed: int) -> tuple[State, jax.Array]:
    params, key = objective.init(width, seed)
    return State(params, adamw(_LEARNING_RATE, steps=1).init(params)), key  # the same for any `steps`


@functools.partial(jax.jit, static_argnums=0)
def _step(
    objective: CertifiedObjective,
    state: State,
    key: jax.Array,
    batch: TokenBatch,
    *,
    constants: Any,
    sampler: Sampler,
    steps: int,
) -> tuple[State, jax.Array]:
    key, noise_key = jax.random.split(key)
    gradient = jax.grad(objective.loss)(state.params, noise_key, batch, constants=constants, sampler=sampler)
    return update(adamw(_LEARNING_RATE, steps), state, gradient), key


def _standardiser(states: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The tokens' mean and deviation. All coordinates share one deviation, because some may be constant."""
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
    """The rows' tokens end to end, padded to `capacity` tokens."""
    owner = np.repeat(np.arange(len(rows)), [len(row.values) for row in rows])
    padding = (0, capacity - len(owner))
    return Packed(
        np.pad(np.concatenate([row.values for row in rows]), (padding, (0, 0))),
        np.pad(owner, padding, constant_values=-1),
        np.pad(np.concatenate([row.second for row in rows]), padding),
    )
