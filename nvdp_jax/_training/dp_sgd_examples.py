"""A table's rows as examples for DP-SGD. The task is declared, so one row decides nothing about another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._tasks import Classes, Scores, Several, Task, each_column
from nvdp_jax.encoders._vectors import AnyEncoder

_LEFT_OUT = "add nothing to training"


class PrivateExamples(NamedTuple):
    """One entry for every row of the table, so that an unusable row shifts no other row's position."""

    means: np.ndarray  # [N, texts, H]: each text's mean state
    goals: np.ndarray | None  # [N, outputs]; None for a task-agnostic model, whose goal is the mean state
    usable: np.ndarray  # bool[N]


def read(
    table: reading.Table,
    encoder: AnyEncoder,
    columns: Sequence[str],
    layers: tuple[int, ...],
    label_column: label_columns.Column | None,
    task: Task | None,
) -> PrivateExamples:
    """A row with no input, no label or an undeclared class keeps its place, and the operator is warned."""
    goals, usable = None, [True] * len(table)
    if task and label_column is not None:
        labels = label_columns.known(table, label_column, task, missing=_LEFT_OUT, unknown=_LEFT_OUT)
        if isinstance(task, Scores):
            usable = [label is not None for label in labels]
            goals = task.goals(np.clip([label or 0.0 for label in labels], task.low, task.high))
        else:
            columns_of_labels = each_column(task, labels)
            one_hot = [each.one_hot(own) for each, own in columns_of_labels if isinstance(each, Classes)]
            present = np.stack([rows.sum(axis=1) for rows in one_hot], axis=1)
            goals = np.hstack([*one_hot, present] if isinstance(task, Several) else one_hot)
            usable = [bool(row.any()) for row in present]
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
    return PrivateExamples(means, goals, encoded & usable)
