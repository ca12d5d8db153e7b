"""A receiver's own head, trained on a release alone. It costs the release's rows no further privacy."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from _dp_io import terminal
from accounting import _checks
from nvdp_jax import _labels, _receiver, _table
from nvdp_jax._network import Head
from nvdp_jax._posterior import Sample
from nvdp_jax._receiver import Receiver
from nvdp_jax._release_file import Release
from nvdp_jax._tasks import Loss

_BATCH_SIZE = 256
_ROUNDS, _STEPS_PER_ROUND = 40, 20
_PATIENCE = 8
_HELD_OUT = 0.15
_LEAST_TO_HOLD_OUT = 100
_OPTIMISER = optax.flatten(
    optax.adamw(optax.linear_schedule(5e-3, 0.0, _ROUNDS * _STEPS_PER_ROUND), weight_decay=0.1)
)


def fit(
    release: Release,
    labels: _table.Data | None = None,
    *,
    label_column: str | None = None,
    task: str | None = None,
    seed: int = 0,
) -> Receiver:
    """Trains a receiver on a release. It then predicts from any release of the same model.

    Args:
        release: The noisy rows.
        labels: The receiver's own labels, as a file's path or as rows such as `[{"label": "a"}]`. They are
            in the release's order, or name some of its rows in a column `row`, counting from 0. By default
            the release's randomised labels are used, and the loss allows for their noise. The head does not
            protect labels given here.
        label_column: The column of `labels`; by default as in `train`.
        task: "classification" or "regression"; by default as in `train`.
        seed: For the start and the batches. No guarantee depends on it.
    """
    _checks.seed("seed", seed)
    if labels is not None:
        table = _table.read(labels)
        column = _labels.usual_column(table) if label_column is None else label_column
        places = _places(table, len(release))
        chosen = _labels.task_of(table.cells(column, option="--label-column"), column=column, name=task)
        values = _labels.read(table, column, chosen)
        _table.warn_of_gaps(values, "have no label, and are left out")
        rows = np.array([place for place, value in zip(places, values, strict=True) if value is not None])
        loss, goals = chosen.loss, chosen.goals([value for value in values if value is not None])
    elif label_column is not None or task is not None:
        raise ValueError("--label-column and --task describe --labels, which was not given")
    elif release.labels is None or release._label_noise is None:
        raise ValueError("the release has no labels; give --labels, or ask for one made with --label-epsilon")
    else:
        chosen, rows = release._label_noise.task, np.arange(len(release))
        loss, goals = release._label_noise.objective(release.labels)
    sample = jax.tree.map(lambda field: np.asarray(field)[rows], release.sample)
    variables = fit_head(sample, goals, loss, seed=seed)
    return Receiver(
        model_id=release.model_id, _task=chosen, _row_shape=sample.z.shape[1:], _variables=variables
    )


def _places(table: _table.Table, size: int) -> Sequence[int]:
    """The release's row for each row of labels."""
    if not table.has("row"):
        if len(table.rows) != size:
            raise ValueError(
                f"{table.name} has {len(table.rows)} rows and the release has {size}; "
                "give one label for each, or a column 'row' that counts from 0"
            )
        return range(size)
    known = {str(row): row for row in range(size)}
    places = []
    for cell in table.cells("row", option="--labels"):
        if cell not in known:
            raise ValueError(
                f"column 'row' of {table.name} should name rows 0 to {size - 1}, none twice; got {cell!r}"
            )
        places.append(known.pop(cell))
    return places


def fit_head(sample: Sample, goals: np.ndarray, loss: Loss, *, seed: int) -> Any:
    """The variables of a `Head`, from the round that does best on rows held out."""
    random, head = np.random.default_rng(seed), Head(goals.shape[1])
    order = random.permutation(len(goals))
    held, rows = np.split(order, [round(_HELD_OUT * len(order)) if len(order) >= _LEAST_TO_HOLD_OUT else 0])

    def take(index: np.ndarray) -> Sample:
        return jax.tree.map(lambda field: field[index], sample)

    variables = jax.jit(head.init)(jax.random.key(random.integers(2**31)), take(rows[:1]))
    moments, best, least, waited = _OPTIMISER.init(variables), variables, math.inf, 0
    for _ in terminal.progress(range(_ROUNDS), "Fitting"):
        if waited == _PATIENCE:
            continue
        for batch in random.choice(rows, (_STEPS_PER_ROUND, _BATCH_SIZE)):
            variables, moments = _step(head, loss, variables, moments, take(batch), goals[batch])
        found: Any = _receiver.outputs(head, variables, take(held))
        error = float(loss(found, goals[held]).mean()) if held.size else 0.0
        best, least, waited = (variables, error, 0) if error <= least else (best, least, waited + 1)
    return best


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(head: Head, loss: Loss, variables: Any, moments: Any, sample: Sample, goals: jax.Array) -> Any:
    def mean_loss(variables: Any) -> jax.Array:
        outputs: Any = head.apply(variables, sample)
        return loss(outputs, goals).mean()

    updates, moments = _OPTIMISER.update(jax.grad(mean_loss)(variables), moments, variables)
    return optax.apply_updates(variables, updates), moments
