"""What a receiver predicts: a class, a score, or several of these. Each task has its loss and metrics."""

import dataclasses
import itertools
import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
from scipy import stats

from _dp_io import checks, formats

Loss = Callable[[Any, Any], jax.Array]  # from outputs and goals to each row's loss

_NEARLY_BALANCED = 1.5
_LARGEST_SCORE = 1e30


def squared_error(outputs: jax.Array, goals: jax.Array) -> jax.Array:
    return jnp.mean((outputs - goals) ** 2, axis=-1)


class Classes(msgspec.Struct, frozen=True, tag_field="task", tag="classification"):
    labels: tuple[str, ...]

    name: ClassVar = "classification"
    loss = staticmethod(optax.softmax_cross_entropy)

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @staticmethod
    def parse(cell: str | None) -> str | None:
        return cell

    def indices(self, labels: Sequence[str | None]) -> np.ndarray:
        """Each label's place among the classes, or -1 if it is missing or unknown."""
        place: dict[str | None, int] = {label: index for index, label in enumerate(self.labels)}
        return np.array([place.get(label, -1) for label in labels], int)

    def one_hot(self, labels: Sequence[str | None]) -> np.ndarray:
        """[N, classes], with zeros for a label that is missing or unknown."""
        return np.asarray(self.indices(labels)[:, None] == np.arange(self.outputs), np.float32)

    def goals(self, labels: Sequence[str]) -> np.ndarray:
        """One-hot rows, scaled by their class's weight."""
        one_hot = self.one_hot(labels)
        return np.asarray(one_hot * class_weights(one_hot.sum(axis=0, dtype=float)), np.float32)

    def predictions(self, outputs: np.ndarray) -> list[Any]:
        return _where_usable([self.labels[index] for index in outputs.argmax(axis=1)], outputs)

    def metrics(self, truth: Sequence[str], outputs: np.ndarray) -> dict[str, float]:
        return class_metrics(truth, self.predictions(outputs), self.labels)


def class_weights(sizes: np.ndarray) -> np.ndarray:
    """Evens out classes of nearly equal size, and leaves a clear imbalance for the head to learn.

    A noisy release is weak evidence, so even a slight excess of one class would sway many predictions.
    """
    nearly_balanced = 0 < sizes.max() <= _NEARLY_BALANCED * sizes.min()
    return sizes.mean() / sizes if nearly_balanced else np.ones(len(sizes))


class Scores(msgspec.Struct, frozen=True, tag_field="task", tag="regression"):
    """Regression. A network's output is (score - centre) / scale."""

    low: float
    high: float
    centre: float
    scale: float

    name: ClassVar = "regression"
    outputs: ClassVar = 1
    loss = staticmethod(squared_error)

    def __post_init__(self) -> None:
        checks.number("centre", self.centre)
        checks.positive("the range from low to high", self.high - self.low)
        checks.positive("scale", self.scale)

    @staticmethod
    def parse(cell: str | None) -> float | None:
        """A number, with a decimal point or comma. Anything else is a missing score."""
        try:
            value = float(
                unicodedata.normalize("NFKC", cell or "").replace(",", ".").replace("\N{MINUS SIGN}", "-")
            )
        except ValueError:
            return None
        return value if math.isfinite(value) and abs(value) < _LARGEST_SCORE else None

    def goals(self, scores: Sequence[float] | np.ndarray) -> np.ndarray:
        return ((np.asarray(scores) - self.centre) / self.scale).astype(np.float32)[:, None]

    def predictions(self, outputs: np.ndarray) -> list[Any]:
        scores = self.centre + self.scale * outputs[:, 0].astype(np.float64)
        return _where_usable(np.clip(scores, self.low, self.high).tolist(), outputs)

    def metrics(self, truth: Sequence[float], outputs: np.ndarray) -> dict[str, float]:
        return score_metrics(truth, self.predictions(outputs))


OneTask = Classes | Scores


def _where_usable(predictions: list[Any], outputs: np.ndarray) -> list[Any]:
    """None in place of the prediction of each row whose outputs are NaN, as an unusable row's are."""
    for row in np.flatnonzero(np.isnan(outputs[:, 0])):
        predictions[row] = None
    return predictions


def spans(widths: Sequence[int]) -> list[slice]:
    """Where parts of these widths lie when they are put end to end."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(widths, initial=0))]


@dataclasses.dataclass(frozen=True)
class JoinedLoss:
    """The mean of several losses. Their goals lie end to end, followed by each one's weight, 0 or 1."""

    losses: tuple[Loss, ...]
    widths: tuple[int, ...]

    def __call__(self, outputs: jax.Array, goals: jax.Array) -> jax.Array:
        each = zip(self.losses, spans(self.widths), strict=True)
        losses = jnp.stack([loss(outputs[..., span], goals[..., span]) for loss, span in each], axis=-1)
        return jnp.mean(losses * goals[..., -len(self.losses) :], axis=-1)


