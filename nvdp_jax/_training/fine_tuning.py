"""Training a network on padded batches of an encoder's states, with or without the encoder. Not private.

The recipe is that of arXiv 2601.02307: Adam, a linear schedule with a warm-up, and a gradient norm of 1.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._columns import input_columns
from nvdp_jax._networks.pooling import masked_mean
from nvdp_jax._tasks import Loss
from nvdp_jax._training import frozen_encoder
from nvdp_jax.encoders._encoder import Encoder, Inputs, Item, LengthBucket, Transformer, by_length

_BATCH_SIZE = 32
_TOKENS_AT_ONCE = 1024  # on a device; a batch is summed from parts, so memory does not grow with length
_RECEIVER_RATE = 3e-3
_PATIENCE = 3
_HELD_OUT, _LEAST_TO_HOLD_OUT = 0.1, 200
_ADAM = optax.scale_by_adam()


class Objective(Protocol):
    """A hashable network with its loss. Its parameters under "receiver" have a faster rate of their own."""

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any: ...

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: jax.Array, left: float
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's loss for training, and for choosing an epoch. `left` is the share of steps to come."""


@dataclasses.dataclass(frozen=True)
class Probe:
    """A linear head on the mean state, through which an encoder is fine-tuned."""

    outputs: int
    loss: Loss

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        dense = nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)
        return {"receiver": dense.init(key, states[:, 0])}

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: jax.Array, left: float
    ) -> tuple[jax.Array, jax.Array]:
        outputs: Any = nn.Dense(self.outputs).apply(params["receiver"], masked_mean(states, mask))
        return (losses := self.loss(outputs, goals)), losses


class Tuned(NamedTuple):
    encoder: Encoder
    params: Any
    non_finite_steps: int


def default_rate(width: int, *, frozen: bool) -> float:
    """The papers' 2e-5 for BERT's sizes. Narrower encoders, and new layers trained alone, need more."""
    return min(2e-5 * max(1, 768 / width) ** 1.5 * (10 if frozen else 1), 2e-3)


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
    """A step whose gradient is not finite is skipped and counted.

    With more epochs than its patience, training holds some rows out, and keeps the epoch best on them.
    """
    random, devices = np.random.default_rng(insecure_seed), LocalDevices()
    order = random.permutation(len(items))
    stops_early = epochs > _PATIENCE and len(items) >= _LEAST_TO_HOLD_OUT
    held, rows = np.split(order, [round(_HELD_OUT * len(items)) * stops_early])
    lengths = np.array([encoder.bucket(item.length) for item in items])
    plan = [list(_batches(_parts(random, rows, lengths, devices))) for _ in range(epochs)]
    steps, step = sum(map(len, plan)), 0
    forward = (
        _frozen_states(encoder, items, layers) if frozen else _live_states(encoder, items, layers, devices)
    )

    def run(params: Any, part: LengthBucket, left: float) -> tuple[jax.Array, Callable[[], Any]]:
        """A part's summed validation loss, and a function that gives its summed gradient."""
        states, mask, pull = forward(params["encoder"], part)
        # The network is slow to compile and quick to run, so neighbouring lengths share one shape.
        spare = ((0, 0), (0, (1 << (part.length - 1).bit_length()) - part.length))
        states, mask = jnp.pad(states, (*spare, (0, 0))), np.pad(mask, spare)
        padded = np.pad(goals[part.rows], ((0, part.size - len(part.rows)), (0, 0)))
        rows, seed = devices.split((states, mask, padded)), random.integers(2**31)
        loss, (own, back) = _gradient(objective, frozen, params["network"], *rows, seed, left)
        return loss, lambda: {"encoder": pull(back), "network": own}

    params: Any = devices.copy({"encoder": None if frozen else jax.tree.map(jnp.array, encoder.params)})
    states, mask, _ = forward(params["encoder"], plan[0][0][0])
    params["network"] = jax.jit(objective.init)(jax.random.key(random.integers(2**31)), states, mask)
    (params, moments), skipped = devices.copy((params, _ADAM.init(params))), 0
    best, least, waited = None, math.inf, 0
    for epoch, batches in enumerate(plan, 1):
        for batch in messages.progress(batches, f"Epoch {epoch} of {epochs}"):
            left = 1 - step / steps
            total = functools.reduce(_add, (run(params, part, left)[1]() for part in batch))
            pace = frozen_encoder.schedule(1.0, steps)(step)
            size = sum(len(part.rows) for part in batch)
            params, moments, finite = _update(
                params, moments, total, size, pace * rate, pace * _RECEIVER_RATE
            )
            skipped, step = skipped + (not finite), step + 1
        if stops_early:
            error = sum(float(run(params, part, 0.0)[0]) for part in _parts(random, held, lengths, devices))
            best, least, waited = (
                (jax.tree.map(jnp.array, params), error, 0) if error < least else (best, least, waited + 1)
            )
            if waited == _PATIENCE:
                break
    if skipped == step:
        raise ValueError("no training step had a finite gradient; check the encoder's checkpoint")
    if skipped:
        messages.warn(
            f"{skipped} of {step} training steps had a gradient that was not finite, and were skipped"
        )
    params = devices.collect(best or params)
    tuned = encoder if frozen else dataclasses.replace(encoder, params=params["encoder"])
    return Tuned(tuned, params["network"], skipped)


