"""A table's label column, and the task that it sets."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from _dp_io import messages
from _dp_io.tables import reading
from nvdp_jax._tasks import Classes, Scores, Task

_USUAL_COLUMNS = (("label",), ("Quality",), ("is_duplicate",), ("score",))  # GLUE's
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# A number whose thousands are separated, such as 1,200.5 or 1 200,5.
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)
_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d[^-]*)-")  # as accountants write it: (0.5) or 0.5-
_FEW_CLASSES = 20


def choices(column: str | None) -> reading.Choices:
    """The names by which to find a table's header: `column` if one was given, or else the usual ones."""
    return _USUAL_COLUMNS if column is None else [[column]]


def usual_column(table: reading.Table) -> str:
    return table.first_of(_USUAL_COLUMNS, "'label'", option="--label-column")[0]


def read(table: reading.Table, column: str, task: Task) -> list[Any]:
    """Each row's class or score, or None. A cell is read without regard to the other rows."""
    cells = table.cells(column, option="--label-column")
    if isinstance(task, Scores):
        cells = [cell and _plain_number(cell) for cell in cells]
    return [task.parse(cell) for cell in cells]


def known(
    table: reading.Table, column: str, task: Task, *, missing: str, unknown: str, needed: bool = True
) -> list[Any]:
    """The labels for a task that is already fixed, with warnings of rows whose label is missing or unknown.

    `missing` and `unknown` end those warnings, by saying what becomes of such rows. If labels are `needed`,
    a column without a usable one raises ValueError.
    """
    found = read(table, column, task)
    if needed and isinstance(task, Classes) and set(found).isdisjoint(task.labels):
        raise ValueError(f"column {column!r} of {table.name} holds none of the labels {sorted(task.labels)}")
    if needed and set(found) == {None}:
        raise ValueError(f"column {column!r} of {table.name} holds no scores")
    reading.warn_of_gaps(found, f"have no label, and {missing}")
    if isinstance(task, Classes):
        seen = {*task.labels, None}
        if others := [label for label in found if label not in seen]:
            messages.warn(
                f"{len(others)} of {len(found)} rows have a label that the model does not know, "
                f"such as {others[0]!r}, and {unknown}"
            )
    return found


def task_of(cells: Sequence[str | None], *, column: str, name: str | None) -> Task:
    """The task called `name`. By default it is regression if most of the distinct labels are fractions."""
    if name not in (None, Classes.name, Scores.name):
        raise ValueError(f"task must be {Classes.name} or {Scores.name}; got {name!r}")
    labels = [cell for cell in cells if cell is not None]
    distinct = set(labels)
    fractions = sum(bool(_FRACTION.fullmatch(_plain_number(label))) for label in distinct)
    if name is None and 2 * fractions >= len(distinct) > 1:
        name = Scores.name
    if name == Scores.name:
        return _scores([_plain_number(label) for label in labels], column)
    if len(distinct) < 2:
        raise ValueError(
            f"training needs rows of two or more classes, but the usable rows of column {column!r} "
            f"hold {sorted(distinct)}"
        )
    all_differ = len(distinct) == len(labels) > 2
    if name is None and (all_differ or len(distinct) > max(_FEW_CLASSES, len(labels) / 2)):
        raise ValueError(
            f"column {column!r} looks like ids or scores: {len(distinct)} different values in {len(labels)} "
            f"rows; choose another --label-column, or give --task {Scores.name} or --task {Classes.name}"
        )
    _warn_of_typos(labels)
    return Classes(tuple(sorted(distinct)))


def _scores(labels: Sequence[str], column: str) -> Scores:
    commas = [label for label in labels if "," in label]
    if 0 < len(commas) < len(labels) and all(map(_MAYBE_THOUSANDS.fullmatch, commas)):
        raise ValueError(
            f"the comma of {commas[0]!r} in column {column!r} could mark decimals or thousands; "
            "write the scores with a decimal point and no separators"
        )
    values = np.array([value for value in map(Scores.parse, labels) if value is not None])
    if 2 * len(values) <= len(labels) or np.ptp(values) == 0:
        raise ValueError(f"regression needs different numbers in column {column!r}, which has {labels[:3]}")
    return Scores(*map(float, (values.min(), values.max(), values.mean(), values.std())))


def _plain_number(cell: str) -> str:
    """A number without a spreadsheet's formatting. One like 1,200 is left, since its mark may be decimal."""
    sign, number = "", cell
    if negative := _NEGATIVE.fullmatch(cell):
        sign, number = "-", negative[1] or negative[2]
    grouped = _GROUPED.fullmatch(number)
    if grouped and (grouped["mark"] not in ",." or number.count(",") + number.count(".") > 1):
        number = number.replace(grouped["mark"], "")
    return sign + number


def _warn_of_typos(labels: Sequence[str]) -> None:
    """Points out classes that are probably typing mistakes. They stay apart, since they may be meant."""
    counts = Counter(labels)
    first: dict[str, str] = {}
    for label in counts:
        if (other := first.setdefault(_simplified(label), label)) != label:
            messages.warn(f"the labels {other!r} and {label!r} look alike, but are trained as two classes")
    if lone := [label for label, count in counts.items() if count == 1]:
        messages.warn(f"{len(lone)} of {len(counts)} classes have only one row, such as {lone[0]!r}")


def _simplified(label: str) -> str:
    label = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    try:
        return repr(float(label))
    except ValueError:
        return label
