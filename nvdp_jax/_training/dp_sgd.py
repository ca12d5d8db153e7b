"""Trains a certified model's sender and head by DP-SGD. A row reaches them only through noisy sums."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from _dp_io import messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._networks.pooling import Packed, unit_size
from nvdp_jax._privacy.limits import Sampler
from nvdp_jax._training.certified_objective import (
    CertifiedObjective,
    TokenBatch,
    Weights,
    adamw,
    trained_weights,
)
from nvdp_jax._training.dp_sgd_examples import PrivateExamples
from nvdp_jax._training.optimisation import State, update

_EPOCHS = 20
_BATCHES_AN_EPOCH, _LARGEST_BATCH = 8, 4096
_CENTRING_SHARE = 0.05  # of the steps, which estimate the mean state before training starts
_LEARNING_RATE = 1e-2
_MICROBATCH_SIZE = 32  # on each device
_SEEDED = "everything: the run was seeded, so its noise can be repeated"
_NOT_COVERED = (
    "the number of training rows, the columns' names, and the classes or score range as declared",
    "copies of a row, several rows from one person, and further runs on a row: each costs epsilon again",
    "whatever the encoder learned in its own training",
    "warnings, refusals, scores and running times that the operator sees",
)


def plan(rows: int, *, epsilon: float, delta: float, epochs: int | None, seed: int | None) -> dp_jax.Plan:
    """The plan for a table of this public length. Nothing in it depends on what the rows hold."""
    return dp_jax.Plan(
        records=rows,
        batch_size=min(math.ceil(rows / _BATCHES_AN_EPOCH), _LARGEST_BATCH),
        epochs=epochs or _EPOCHS,
        adjacency="replace_one",
        epsilon=epsilon,
        delta=delta,
        clip_norm=1.0,
        insecure_seed=seed,
    )


def record(plan: dp_jax.Plan) -> PrivacyRecord:
    """The guarantee of all that `fit` drew from `plan`."""
    settings = ("noise_multiplier", "clip_norm", "sampling_rate", "steps", "records")
    return PrivacyRecord(
        epsilon=plan.spent(),
        delta=plan.delta,
        adjacency=plan.adjacency,
        unit="row",
        mechanism={"name": "poisson_gaussian", **{name: getattr(plan, name) for name in settings}},
        not_covered=_NOT_COVERED if plan.insecure_seed is None else (_SEEDED, *_NOT_COVERED),
    )


def fit(objective: CertifiedObjective, examples: PrivateExamples, plan: dp_jax.Plan) -> Weights:
    """Spends the whole plan: its first steps on the mean state, and the rest on training."""
    devices, width = LocalDevices(), examples.means.shape[-1]
    batches = iter(plan.batches(examples, sharding=devices.sharding))
    steps = _training_steps(plan)
    centre = _centre(plan, batches, plan.steps - steps, width, devices)
    constants = {"centre": centre, "scale": np.ones((), np.float32)}
    sampler_at = objective.sampler_schedule(steps)
    params, _ = objective.init(width, np.random.default_rng(plan.insecure_seed).integers(2**31))
    state = devices.copy(State(params, _optimiser(plan).init(params)))
    for index, batch in enumerate(messages.progress(batches, "Training", total=steps)):
        state = _step(plan, objective, state, batch, constants=constants, sampler=sampler_at(index))
    return trained_weights(devices.collect(state.params), constants)


def _training_steps(plan: dp_jax.Plan) -> int:
    return plan.steps - int(_CENTRING_SHARE * plan.steps)


def _optimiser(plan: dp_jax.Plan) -> optax.GradientTransformation:
    return optax.chain(plan.private_mean(), adamw(_LEARNING_RATE, _training_steps(plan)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    plan: dp_jax.Plan,
    objective: CertifiedObjective,
    state: State,
    batch: dp_jax.Batch,
    *,
    constants: Any,
    sampler: Sampler,
) -> State:
    def loss(params: Any, row: PrivateExamples, key: jax.Array) -> jax.Array:
        # A batch of one row, in which each text's mean state is one token.
        texts = np.arange(len(row.means))
        tokens = Packed(row.means, np.zeros_like(texts), texts == 1)
        goals: Any = row.goals
        if goals is None:
            goals = unit_size((unit_size(row.means) - constants["centre"]).mean(axis=0))
        alone = TokenBatch(tokens, goals[None])
        return row.usable * objective.loss(params, key, alone, constants=constants, sampler=sampler)

    grad = plan.clipped_grad(loss, microbatch_size=_MICROBATCH_SIZE * LocalDevices().count, with_key=True)
    return update(_optimiser(plan), state, grad(state.params, batch))


def _centre(
    plan: dp_jax.Plan, batches: Iterator[dp_jax.Batch], steps: int, width: int, devices: LocalDevices
) -> np.ndarray:
    """A private estimate of the mean state, from the plan's next `steps` batches.

    An encoder's states have a large component in common, which the sender subtracts.
    """
    if not steps:
        return np.zeros(width, np.float32)

    # The gradient of this loss is the row's own direction, whose norm is within the clip norm.
    def loss(point: jax.Array, row: PrivateExamples) -> jax.Array:
        return row.usable * jnp.sum(point * unit_size(row.means).mean(axis=0)) / math.sqrt(width)

    grad, mean, origin = plan.clipped_grad(loss), plan.private_mean(), jnp.zeros(width)
    noisy_mean = jax.jit(lambda state, batch: mean.update(grad(origin, batch), state))
    state, estimate = devices.copy(mean.init(origin)), np.zeros(width, np.float32)
    for batch in itertools.islice(batches, steps):
        batch_mean, state = noisy_mean(state, batch)
        estimate += np.asarray(batch_mean) / steps
    # James-Stein shrinkage: with few rows the estimate is mostly noise, and a centre of 0 is better.
    noise_square = width * (plan.noise_multiplier * plan.clip_norm / plan.batch_size) ** 2 / steps
    shrinkage = 1 - noise_square / max(float(estimate @ estimate), noise_square)
    return estimate * np.float32(math.sqrt(width) * shrinkage)
