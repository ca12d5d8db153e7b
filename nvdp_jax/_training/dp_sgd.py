"""Trains a certified model's sender and head by DP-SGD. A row reaches them only through noisy sums."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from _dp_io import messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._estimators.response_decoding import Confusion
from nvdp_jax._networks.pooling import Packed, PoolingNetwork, unit_size
from nvdp_jax._privacy.limits import Sampler
from nvdp_jax._privacy.mechanisms import RESPONSE
from nvdp_jax._privacy.response import Response
from nvdp_jax._tasks import spans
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
_MEASURING_SHARE = 0.05  # of the steps, for the mean state before training, and again for confusions after it
_LEARNING_RATE = 1e-2
_MICROBATCH_SIZE = 32  # on each device
_SEEDED = "everything: the run was seeded, so its noise can be repeated"
_NOT_COVERED = (
    "the number of training rows, the columns' names, the length of any given vectors, and the classes or "
    "score range as declared",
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


def fit(
    objective: CertifiedObjective, examples: PrivateExamples, plan: dp_jax.Plan
) -> tuple[Weights, list[Confusion]]:
    """Spends the whole plan: on the mean state, on training and on a response's confusions."""
    devices, width = LocalDevices(), examples.means.shape[-1]
    batches = iter(plan.batches(examples, sharding=devices.sharding))
    steps = _training_steps(plan, objective)
    centre = _centre(plan, batches, _measuring_steps(plan), width)
    constants = {"centre": centre, "scale": np.ones((), np.float32)}
    sampler_at = objective.sampler_schedule(steps)
    params, _ = objective.init(width, np.random.default_rng(plan.insecure_seed).integers(2**31))
    state = devices.copy(State(params, _optimiser(plan, objective).init(params)))
    for index, batch in enumerate(
        messages.progress(itertools.islice(batches, steps), "Training", total=steps)
    ):
        state = _step(plan, objective, state, batch, constants=constants, sampler=sampler_at(index))
    weights = trained_weights(devices.collect(state.params), constants)
    return weights, _confusions(plan, batches, objective.sender, weights.sender)


def _measuring_steps(plan: dp_jax.Plan) -> int:
    return int(_MEASURING_SHARE * plan.steps)


def _training_steps(plan: dp_jax.Plan, objective: CertifiedObjective) -> int:
    measurements = 2 if objective.sender.mechanism.name == RESPONSE else 1
    return plan.steps - measurements * _measuring_steps(plan)


def _optimiser(plan: dp_jax.Plan, objective: CertifiedObjective) -> optax.GradientTransformation:
    return optax.chain(plan.private_mean(), adamw(_LEARNING_RATE, _training_steps(plan, objective)))


def _tokens(row: PrivateExamples) -> Packed:
    """A batch of one row, in which each text's mean state is one token."""
    texts = np.arange(len(row.means))
    return Packed(row.means, np.zeros_like(texts), texts == 1)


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
        goals: Any = row.goals
        if goals is None:
            goals = unit_size((unit_size(row.means) - constants["centre"]).mean(axis=0))
        alone = TokenBatch(_tokens(row), goals[None])
        return row.usable * objective.loss(params, key, alone, constants=constants, sampler=sampler)

    grad = plan.clipped_grad(loss, microbatch_size=_MICROBATCH_SIZE * LocalDevices().count, with_key=True)
    return update(_optimiser(plan, objective), state, grad(state.params, batch))


def _private_mean(
    plan: dp_jax.Plan,
    batches: Iterator[dp_jax.Batch],
    steps: int,
    statistic: Callable[[PrivateExamples], jax.Array],
    size: int,
) -> tuple[np.ndarray, float]:
    """The mean of a vector of norm at most 1 over the next `steps` batches, and its noise's deviation."""

    # The gradient of this loss is the row's own vector.
    def loss(point: jax.Array, row: PrivateExamples) -> jax.Array:
        return row.usable * jnp.sum(point * statistic(row))

    grad, mean, origin = plan.clipped_grad(loss), plan.private_mean(), jnp.zeros(size)
    noisy_mean = jax.jit(lambda state, batch: mean.update(grad(origin, batch), state))
    state, estimate = LocalDevices().copy(mean.init(origin)), np.zeros(size, np.float32)
    for batch in itertools.islice(batches, steps):
        batch_mean, state = noisy_mean(state, batch)
        estimate += np.asarray(batch_mean) / steps
    return estimate, plan.noise_multiplier * plan.clip_norm / plan.batch_size / math.sqrt(steps)


def _centre(plan: dp_jax.Plan, batches: Iterator[dp_jax.Batch], steps: int, width: int) -> np.ndarray:
    """A private estimate of the large component that all states share, which the sender subtracts."""
    if not steps:
        return np.zeros(width, np.float32)
    estimate, noise = _private_mean(
        plan, batches, steps, lambda row: unit_size(row.means).mean(axis=0) / math.sqrt(width), width
    )
    # James-Stein shrinkage: with few rows the estimate is mostly noise, and a centre of 0 is better.
    noise_square = width * noise**2
    shrinkage = 1 - noise_square / max(float(estimate @ estimate), noise_square)
    return estimate * np.float32(math.sqrt(width) * shrinkage)


def _confusions(
    plan: dp_jax.Plan, batches: Iterator[dp_jax.Batch], sender: PoolingNetwork, variables: Any
) -> list[Confusion]:
    """Private counts of each predicted and true class, for each task of randomised response."""
    response, steps = sender.mechanism.limits, _measuring_steps(plan)
    if not isinstance(response, Response):
        return []
    if not steps:
        return [Confusion(np.zeros((count, count))) for count in response.classes]
    spread = math.sqrt(len(response.classes))

    def cells(row: Any) -> jax.Array:
        posterior: Any = sender.apply(variables, _tokens(row), 1)
        logits = posterior.mean[0, 0]
        tables = [
            jnp.outer(jnp.arange(count) == logits[columns].argmax(), row.goals[columns]).ravel()
            for columns, count in zip(response.columns, response.classes, strict=True)
        ]
        return jnp.concatenate(tables) / spread

    sizes = [count**2 for count in response.classes]
    shares, noise = _private_mean(plan, batches, steps, cells, sum(sizes))
    # Rows that are sampled with repeats tell as much as this many different ones.
    rows = 1 / (1 / plan.records + 1 / (steps * plan.batch_size))
    return [
        Confusion(rows * spread * np.maximum(shares[span], 0).reshape(count, count), rows * spread * noise)
        for span, count in zip(spans(sizes), response.classes, strict=True)
    ]
