"""Trains a network on padded batches of an encoder's states, and the encoder too unless frozen. Not private.

The recipe is that of arXiv 2601.02307: Adam, a linear schedule with a warm-up, and a gradient norm of 1.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._columns import input_columns
from nvdp_jax._training.fine_tuning_objectives import Objective
from nvdp_jax._training.optimisation import State, update, warm_up_then_decay
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder, Inputs, Item, LengthBucket, Transformer, by_length

_BATCH_SIZE = 32
# On each device. A batch's gradient is summed over microbatches, so memory does not grow with length.
_MICROBATCH_TOKENS = 1024
_RECEIVER_RATE = 3e-3
_PATIENCE = 3  # epochs without improvement before training stops
_HELD_OUT_SHARE, _LEAST_TO_HOLD_OUT = 0.1, 200


class Tuned(NamedTuple):
    encoder: Encoder
    params: Any
    non_finite_steps: int


def default_rate(width: int, *, frozen: bool) -> float:
    """The papers' 2e-5 for BERT's sizes. Narrower encoders, and new layers trained alone, need more."""
    return min(2e-5 * max(1, 768 / width) ** 1.5 * (10 if frozen else 1), 2e-3)


def require_tunable(encoder: str | Path | Encoder) -> None:
    """Refuses an encoder that runs as a graph. Given a checkpoint's name, it reads only its settings."""
    architecture = encoder.architecture if isinstance(encoder, Encoder) else _load.identify(encoder)[0]
    if not architecture.tunable:
        raise ValueError(
            "this encoder runs as a frozen graph, and only the weights of the model types 'bert', 'roberta' "
            "and 'wav2vec2' can be fine-tuned; leave out --fine-tune, or give a published model --freeze"
        )


def tune(
    objective: Objective,
    encoder: Encoder,
    items: Sequence[Item],
    goals: np.ndarray,
    *,
    layers: tuple[int, ...],
    frozen: bool,
    epochs: int,
    rate: float,
    insecure_seed: int | None,
) -> Tuned:
    """Minimises `objective`. A step whose gradient is not finite is skipped and counted.

    With enough epochs and rows, it holds some rows out, stops early, and keeps the epoch best on them.
    """
    if not frozen:
        require_tunable(encoder)
    random, devices = np.random.default_rng(insecure_seed), LocalDevices()
    stops_early = epochs > _PATIENCE and len(items) >= _LEAST_TO_HOLD_OUT
    held_out_count = round(_HELD_OUT_SHARE * len(items)) if stops_early else 0
    held_out, rows = np.split(random.permutation(len(items)), [held_out_count])
    lengths = np.array([encoder.bucket(item.length) for item in items])
    epoch_batches = [list(_batches(_microbatches(random, rows, lengths, devices))) for _ in range(epochs)]
    steps = sum(map(len, epoch_batches))
    forward = (
        _frozen_forward(encoder, items, layers) if frozen else _live_forward(encoder, items, layers, devices)
    )

    def differentiate(params: Any, microbatch: LengthBucket, remaining: float) -> tuple[Any, Any, Any, Any]:
        """What `_gradient` gives for a microbatch, and the encoder's backward pass."""
        states, mask, backward = forward(params["encoder"], microbatch)
        # The network is slow to compile and quick to run, so lengths are padded to a power of two.
        padding = ((0, 0), (0, 2 ** math.ceil(math.log2(microbatch.length)) - microbatch.length))
        states, mask = jnp.pad(states, (*padding, (0, 0))), np.pad(mask, padding)
        targets = np.pad(goals[microbatch.rows], ((0, microbatch.size - len(microbatch.rows)), (0, 0)))
        batch, seed = devices.split((states, mask, targets)), random.integers(2**31)
        loss, of_network, of_states = _gradient(
            objective, frozen, params["network"], batch, seed=seed, remaining=remaining
        )
        return loss, of_network, of_states, backward

    def gradient(params: Any, microbatch: LengthBucket, remaining: float) -> Any:
        _, of_network, of_states, backward = differentiate(params, microbatch, remaining)
        return {"encoder": backward(of_states), "network": of_network}

    def step(state: State, batch: list[LengthBucket], count: int) -> State:
        gradients = (gradient(state.params, microbatch, 1 - count / steps) for microbatch in batch)
        total, size = functools.reduce(_add, gradients), sum(len(microbatch.rows) for microbatch in batch)
        # Waiting keeps later steps, each with a gradient as large as the encoder, from queueing up.
        return jax.block_until_ready(_update(state, total, rows=size, rate=rate, count=count, steps=steps))

    # The steps donate their parameters, so the caller's encoder is copied.
    params: Any = devices.copy({"encoder": None if frozen else jax.tree.map(jnp.array, encoder.params)})
    states, mask, _ = forward(params["encoder"], epoch_batches[0][0][0])
    params["network"] = jax.jit(objective.init)(jax.random.key(random.integers(2**31)), states, mask)
    state = devices.copy(State(params, _optimiser(rate, count=0, steps=steps).init(params)))
    taken, best_params, best_loss, best_epoch = 0, None, math.inf, 0
    for epoch, batches in enumerate(epoch_batches, 1):
        for batch in messages.progress(batches, f"Epoch {epoch} of {epochs}"):
            state = step(state, batch, taken)
            taken += 1
        if stops_early:
            microbatches = _microbatches(random, held_out, lengths, devices)
            loss = sum(float(differentiate(state.params, microbatch, 0.0)[0]) for microbatch in microbatches)
            if loss < best_loss:
                best_params, best_loss, best_epoch = jax.tree.map(jnp.array, state.params), loss, epoch
            elif epoch - best_epoch == _PATIENCE:
                break
    skipped = int(state.optimiser.total_notfinite)
    if skipped == taken:
        raise ValueError("no training step had a finite gradient; check the encoder's checkpoint")
    if skipped:
        messages.warn(
            f"{skipped} of {taken} training steps had a gradient that was not finite, and were skipped"
        )
    params = devices.collect(best_params or state.params)
    tuned = encoder if frozen else dataclasses.replace(encoder, params=params["encoder"])
    return Tuned(tuned, params["network"], skipped)


