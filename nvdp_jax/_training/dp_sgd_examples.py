"""The rows of a table under a task that was declared, so that one row decides nothing about another."""

from collections.abc import Sequence

import numpy as np

from _dp_io import checks
from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._tasks import Classes, Scores, Task
from nvdp_jax._training.dp_sgd import Rows
from nvdp_jax.encoders._encoder import Encoder

_LEFT_OUT = "add nothing to training"


def task(classes: Sequence[str] | None, score_range: Sequence[float] | None, name: str | None) -> Task:
    """The task that the user declared. Read from the rows, it could show that one of them is there."""
    if (classes is None) == (score_range is None):
        raise ValueError(
            "--train-epsilon cannot take the labels from the rows that it protects: give --class for each "
            "class, or --score-range LOW HIGH, or --task-agnostic"
        )
    declared: Task
    if score_range is not None:
        ends = [checks.number("--score-range", end) for end in score_range]
        if len(ends) != 2 or None in map(Scores.parse, map(repr, ends)) or ends[0] >= ends[1]:
            raise ValueError(f"--score-range needs a lower and then a higher score, got {ends}")
        low, high = ends
        declared = Scores(low, high, (low + high) / 2, (high - low) / 12**0.5)  # as for uniform scores
    else:
        labels = {reading.spelled(str(label)) for label in (() if classes is None else classes)}
        if isinstance(classes, str) or len(labels) < 2 or "" in labels:
            raise ValueError(f"give --class once for each of two or more classes, got {classes!r}")
        declared = Classes(tuple(sorted(labels)))
    if name not in (None, declared.name):
        raise ValueError(
            f"--task {name} does not go with {'--score-range' if classes is None else '--class'}"
        )
    return declared


def rows(
    table: reading.Table,
    encoder: Encoder,
    columns: Sequence[str],
    layers: tuple[int, ...],
    label_column: str | None,
    task: Task | None,
) -> Rows:
    """A row with no input, no label or an undeclared class keeps its place, and the operator is warned."""
    goals, usable = None, [True] * len(table.rows)
    if task and label_column is not None:
        labels = label_columns.known(table, label_column, task, missing=_LEFT_OUT, unknown=_LEFT_OUT)
        if isinstance(task, Classes):
            goals = np.array([[label == name for name in task.labels] for label in labels], np.float32)
            usable = [label in task.labels for label in labels]
        else:
            usable = [label is not None for label in labels]
            goals = task.goals(np.clip([label or 0.0 for label in labels], task.low, task.high))
    items, noun = input_columns.prepare(table, encoder, columns), input_columns.noun(encoder)
    if not any(items):
        raise ValueError(f"no row of {table.name} has a usable {noun}")
    reading.warn_of_gaps(items, f"have no usable {noun}, and {_LEFT_OUT}")
    input_columns.warn_of_cuts(items, encoder)
    input_columns.warn_of_copies(items, verb="trained on")
    means = np.zeros((len(items), len(columns), encoder.width), np.float32)
    encoded = np.zeros(len(items), bool)
    for batch in encoder.encode(items, layers):
        encoded[batch.rows] = batch.usable
        for text in range(len(columns)):
            kept = (batch.mask & (batch.second == text))[..., None]
            mean = np.sum(batch.states, axis=1, where=kept) / np.maximum(kept.sum(axis=1), 1)
            means[batch.rows, text] = mean[: len(batch.rows)]
    return Rows(means, goals, encoded & usable)