class Several(msgspec.Struct, frozen=True, tag_field="task", tag="several"):
    """Tasks that share a release. Their outputs lie end to end, and a row's label is a tuple with gaps."""

    names: tuple[str, ...]
    tasks: tuple[OneTask, ...]

    name: ClassVar = "several"

    def __post_init__(self) -> None:
        if not len(self.tasks) == len(self.names) == len(set(self.names)) > 1:
            raise ValueError(f"several tasks each need a name of their own, got {list(self.names)}")

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(task.outputs for task in self.tasks)

    @property
    def outputs(self) -> int:
        return sum(self.widths)

    @property
    def loss(self) -> Loss:
        return JoinedLoss(tuple(task.loss for task in self.tasks), self.widths)

    def by_task(self, labels: Sequence[Any]) -> list[list[Any]]:
        """Each task's column of labels. A row with no label at all is None."""
        return [[row and row[place] for row in labels] for place in range(len(self.tasks))]

    def goals(self, labels: Sequence[Any]) -> np.ndarray:
        goals = np.zeros((len(labels), self.outputs + len(self.tasks)), np.float32)
        for place, (task, span, rows, own) in enumerate(self._labelled(labels)):
            goals[rows, span], goals[rows, self.outputs + place] = task.goals(own), 1
        return goals

    def predictions(self, outputs: np.ndarray) -> dict[str, Any]:
        each = zip(self.names, self.tasks, spans(self.widths), strict=True)
        return {name: task.predictions(outputs[:, span]) for name, task, span in each}

    def metrics(self, truth: Sequence[Any], outputs: np.ndarray) -> dict[str, float]:
        """The mean of the tasks' first metrics, and then every metric of each, as `METRIC_NAME`."""
        found = [task.metrics(own, outputs[rows, span]) for task, span, rows, own in self._labelled(truth)]
        firsts, values = zip(*(next(iter(metrics.items())) for metrics in found), strict=True)
        named = zip(self.names, found, strict=True)
        each = {f"{metric}_{name}": value for name, metrics in named for metric, value in metrics.items()}
        return {firsts[0] if len(set(firsts)) == 1 else "score": float(np.mean(values)), **each}

    def _labelled(self, labels: Sequence[Any]) -> Iterator[tuple[OneTask, slice, list[int], list[Any]]]:
        """Each task with its outputs, the rows that have its label, and their labels."""
        for task, span, column in zip(self.tasks, spans(self.widths), self.by_task(labels), strict=True):
            rows = [row for row, label in enumerate(column) if label is not None]
            yield task, span, rows, [column[row] for row in rows]


Task = Classes | Scores | Several


def each_task(task: Task) -> tuple[OneTask, ...]:
    return task.tasks if isinstance(task, Several) else (task,)


def each_column(task: Task, labels: Sequence[Any]) -> list[tuple[OneTask, Sequence[Any]]]:
    """Each single task, with its own label of every row."""
    if isinstance(task, Several):
        return list(zip(task.tasks, task.by_task(labels), strict=True))
    return [(task, labels)]


def class_counts(task: Task | None) -> tuple[int, ...] | None:
    """How many classes each task has; None unless all of them are classifications."""
    if task is None or not all(isinstance(each, Classes) for each in each_task(task)):
        return None
    return tuple(each.outputs for each in each_task(task))


def to_dict(task: Task) -> dict[str, Any]:
    return dict(msgspec.to_builtins(task, enc_hook=str))  # NumPy's strings are not among msgspec's types


def from_dict(stored: object, *, source: Path) -> Task:
    either: Any = Task  # msgspec tells them apart by the key "task"
    return formats.decode(stored, either, source=source)


def class_metrics(truth: Sequence[str], predicted: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
    """Accuracy; macro F1 over the classes that occur or are predicted; and for two labels, the last's F1."""
    true, found = np.array(truth, object), np.array(predicted, object)

    def f1(label: str) -> float:
        hits = np.sum((true == label) & (found == label))
        return float(2 * hits / max(np.sum(true == label) + np.sum(found == label), 1))

    binary = {"f1": f1(labels[1])} if len(labels) == 2 else {}
    macro = float(np.mean([f1(label) for label in sorted({*truth, *predicted})]))
    return {"accuracy": float(np.mean(true == found)), **binary, "macro_f1": macro}


def score_metrics(truth: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    """Pearson's and Spearman's correlations, which are 0 if either side is constant."""
    if np.ptp(truth) == 0 or np.ptp(predicted) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": float(stats.pearsonr(truth, predicted).statistic),
        "spearman": float(stats.spearmanr(truth, predicted).statistic),
    }
