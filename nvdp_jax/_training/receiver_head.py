"""A receiver's own head, trained on a release alone. It costs the release's rows no further privacy."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from _dp_io import checks, messages
from _dp_io.tables import reading
from nvdp_jax._columns import label_columns
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._networks.pooling import Head
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._tasks import Loss, Scores
from nvdp_jax._training.optimisation import State, is_finite, update

_BATCH_SIZE = 256
_STEPS = 800
_PRIOR_PRECISION = 2.5  # of the Gaussian prior on each weight
_OPTIMISER = optax.flatten(optax.adam(optax.linear_schedule(1e-2, 0.0, _STEPS)))
_OWN_LABELS = "the labels that the head was fitted with"


def fit(
    release: Release,
    labels: reading.Data | None = None,
    *,
    label_column: str | None = None,
    quoting: str | None = None,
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
        quoting: How the file of `labels` quotes its cells, as in `train`.
        task: "classification" or "regression"; by default as in `train`.
        seed: For the first weights and the batches. No guarantee depends on it.
    """
    checks.seed("seed", seed)
    column = None
    if labels is not None:
        table = reading.read(labels, quoting=quoting, columns=label_columns.choices(label_column))
        column = label_columns.usual_column(table) if label_column is None else label_column
        chosen = label_columns.task_of(table.cells(column, option="--label-column"), column=column, name=task)
        values = label_columns.read(table, column, chosen)
        rows = np.array(_release_rows(table, values, len(release)))
        reading.warn_of_gaps(values, "have no label, and are left out")
        loss, goals = chosen.loss, chosen.goals([value for value in values if value is not None])
    elif label_column is not None or quoting is not None or task is not None:
        raise ValueError("--label-column, --quoting and --task describe --labels, which was not given")
    elif release.labels is None or release._label_noise is None:
        raise ValueError("the release has no labels; give --labels, or ask for one made with --label-epsilon")
    else:
        chosen, rows = release._label_noise.task, np.arange(len(release))
        loss, goals = release._label_noise.objective(release.labels)
    sample = jax.tree.map(lambda field: np.asarray(field)[rows], release.sample)
    variables = _fit_head(sample, goals, loss, seed=seed)
    privacy = release.privacy
    if labels is not None:
        privacy = dataclasses.replace(privacy, not_covered=(_OWN_LABELS, *privacy.not_covered))
    return Receiver(
        model_id=release.model_id,
        _task=chosen,
        _row_shape=sample.z.shape[1:],
        _variables=variables,
        _label_column=column,
        _privacy=privacy,
    )


def _release_rows(table: reading.Table, labels: Sequence[Any], size: int) -> Sequence[int]:
    """The release's row for each of `labels` that is not None."""
    if not table.has("row"):
        filled = [row for row, label in enumerate(labels) if label is not None]
        if len(labels) == size:
            return filled
        if len(filled) == size:  # the others are blank lines
            return range(size)
        raise ValueError(
            f"{table.name} has {len(labels)} rows and the release has {size}; "
            "give one label for each, or a column 'row' that counts from 0"
        )
    unused: dict[float | None, int] = {row: row for row in range(size)}
    places = []
    for cell, label in zip(table.cells("row", option="--labels"), labels, strict=True):
        if label is not None:
            if (number := Scores.parse(cell)) not in unused:
                raise ValueError(
                    f"column 'row' of {table.name} should name rows 0 to {size - 1}, none twice; got {cell!r}"
                )
            places.append(unused.pop(number))
    return places


def _fit_head(sample: Sample, goals: np.ndarray, loss: Loss, *, seed: int) -> Any:
    """The variables of a `Head` at the posterior mode. The Gaussian prior matters when there are few rows."""
    random, head = np.random.default_rng(seed), Head(goals.shape[1])

    def take(index: np.ndarray) -> Sample:
        return jax.tree.map(lambda field: field[index], sample)

    variables = _init(head, jax.random.key(random.integers(2**31)), take(np.zeros(1, int)))
    # Noisy regression goals have a large variance, and are that much weaker as evidence.
    variance = max(float(goals.var()), 1.0) if head.outputs == 1 else 1.0
    penalty = _PRIOR_PRECISION * variance / len(goals)
    state = State(variables, _OPTIMISER.init(variables))
    for rows in messages.progress(random.integers(len(goals), size=(_STEPS, _BATCH_SIZE)), "Fitting"):
        state = _step(head, loss, state, take(rows), goals[rows], penalty)
    if not is_finite(state.params):
        raise ValueError(
            "fitting gave weights that are not finite; the release's labels are too noisy to use"
        )
    return state.params


_init = jax.jit(Head.init, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(head: Head, loss: Loss, state: State, sample: Sample, goals: jax.Array, penalty: float) -> State:
    def mean_loss(variables: Any) -> jax.Array:
        outputs: Any = head.apply(variables, sample)
        return loss(outputs, goals).mean() + penalty * optax.tree.norm(variables, squared=True) / 2

    return update(_OPTIMISER, state, jax.grad(mean_loss)(state.params))
