"""The usable rows of a table, as examples for training that is not private."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._columns.label_columns import Column
from nvdp_jax._tasks import Classes, Task, each_column
from nvdp_jax.encoders._inputs import Item
from nvdp_jax.encoders._vectors import AnyEncoder


class Examples(NamedTuple):
    items: list[Item]
    task: Task | None
    labels: list[Any]

    def only(self, rows: np.ndarray) -> "Examples":
        return Examples([self.items[row] for row in rows], self.task, [self.labels[row] for row in rows])

    def split(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train on, and up to `count` random others. Every class keeps a row to train on."""
        order, needed = random.permutation(len(self.items)), set()
        for task, labels in each_column(self.task, self.labels) if self.task else []:
            last = {labels[row] if isinstance(task, Classes) else labels[row] is None: row for row in order}
            needed |= {*last.values()}
        held_out = np.sort([row for row in order[:count] if row not in needed]).astype(int)
        return np.setdiff1d(order, held_out), held_out


def read(
    table: reading.Table,
    encoder: AnyEncoder,
    columns: Sequence[str],
    label_column: Column | None,
    task_name: str | None,
) -> Examples:
    """Leaves out, with a warning, the rows that lack an input, or a label if there is a `label_column`."""
    items, noun = input_columns.prepare(table, encoder, columns), input_columns.noun(encoder)
    if sum(item is not None for item in items) < 2:
        where = f"; paths are read from the folder {table.folder}" if encoder.audio else ""
        raise ValueError(f"training needs two or more rows with a usable {noun} in {table.name}{where}")
    task, lack = None, f"no usable {noun}"
    labels: list[Any] = [True] * len(items)  # without a task, no row lacks its label
    if label_column is not None:
        task = label_columns.task_in(table, label_column, task_name, [item is not None for item in items])
        labels, lack = label_columns.read(table, label_column, task), f"{lack} or no label"
    rows = [
        (item, label) if item and label is not None else None
        for item, label in zip(items, labels, strict=True)
    ]
    reading.warn_of_gaps(rows, f"have {lack}, and are left out of training")
    input_columns.warn_of_cuts(items, encoder)
    return Examples([row[0] for row in rows if row], task, [row[1] for row in rows if row])
