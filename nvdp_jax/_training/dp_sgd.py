"""Fits the sender and the head by DP-SGD. A row reaches them only through the plan's noisy sums."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from _dp_io import messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn.local_devices import LocalDevices
from nvdp_jax._networks.pooling import Head, Packed, PoolingNetwork, unit_size
from nvdp_jax._tasks import Loss
from nvdp_jax._training import frozen_encoder

_EPOCHS = 20
_BATCHES_AN_EPOCH, _LARGEST_BATCH = 8, 4096
_CENTRING_SHARE = 0.05
_LEARNING_RATE = 1e-2
_ROWS_AT_ONCE = 32  # on a device
_NOT_COVERED = (
    "the number of training rows, the columns' names, and the classes or score range as declared",
    "copies of a row, several rows from one person, and further runs on a row: each costs epsilon again",
    "whatever the encoder learned in its own training",
    "warnings, refusals, scores and running times that the operator sees",
)


class Rows(NamedTuple):
    """One entry for every row of the table, so that an unusable row moves no other."""

    means: np.ndarray  # [N, texts, H]: each text's mean state
    goals: np.ndarray | None  # [N, outputs]; None if the goal is the mean state itself
    usable: np.ndarray  # bool[N]


def plan(rows: int, *, epsilon: float, delta: float, epochs: int | None, seed: int | None) -> dp_jax.Plan:
    """The run for a table of this public length. Nothing in it depends on what the rows hold."""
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
    seeded = ("everything: the run was seeded, so its noise can be repeated",) * (
        plan.insecure_seed is not None
    )
    return PrivacyRecord(
        epsilon=plan.spent(),
        delta=plan.delta,
        adjacency=plan.adjacency,
        unit="row",
        mechanism={"name": "poisson_gaussian", **{name: getattr(plan, name) for name in settings}},
        not_covered=seeded + _NOT_COVERED,
    )


def fit(rows: Rows, row_loss: Loss, *, sender: PoolingNetwork, plan: dp_jax.Plan) -> tuple[Any, Any]:
    """The variables of `PoolingNetwork` and of `Head`, after the plan's last step."""
    devices, width = LocalDevices(), rows.means.shape[-1]
    batches = iter(
        messages.progress(plan.batches(rows, sharding=devices.sharding), "Training", total=plan.steps)
    )
    centring = int(_CENTRING_SHARE * plan.steps)
    centre = _centre(plan, batches, centring, width, devices)
    constants = {"centre": centre, "scale": np.ones((), np.float32)}
    networks = sender, Head(width if rows.goals is None else rows.goals.shape[1])
    steps = plan.steps - centring
    rate_at, sampler_at = (
        frozen_encoder.schedule(_LEARNING_RATE, steps),
        frozen_encoder.samplers(sender, steps),
    )
    params, _, _ = frozen_encoder.start(
        networks, width, np.random.default_rng(plan.insecure_seed).integers(2**31)
    )
    params, state = devices.copy((params, _optimiser(plan).init(params)))
    for index, batch in enumerate(batches):
        params, state = _step(
            plan, networks, row_loss, params, state, constants, sampler_at(index), batch, rate_at(index)
        )
    return frozen_encoder.variables(devices.collect(params), constants)


def _optimiser(plan: dp_jax.Plan) -> optax.GradientTransformation:
    return optax.chain(plan.private_mean(), frozen_encoder.DIRECTION)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    plan: dp_jax.Plan,
    networks: tuple[PoolingNetwork, Head],
    row_loss: Loss,
    params: Any,
    state: Any,
    constants: Any,
    sampler: Any,
    batch: dp_jax.Batch,
    rate: float,
) -> tuple[Any, Any]:
    def loss(params: Any, row: Rows, key: jax.Array) -> jax.Array:
        texts = np.arange(len(row.means))
        gist = unit_size((unit_size(row.means) - constants["centre"]).mean(axis=0))
        example = (
            Packed(row.means, 0 * texts, texts == 1),
            None,
            (gist if row.goals is None else row.goals)[None],
        )
        return row.usable * frozen_encoder.loss(networks, row_loss, params, key, constants, sampler, example)

    grad = plan.clipped_grad(loss, microbatch_size=_ROWS_AT_ONCE * LocalDevices().count, with_key=True)
    direction, state = _optimiser(plan).update(grad(params, batch), state, params)
    return optax.tree.add_scale(params, -rate, direction), state


def _centre(
    plan: dp_jax.Plan, batches: Iterator[dp_jax.Batch], steps: int, width: int, devices: LocalDevices
) -> np.ndarray:
    """The typical mean state, from the plan's next `steps` batches. States share a large part."""
    if not steps:
        return np.zeros(width, np.float32)

    # The gradient of this loss is the row's own direction, whose norm is within the clip norm.
    def loss(point: jax.Array, row: Rows) -> jax.Array:
        return row.usable * jnp.sum(point * unit_size(row.means).mean(axis=0)) / math.sqrt(width)

    grad, mean, origin = plan.clipped_grad(loss), plan.private_mean(), jnp.zeros(width)
    update = jax.jit(lambda state, batch: mean.update(grad(origin, batch), state))
    state, found = devices.copy(mean.init(origin)), np.zeros(width, np.float32)
    for batch in itertools.islice(batches, steps):
        part, state = update(state, batch)
        found += np.asarray(part) / steps
    # James and Stein's shrinkage: with few rows the estimate is mostly noise, and no centre is better.
    noise = width * (plan.noise_multiplier * plan.clip_norm / plan.batch_size) ** 2 / steps
    return found * np.float32(math.sqrt(width) * max(0.0, 1 - noise / max(float(found @ found), noise)))
