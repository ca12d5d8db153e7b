"""A table's label columns, and the task that they set."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from _dp_io import messages, record_ids
from _dp_io.tables import cell_text, reading
from nvdp_jax._tasks import Classes, OneTask, Scores, Several, Task, each_task

Column = str | tuple[str, ...]  # one label column, or two and more

_USUAL_COLUMNS = (("label",), ("Quality",), ("is_duplicate",), ("score",))  # GLUE's
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# A number whose thousands are separated, such as 1,200.5 or 1 200,5.
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)
_NEGATIVE = re.compile(r"\((\d[^()]*)\)|(\d[^-]*)-")  # as accountants write it: (0.5) or 0.5-
_FEW_CLASSES = 20


def named(given: str | Sequence[str] | None) -> Column | None:
    """The `label_column` of a public function, which may be a name or a list of any length."""
    if given is None or isinstance(given, str):
        return given or None
    if len({*map(record_ids.canonical_column, map(str, given))}) < len(given):
        raise ValueError(f"--label-column names a column twice: {list(given)}")
    return tuple(map(str, given)) if len(given) > 1 else next(map(str, given), None)


def names(column: Column | None) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column or ()


def choices(column: Column | None) -> reading.Choices:
    """The names by which to find a table's header: `column` if one was given, or else the usual ones."""
    return _USUAL_COLUMNS if column is None else [names(column)]


def usual_column(table: reading.Table) -> str:
    return table.first_of(_USUAL_COLUMNS, "'label'", option="--label-column")[0]


def read(table: reading.Table, column: Column, task: Task) -> list[Any]:
    """Each row's class or score, or a tuple for several tasks; None if it has no label.

    A cell is read without regard to the other rows.
    """
    return _joined([_read_one(table, *one) for one in _matched(column, task)])


def _matched(column: Column, task: Task) -> list[tuple[str, OneTask]]:
    """Each single task with its column. Columns that have the tasks' own names may come in any order."""
    given, tasks = names(column), each_task(task)
    if len(given) != len(tasks):
        wanted = f"the tasks {list(task.names)}" if isinstance(task, Several) else "one task"
        raise ValueError(f"the model has {wanted}; give as many label columns, not {list(given)}")
    if isinstance(task, Several) and (places := places_among(given, task.names)):
        given = tuple(name for _, name in sorted(zip(places, given, strict=True)))
    return list(zip(given, tasks, strict=True))


def places_among(given: Sequence[str], tasks: Sequence[str]) -> list[int]:
    """The place of each column among the tasks' names, whatever its case; empty unless they all have one."""
    place = {record_ids.canonical_column(name): index for index, name in enumerate(tasks)}
    wanted = [record_ids.canonical_column(name) for name in given]
    return [place[name] for name in wanted] if {*wanted} <= {*place} else []


def _joined(columns: list[list[Any]]) -> list[Any]:
    if len(columns) == 1:
        return columns[0]
    return [None if all(label is None for label in row) else row for row in zip(*columns, strict=True)]


def _read_one(table: reading.Table, column: str, task: OneTask) -> list[Any]:
    cells = table.cells(column, option="--label-column")
    if isinstance(task, Scores):
        return [task.parse(cell and _plain_number(cell)) for cell in cells]
    classes = {*task.labels, None}
    if classes.issuperset(cells):
        return cells
    return [
        cell if cell in classes else next(filter(classes.__contains__, _spellings(cell, value)), cell)
        for cell, value in zip(cells, table.values(column, option="--label-column"), strict=True)
    ]


def _spellings(cell: str | None, value: Any) -> list[str]:
    """Other ways to write a truth value or a stored number. As text, "1" and "1.0" may be different codes."""
    if cell and cell.lower() in ("true", "false"):
        return [cell.lower(), cell.capitalize(), cell.upper()]
    whole = cell_text.whole(value)
    return [f"{whole}", f"{whole}.0"] if isinstance(whole, int | np.integer) else []


def known(
    table: reading.Table, column: Column, task: Task, *, missing: str, unknown: str, needed: bool = True
) -> list[Any]:
    """The labels for a task that is already fixed, with warnings of rows whose label is missing or unknown.

    `missing` and `unknown` end those warnings, by saying what becomes of such rows. If labels are `needed`,
    a column without a usable one raises ValueError.
    """
    found = []
    for name, each in _matched(column, task):
        label = f"label in column {name!r}" if isinstance(task, Several) else "label"
        found.append(_read_one(table, name, each))
        if needed:
            _require_some(found[-1], each, f"column {name!r} of {table.name}")
        reading.warn_of_gaps(found[-1], f"have no {label}, and {missing}")
        if isinstance(each, Classes):
            seen = {*each.labels, None}
            if others := [value for value in found[-1] if value not in seen]:
                messages.warn(
                    f"{len(others)} of {len(table)} rows have a {label} that the model does not know, "
                    f"such as {others[0]!r}, and {unknown}"
                )
    return _joined(found)


def _require_some(labels: Sequence[Any], task: OneTask, described: str) -> None:
    if isinstance(task, Classes) and set(labels).isdisjoint(task.labels):
        raise ValueError(f"{described} holds none of the labels {sorted(task.labels)}")
    if set(labels) == {None}:
        raise ValueError(f"{described} holds no scores")


def task_in(
    table: reading.Table, column: Column, name: str | None, usable: Sequence[bool] | None = None
) -> Task:
    """The task that the labels of the `usable` rows set; by default, those of all the rows."""
    tasks = []
    for each in names(column):
        cells = table.cells(each, option="--label-column")
        cells = cells if usable is None else list(itertools.compress(cells, usable))
        tasks.append(task_of(cells, column=each, name=name))
    return tasks[0] if isinstance(column, str) else Several(column, tuple(tasks))


def task_of(cells: Sequence[str | None], *, column: str, name: str | None) -> OneTask:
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