def _microbatches(
    random: np.random.Generator, rows: np.ndarray, lengths: np.ndarray, devices: LocalDevices
) -> list[LengthBucket]:
    """The rows in a random order, in groups of one padded length each."""

    def size_for(length: int) -> int:
        per_device = 2 ** math.floor(math.log2(max(_MICROBATCH_TOKENS // length, 1)))
        return devices.multiple(min(_BATCH_SIZE, devices.count * per_device))

    groups = list(by_length({int(row): int(lengths[row]) for row in random.permutation(rows)}, size_for))
    return [groups[index] for index in random.permutation(len(groups))]


def _batches(microbatches: Sequence[LengthBucket]) -> Iterator[list[LengthBucket]]:
    batch: list[LengthBucket] = []
    for microbatch in microbatches:
        batch.append(microbatch)
        if sum(len(member.rows) for member in batch) >= _BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


# From the encoder's parameters and a microbatch to its states, their mask, and the encoder's backward pass.
_Forward = Callable[[Any, LengthBucket], tuple[Any, np.ndarray, Callable[[Any], Any]]]


def _frozen_forward(encoder: Encoder, items: Sequence[Item], layers: tuple[int, ...]) -> _Forward:
    cached = input_columns.states(encoder, items, layers)

    def forward(_: None, microbatch: LengthBucket) -> tuple[Any, np.ndarray, Callable[[Any], None]]:
        states = np.zeros((microbatch.size, microbatch.length, encoder.width), np.float32)
        mask = np.zeros(states.shape[:2], bool)
        for index, row in enumerate(microbatch.rows):
            used = np.s_[index, : len(cached[row].values)]
            states[used], mask[used] = cached[row].values, True
        return states, mask, lambda _: None

    return forward


def _live_forward(
    encoder: Encoder, items: Sequence[Item], layers: tuple[int, ...], devices: LocalDevices
) -> _Forward:
    def forward(params: Any, microbatch: LengthBucket) -> tuple[Any, np.ndarray, Callable[[Any], Any]]:
        rows, size, length = microbatch
        inputs = encoder.collate([items[row] for row in rows], rows=size, length=length)
        states, vjp = _states_and_vjp(encoder.network, layers, params, devices.split(inputs))
        return states, inputs.mask, lambda gradient: _backward(vjp, gradient[:, :length])

    return forward


# The encoder is compiled apart from the network above it, so that every objective shares its programs.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _states_and_vjp(network: Transformer, layers: tuple[int, ...], params: Any, inputs: Inputs) -> Any:
    return jax.vjp(lambda params: network.states(params, inputs, layers), params)


@jax.jit
def _backward(vjp: Any, gradient: jax.Array) -> Any:
    return vjp(gradient)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradient(
    objective: Objective, frozen: bool, params: Any, batch: Any, *, seed: int, remaining: float
) -> Any:
    """The summed validation loss, and the training loss's gradients in `params` and in the states."""
    states, mask, goals = batch

    def summed(params: Any, states: jax.Array) -> tuple[jax.Array, ...]:
        losses = objective.losses(params, jax.random.key(seed), states, mask, goals, remaining)
        return tuple(jnp.sum(loss, where=mask.any(axis=1)) for loss in losses)

    (of_params, of_states), loss = jax.grad(summed, (0, 1), has_aux=True)(params, states)
    return loss, of_params, None if frozen else of_states


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, gradient: Any) -> Any:
    return optax.tree.add(total, gradient)


def _optimiser(rate: float, *, count: int, steps: int) -> optax.GradientTransformation:
    """The optimiser at step `count`. That includes skipped steps, which optax's own count leaves out."""

    def clipped_adam(peak: float) -> optax.GradientTransformation:
        schedule = warm_up_then_decay(peak, steps)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(lambda _: schedule(count)))

    def groups(params: Any) -> Any:
        network = {name: "receiver" if name == "receiver" else "model" for name in params["network"]}
        return {"encoder": None if params["encoder"] is None else "model", "network": network}

    # Each group is clipped alone, so that our receiver does not change the published model's steps.
    grouped = optax.partition({"model": clipped_adam(rate), "receiver": clipped_adam(_RECEIVER_RATE)}, groups)
    return optax.apply_if_finite(grouped, max_consecutive_errors=steps)


@functools.partial(jax.jit, donate_argnums=0)
def _update(state: State, total: Any, *, rows: int, rate: float, count: int, steps: int) -> State:
    return update(_optimiser(rate, count=count, steps=steps), state, optax.tree.scale(1 / rows, total))
