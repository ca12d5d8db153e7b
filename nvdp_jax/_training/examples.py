"""The usable rows of a table, as examples for training that is not private."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._tasks import Task
from nvdp_jax.encoders._encoder import Encoder, Item


class Examples(NamedTuple):
    items: list[Item]
    task: Task | None
    labels: list[Any]


def read(
    table: reading.Table,
    encoder: Encoder,
    columns: Sequence[str],
    label_column: str | None,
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
        cells = table.cells(label_column, option="--label-column")
        usable = [cell for cell, item in zip(cells, items, strict=True) if item]
        task = label_columns.task_of(usable, column=label_column, name=task_name)
        labels, lack = label_columns.read(table, label_column, task), f"{lack} or no label"
    rows = [
        (item, label) if item and label is not None else None
        for item, label in zip(items, labels, strict=True)
    ]
    reading.warn_of_gaps(rows, f"have {lack}, and are left out of training")
    input_columns.warn_of_cuts(items, encoder)
    return Examples([row[0] for row in rows if row], task, [row[1] for row in rows if row])
