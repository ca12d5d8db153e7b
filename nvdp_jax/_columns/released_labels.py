"""Which labels go into a release, and with what noise."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from _dp_io import checks
from _dp_io.tables import reading
from accounting._shared import costs
from nvdp_jax._columns import label_columns
from nvdp_jax._columns.declared_tasks import declared_task
from nvdp_jax._columns.label_columns import Column
from nvdp_jax._privacy.label_noise import LabelNoise
from nvdp_jax._tasks import Several, Task

_CONSEQUENCE = "get a random one"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """The options of `Model.release` that concern labels. `column` is None unless the user named it."""

    epsilon: float | None
    column: Column | None
    classes: Sequence[str] | None
    score_range: Sequence[float] | None

    def __post_init__(self) -> None:
        given = {"--label-column": self.column, "--class": self.classes, "--score-range": self.score_range}
        for flag, value in given.items():
            if self.epsilon is None and value is not None:
                raise ValueError(f"{flag} needs --label-epsilon; without it no labels are released")

    def read(
        self, table: reading.Table, trained: Task | None, trained_column: Column | None, rows: int
    ) -> tuple[LabelNoise | None, Column | None, list[Any]]:
        """The noise of each of `rows` rows that share the epsilon, the label column, and the true labels."""
        if self.epsilon is None:
            return None, trained_column, []
        each = costs.share(checks.positive("the label epsilon", self.epsilon), rows)
        column = self.column or trained_column
        if self.classes is not None or self.score_range is not None:
            task = declared_task(self.classes, self.score_range, None, column)
        elif trained is None:
            raise ValueError(
                "a task-agnostic model has no classes, and those of the rows are not public; "
                "with --label-epsilon, give --class for each class, or --score-range LOW HIGH"
            )
        else:
            task = _those_named(trained, column)
        if column is None:  # without a header, one row's keys could choose among the usual columns for all
            column = label_columns.usual_column(table) if table.has_header else "label"
        true = label_columns.known(
            table, column, task, missing=_CONSEQUENCE, unknown=_CONSEQUENCE, needed=False
        )
        return LabelNoise(task, each), column, true


def _those_named(trained: Task, column: Column | None) -> Task:
    """Of a model's several tasks, only those whose columns are named, if it has them all."""
    if not isinstance(trained, Several):
        return trained
    places = label_columns.places_among(label_columns.names(column), trained.names)
    if len(places) in (0, len(trained.names)):
        return trained
    names, tasks = zip(*((trained.names[place], trained.tasks[place]) for place in places), strict=True)
    return Several(names, tasks) if len(tasks) > 1 else tasks[0]
