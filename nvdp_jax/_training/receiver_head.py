"""A receiver's own head, trained on a release alone. It costs the release's rows no further privacy."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from _dp_io import checks, messages
from _dp_io.tables import reading
from nvdp_jax._columns import bare_data, label_columns
from nvdp_jax._columns.label_columns import Column
from nvdp_jax._estimators import clean_head
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._networks.pooling import Head, LinearHead
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._tasks import Classes, Loss, Scores, Task, each_column
from nvdp_jax._training.optimisation import State, is_finite, update

_BATCH_SIZE = 256
_STEPS = 800
_PRIOR_PRECISION = 2.5  # of the Gaussian prior on each weight
_OPTIMISER = optax.flatten(optax.adam(optax.linear_schedule(1e-2, 0.0, _STEPS)))
_OWN_LABELS = "the labels that the head was fitted with"


def fit(
    release: Release,
    labels: bare_data.Labels = None,
    *,
    label_column: str | Sequence[str] | None = None,
    quoting: str | None = None,
    task: str | None = None,
    clean_inputs: bool = False,
    seed: int = 0,
) -> Receiver:
    """Trains a receiver on a release. It then predicts from any release of the same model.

    Args:
        release: The noisy rows.
        labels: The receiver's own labels, as a table or as a list or array. They are in the release's order,
            or name some of its rows in a column `row`, counting from 0. By default the release's randomised
            labels are used, and the loss allows for their noise. The head does not protect labels given here.
        label_column: The column or columns of `labels`; by default as in `train`.
        quoting: How the file of `labels` quotes its cells, as in `train`.
        task: "classification" or "regression"; by default as in `train`.
        clean_inputs: Fits a linear head for vectors without noise, which `Model.classify` runs on the
            receiver's own rows.
        seed: For the first weights and the batches. No guarantee depends on it.
    """
    checks.seed("seed", seed)
    column, privacy = label_columns.named(label_column), release.privacy
    if labels is not None:
        column, targets = _own_labels(release, labels, column, quoting, task)
        privacy = dataclasses.replace(privacy, not_covered=(_OWN_LABELS, *privacy.not_covered))
    elif column is not None or quoting is not None or task is not None:
        raise ValueError("--label-column, --quoting and --task describe --labels, which was not given")
    else:
        targets = _randomised_labels(release)
    if clean_inputs:
        variables = _fit_clean_head(release, targets)
    else:
        sample = jax.tree.map(lambda field: np.asarray(field)[targets.rows], release.sample)
        variables = _fit_head(sample, targets, seed=seed)
    _, slots, dim = release.sample.z.shape
    return Receiver(
        model_id=release.model_id,
        clean_inputs=clean_inputs,
        _task=targets.task,
        _row_shape=(slots, dim),
        _variables=variables,
        _linear=clean_inputs,
        _label_column=column,
        _privacy=privacy,
    )


class _Targets(NamedTuple):
    task: Task
    rows: np.ndarray  # of the release
    loss: Loss
    goals: np.ndarray
    # For each task: the release's rows that have its label, and unbiased estimates of their true goals.
    unbiased: list[tuple[np.ndarray, np.ndarray]]


def _randomised_labels(release: Release) -> _Targets:
    if release.labels is None or (noise := release._label_noise) is None:
        raise ValueError("the release has no labels; give --labels, or ask for one made with --label-epsilon")
    rows = np.arange(len(release))
    unbiased = [(rows, column.unbiased(answers)) for column, answers in noise.by_column(release.labels)]
    return _Targets(noise.task, rows, *noise.objective(release.labels), unbiased)


def _own_labels(
    release: Release, labels: Any, column: Column | None, quoting: str | None, task_name: str | None
) -> tuple[Column, _Targets]:
    if release.shuffled:
        raise ValueError(
            "the release is shuffled, so --labels cannot be matched to its rows; "
            "ask for one made with --label-epsilon, or without --shuffle"
        )
    if bare_data.is_bare(labels):
        labels = bare_data.label_table(labels, column)
    table = reading.read(labels, quoting=quoting, columns=label_columns.choices(column))
    column = column or label_columns.usual_column(table)
    task = label_columns.task_in(table, column, task_name)
    values = label_columns.read(table, column, task)
    rows = np.array(_release_rows(table, values, len(release)))
    reading.warn_of_gaps(values, "have no label, and are left out")
    filled, unbiased = [value for value in values if value is not None], []
    for each, own in each_column(task, filled):
        has_label, known = [label is not None for label in own], [label for label in own if label is not None]
        unbiased.append(
            (rows[has_label], each.one_hot(known) if isinstance(each, Classes) else each.goals(known))
        )
    return column, _Targets(task, rows, task.loss, task.goals(filled), unbiased)


def _fit_clean_head(release: Release, targets: _Targets) -> Any:
    vectors, covariance = release._mechanism.unbiased(release.sample.z), release._covariance
    if covariance is not None:
        covariance = clean_head.updated_covariance(covariance, *release._mechanism.clean_covariance(vectors))
    heads = [clean_head.fit(vectors[rows], goals, covariance) for rows, goals in targets.unbiased]
    return LinearHead.variables_of(*(np.hstack(parts) for parts in zip(*heads, strict=True)))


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


def _fit_head(sample: Sample, targets: _Targets, *, seed: int) -> Any:
    """The variables of a `Head` at the posterior mode. The Gaussian prior matters when there are few rows."""
    random, head, goals = np.random.default_rng(seed), Head(targets.task.outputs), targets.goals

    def take(index: np.ndarray) -> Sample:
        return jax.tree.map(lambda field: field[index], sample)

    variables = _init(head, jax.random.key(random.integers(2**31)), take(np.zeros(1, int)))
    # Noisy regression goals have a large variance, and are that much weaker as evidence.
    variance = max(float(goals.var()), 1.0) if head.outputs == 1 else 1.0
    penalty = _PRIOR_PRECISION * variance / len(goals)
    state = State(variables, _OPTIMISER.init(variables))
    for rows in messages.progress(random.integers(len(goals), size=(_STEPS, _BATCH_SIZE)), "Fitting"):
        state = _step(head, targets.loss, state, take(rows), goals[rows], penalty)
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
