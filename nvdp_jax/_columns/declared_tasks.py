"""A task that the user declares. One read from protected rows could reveal that one of them is there."""

from collections.abc import Sequence

from _dp_io import checks
from _dp_io.tables import reading
from nvdp_jax._columns.label_columns import Column
from nvdp_jax._tasks import Classes, Scores, Several, Task


def declared_task(
    classes: Sequence[str] | None,
    score_range: Sequence[float] | None,
    name: str | None,
    column: Column | None = None,
) -> Task:
    """The task of `--class` or of `--score-range`. With several label columns, a class is `COLUMN=LABEL`."""
    declared: Task
    if classes is not None and score_range is None:
        declared = _several(classes, column) if isinstance(column, tuple) else _classes(classes)
        flag, kind = "--class", Classes.name
    elif score_range is not None and classes is None and not isinstance(column, tuple):
        declared, flag, kind = _scores(score_range), "--score-range", Scores.name
    else:
        raise ValueError("give --class for each class or, for one column of scores, --score-range LOW HIGH")
    if name not in (None, kind):
        raise ValueError(f"--task {name} does not go with {flag}")
    return declared


def _classes(classes: Sequence[str]) -> Classes:
    labels = {reading.spelled(str(label)) for label in classes}
    if isinstance(classes, str) or len(labels) < 2 or "" in labels:
        raise ValueError(f"give --class once for each of two or more classes, got {classes!r}")
    return Classes(tuple(sorted(labels)))


def _several(classes: Sequence[str], columns: tuple[str, ...]) -> Several:
    labels: dict[str, list[str]] = {column: [] for column in columns}
    for declared in classes:
        column, _, label = str(declared).partition("=")
        if column not in labels:
            raise ValueError(
                f"with several label columns, write each class as COLUMN=LABEL, where COLUMN is one of "
                f"{list(columns)}; got {declared!r}"
            )
        labels[column].append(label)
    if lacking := [column for column in columns if not labels[column]]:
        raise ValueError(
            f"column {lacking[0]!r} has no --class {lacking[0]}=LABEL; where several label columns are "
            "declared, each needs its classes, and none can hold scores"
        )
    return Several(columns, tuple(map(_classes, labels.values())))


def _scores(score_range: Sequence[float]) -> Scores:
    ends = [checks.number("--score-range", end) for end in score_range]
    usable = all(Scores.parse(repr(end)) is not None for end in ends)
    if len(ends) != 2 or not usable or ends[0] >= ends[1]:
        raise ValueError(f"--score-range needs a lower and then a higher score, got {ends}")
    low, high = ends
    # The mean and deviation are those of scores that are uniform over the range.
    return Scores(low, high, (low + high) / 2, (high - low) / 12**0.5)