def _parts(
    random: np.random.Generator, rows: np.ndarray, lengths: np.ndarray, devices: LocalDevices
) -> list[LengthBucket]:
    """The rows in a random order, in parts of one padded length each."""

    def size_for(length: int) -> int:
        fitting = 1 << max(_TOKENS_AT_ONCE // length, 1).bit_length() - 1
        return devices.multiple(min(_BATCH_SIZE, devices.count * fitting))

    parts = list(by_length({int(row): int(lengths[row]) for row in random.permutation(rows)}, size_for))
    return [parts[index] for index in random.permutation(len(parts))]


def _batches(parts: Sequence[LengthBucket]) -> Iterator[list[LengthBucket]]:
    batch: list[LengthBucket] = []
    for index, part in enumerate(parts, 1):
        batch.append(part)
        if sum(len(member.rows) for member in batch) >= _BATCH_SIZE or index == len(parts):
            yield batch
            batch = []


# From the encoder's parameters and a part, to states, their mask and the function that pulls a gradient back.
_Forward = Callable[[Any, LengthBucket], tuple[Any, np.ndarray, Callable[[Any], Any]]]


def _frozen_states(encoder: Encoder, items: Sequence[Item], layers: tuple[int, ...]) -> _Forward:
    cached = input_columns.states(encoder, items, layers)

    def forward(_: None, part: LengthBucket) -> tuple[Any, np.ndarray, Callable[[Any], None]]:
        states = np.zeros((part.size, part.length, encoder.width), np.float32)
        mask = np.zeros(states.shape[:2], bool)
        for index, row in enumerate(part.rows):
            used = np.s_[index, : len(cached[row].values)]
            states[used], mask[used] = cached[row].values, True
        return states, mask, lambda _: None

    return forward


def _live_states(
    encoder: Encoder, items: Sequence[Item], layers: tuple[int, ...], devices: LocalDevices
) -> _Forward:
    def forward(params: Any, part: LengthBucket) -> tuple[Any, np.ndarray, Callable[[Any], Any]]:
        inputs = encoder.collate([items[row] for row in part.rows], rows=part.size, length=part.length)
        states, pull = _states_and_pull(encoder.network, layers, params, devices.split(inputs))
        return states, inputs.mask, lambda gradient: _pull(pull, gradient[:, : part.length])

    return forward


# The encoder is compiled apart from the network above it, so that every objective shares its programs.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _states_and_pull(network: Transformer, layers: tuple[int, ...], params: Any, inputs: Inputs) -> Any:
    return jax.vjp(lambda params: network.states(params, inputs, layers), params)


@jax.jit
def _pull(pull: Any, gradient: jax.Array) -> Any:
    return pull(gradient)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradient(
    objective: Objective,
    frozen: bool,
    params: Any,
    states: jax.Array,
    mask: jax.Array,
    goals: jax.Array,
    seed: int,
    left: float,
) -> Any:
    def summed(params: Any, states: jax.Array) -> tuple[jax.Array, ...]:
        losses = objective.losses(params, jax.random.key(seed), states, mask, goals, left)
        return tuple(jnp.sum(loss, where=mask.any(axis=1)) for loss in losses)

    (own, back), loss = jax.grad(summed, (0, 1), has_aux=True)(params, states)
    return loss, (own, None if frozen else back)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, part: Any) -> Any:
    return optax.tree.add(total, part)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _update(params: Any, moments: Any, total: Any, rows: int, rate: float, receiver_rate: float) -> Any:
    def by_group(receiver: Any, other: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, _: receiver if path[1].key == "receiver" else other, params
        )

    # Each group is clipped alone, so that our receiver does not change the published model's steps.
    squares = [
        sum(
            jax.tree.leaves(
                jax.tree.map(lambda g, on: jnp.sum(g**2) * on, total, by_group(chosen, not chosen))
            )
        )
        for chosen in (True, False)
    ]
    finite = jnp.isfinite(sum(squares))
    scales = by_group(*(1 / jnp.maximum(rows, jnp.sqrt(square)) for square in squares))
    direction, next_moments = _ADAM.update(jax.tree.map(jnp.multiply, total, scales), moments)
    moved = jax.tree.map(lambda p, d, r: p - r * d, params, direction, by_group(receiver_rate, rate))
    return *optax.tree.where(finite, (moved, next_moments), (params, moments)), finite
