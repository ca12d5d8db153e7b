"""What the audit proves about our mechanisms, about steps with a planted fault, and about Tent."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import accounting
import dp_jax
import tta_jax
from _dp_io import cli
from dp_jax._mechanism import buffered_toeplitz
from tta_jax._default import factory
from tta_jax._restarts import snapshots

from harness import tables

DELTA, ROWS = 1e-6, 8
FAULTS = (
    "half the noise",
    "no clipping",
    "clipping per tensor",
    "one key reused across steps",
    "division by the number kept",
    "no isolation",
)
GROUP_NORMS = {"body": 1.0, "head": 0.1}
GROUPS = dp_jax.ClipGroups(
    GROUP_NORMS,
    {"embedding": "body", "head": {"kernel": "head", "bias": "body"}},
    shares={"body": 1, "head": 1},
)

app = cli.new_app(__doc__)


def training_step(
    mechanism: dp_jax.Gaussian, fault: str | None = None, *, clipping: dp_jax.ClipOnly | None = None
) -> Callable[..., Any]:
    """The `build` of `dp_jax.audit` for private SGD. A `fault`, or another `clipping`, makes it wrong."""
    if fault == "half the noise":
        mechanism = dataclasses.replace(mechanism, noise_multiplier=mechanism.noise_multiplier / 2)
    tx = optax.chain(dp_jax.private_mean(mechanism), optax.sgd(0.1, momentum=0.9))

    def build(loss_fn: Callable[..., jax.Array]) -> tuple[Any, Any]:
        def summed(params: Any, batch: Any, mask: jax.Array) -> Any:
            if fault not in ("no clipping", "clipping per tensor", "no isolation"):
                clipped = dp_jax.clipped_grad(loss_fn, clipping or mechanism)(params, batch, mask=mask)
                return dp_jax.ClippedSum(clipped.total, mechanism.clip_norm)
            gradient = functools.partial(jax.grad(loss_fn), params)
            if fault == "no isolation":  # the transform clips each lane of `vmap`, or zeroes it if not finite
                return jax.vmap(lambda row, kept: optax.tree.scale(kept, gradient(row)))(batch, mask)

            def total(grads: jax.Array) -> jax.Array:
                rows = jnp.nan_to_num(grads.reshape(ROWS, -1))
                scales = jnp.minimum(1, mechanism.clip_norm / jnp.linalg.norm(rows, axis=1))
                return ((mask * (1.0 if fault == "no clipping" else scales)) @ rows).reshape(grads.shape[1:])

            return dp_jax.ClippedSum(jax.tree.map(total, jax.lax.map(gradient, batch)), mechanism.clip_norm)

        def step(params: Any, state: Any, batch: Any, mask: jax.Array) -> tuple[Any, Any]:
            updates, after = tx.update(summed(params, batch, mask), state, params)
            if fault == "one key reused across steps":
                after = (state[0], *after[1:])
            if fault == "division by the number kept":
                updates = optax.tree.scale(ROWS / mask.sum(), updates)
            return optax.apply_updates(params, updates), after

        return tx.init, step

    return build


def of_training(epsilon: float, trials: int, fault: str | None = None, **settings: Any) -> dp_jax.Audit:
    mechanism = dp_jax.Gaussian.calibrate(epsilon, delta=DELTA, clip_norm=1.0, batch_size=ROWS, **settings)
    claim = {name: settings[name] for name in settings.keys() & {"adjacency", "uses"}}
    build = training_step(mechanism, fault)
    return dp_jax.audit(build, clip_norm=1.0, batch_size=ROWS, delta=DELTA, trials=trials, **claim)


def of_groups(epsilon: float, trials: int, *, one_norm: bool = False) -> dp_jax.Audit:
    """Two groups with unequal noise. `one_norm` plants a fault: they are clipped together."""
    mechanism = dp_jax.Gaussian.calibrate(epsilon, delta=DELTA, clip_norm=GROUPS, batch_size=ROWS)
    together = dp_jax.ClipOnly(clip_norm=math.hypot(*GROUP_NORMS.values()), batch_size=ROWS)
    build = training_step(mechanism, clipping=together if one_norm else None)
    return dp_jax.audit(build, clip_norm=GROUPS, batch_size=ROWS, delta=DELTA, trials=trials)


def of_buffers(epsilon: float, trials: int, *, unscaled: bool = False) -> dp_jax.Audit:
    """The first record of a whole run, about which every later step tells more.

    `unscaled` plants a fault: the noise is not raised to make up for what later steps cancel.
    """
    steps = 32
    buffers = dp_jax.BufferedToeplitz.fit(steps, momentum=0.9)
    mechanism = dp_jax.Gaussian.calibrate(
        epsilon, delta=DELTA, clip_norm=1.0, batch_size=1, correlation=buffers
    )
    if unscaled:
        less = mechanism.noise_multiplier / buffered_toeplitz.scale(buffers)
        mechanism = dataclasses.replace(mechanism, noise_multiplier=less)
    init, step = training_step(mechanism)(jnp.multiply)
    stream = np.full((steps, 1), 1000, np.float32)
    return dp_jax.audit_record(init, step, jnp.zeros(()), stream, -stream[0, 0], delta=DELTA, trials=trials)


def of_tent(epsilon: float | None, trials: int) -> dp_jax.Audit:
    """Membership in a stream, from the adapted model alone. Tent is plain if `epsilon` is None."""
    random = np.random.default_rng(0)
    source = {
        "norm": {"scale": jnp.ones(4), "bias": jnp.zeros(4)},
        "head": jnp.float32(random.normal(size=(4, 3))),
    }

    def apply(params: Any, inputs: jax.Array) -> jax.Array:
        return (jax.nn.standardize(inputs) * params["norm"]["scale"] + params["norm"]["bias"]) @ params[
            "head"
        ]

    def entropy(norm: Any, example: jax.Array) -> jax.Array:
        logits = apply(source | {"norm": norm}, example)
        return optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))

    # Of 200 candidates, the two whose clipped gradients lie farthest apart.
    candidates, clip_norm = random.normal(size=(200, 4)).astype(np.float32), 0.1
    grads = np.hstack(jax.tree.leaves(jax.vmap(jax.grad(entropy), (None, 0))(source["norm"], candidates)))
    grads /= np.maximum(np.linalg.norm(grads, axis=1, keepdims=True), clip_norm)
    member, other = np.unravel_index(np.linalg.norm(grads - grads[:, None], axis=2).argmax(), (200, 200))
    stream = random.normal(size=(3, ROWS, 4)).astype(np.float32)
    stream[0, 0] = candidates[other]

    privacy = None
    if epsilon is not None:
        privacy = dp_jax.Gaussian.calibrate(epsilon, delta=DELTA, clip_norm=clip_norm, batch_size=ROWS)
    adapter = tta_jax.adapter(apply, tta_jax.tent(), optax.sgd(0.1), privacy=privacy)

    def step(shown: Any, state: Any, batch: jax.Array, mask: jax.Array) -> tuple[Any, Any]:
        state, _ = adapter.step(source, state, batch, mask)
        return optax.tree.where(
            state.batches == len(stream), adapter.merge(source, state)["norm"], shown
        ), state

    return dp_jax.audit_record(
        lambda _: adapter.init(source),
        step,
        source["norm"],
        stream,
        candidates[member],
        delta=DELTA,
        trials=trials,
    )


def of_restart(epsilon: float, trials: int, *, keeps_key: bool = False) -> dp_jax.Audit:
    """A service that is closed after every batch, from all the models that it serves.

    `keeps_key` plants a fault: each start draws the noise of the one before again.
    """
    source = {"norm": {"bias": jnp.zeros(1)}}
    adapter = factory.build(
        lambda params, x: x + params["norm"]["bias"],
        noise_multiplier=accounting.noise_multiplier(epsilon, delta=DELTA),
        records=3000,
        classes=50,  # for bounded Tent, whose whole clip norm the canary can use
        balanced=False,
        multi_label=False,
        trainable=None,
        microbatch_size=None,
        insecure_seed=None,
        live=True,
    )

    def step(_: Any, states: Any, batch: jax.Array, mask: jax.Array) -> tuple[Any, Any]:
        state, fresh = states
        closed = adapter._finish(source, adapter.step(source, state, batch, mask)[0])
        restarted = snapshots.restored(state if keeps_key else fresh, snapshots.of(closed))
        return adapter.merge(source, closed)["norm"], (restarted, fresh)

    # The gradients of 1.5 and of -1.5 are clipped, and opposite.
    stream = np.full((2, ROWS, 1), 1.5, np.float32)
    return dp_jax.audit_record(
        lambda _: (adapter.init(source), adapter.init(source)),
        step,
        source["norm"],
        stream,
        -stream[0, 0],
        delta=DELTA,
        trials=trials,
    )


@app.command()
def main(trials: Annotated[int, typer.Option(min=400)] = 1_000_000) -> None:
    found: dict[str, tuple[float | None, dp_jax.Audit]] = {
        "`Gaussian`": (1, of_training(1, trials)),
        "`Gaussian`, at a greater epsilon": (4, of_training(4, trials)),
        "add or remove": (1, of_training(1, trials, adjacency="add_remove")),
        "three independent uses": (1, of_training(1, trials, uses=3, independent=True)),
        "correlated noise, 0.5": (1, of_training(1, trials, correlation=0.5)),
        "buffered Toeplitz noise, over 32 steps": (1, of_buffers(1, trials)),
        "two groups with unequal noise": (1, of_groups(1, trials)),
        **{f"fault: {fault}": (1, of_training(1, trials, fault)) for fault in FAULTS},
        "fault: buffers without their scale": (1, of_buffers(1, trials, unscaled=True)),
        "fault: one norm over both groups": (1, of_groups(1, trials, one_norm=True)),
        "plain Tent": (None, of_tent(None, trials)),
        "private Tent": (1, of_tent(1, trials)),
        "a service across a restart": (4, of_restart(4, trials)),
        "fault: a restart that keeps its key": (4, of_restart(4, trials, keeps_key=True)),
    }
    table: dict[str, dict[str, tables.Cell | str]] = {
        name: {"claimed": str(claim or "none"), "proved": f"{audit.epsilon:.2f}", "canary": audit.canary}
        for name, (claim, audit) in found.items()
    }
    tables.show(f"Epsilon at delta {DELTA:g}, from {trials:,} trials at 99.9% confidence", table)


if __name__ == "__main__":
    cli.run(app)
