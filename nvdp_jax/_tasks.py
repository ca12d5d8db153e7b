"""What a receiver predicts: one of some classes, or a score. Each task has its loss and its metrics."""

import math
import unicodedata
from collections.abc import Callable, Sequence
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

    def goals(self, labels: Sequence[str]) -> np.ndarray:
        """One-hot rows, scaled by their class's weight."""
        place = {label: index for index, label in enumerate(self.labels)}
        targets = np.array([place[label] for label in labels])
        return np.diag(class_weights(targets)).astype(np.float32)[targets]

    def predictions(self, outputs: np.ndarray) -> list[str]:
        return [self.labels[index] for index in outputs.argmax(axis=1)]

    def metrics(self, truth: Sequence[str], outputs: np.ndarray) -> dict[str, float]:
        return class_metrics(truth, self.predictions(outputs), self.labels)


def class_weights(targets: np.ndarray) -> np.ndarray:
    """Evens out classes of nearly equal size, and leaves a clear imbalance for the head to learn.

    A noisy release is weak evidence, so even a slight excess of one class would sway many predictions.
    """
    counts = np.bincount(targets)
    return counts.mean() / counts if counts.max() <= _NEARLY_BALANCED * counts.min() else np.ones(len(counts))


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

    def predictions(self, outputs: np.ndarray) -> list[float]:
        scores = self.centre + self.scale * outputs[:, 0].astype(np.float64)
        return np.clip(scores, self.low, self.high).tolist()

    def metrics(self, truth: Sequence[float], outputs: np.ndarray) -> dict[str, float]:
        return score_metrics(truth, self.predictions(outputs))


Task = Classes | Scores


def to_dict(task: Task) -> dict[str, Any]:
    return {"task": task.name, **msgspec.structs.asdict(task)}


def from_dict(stored: object, *, source: Path) -> Task:
    either: Any = Task  # msgspec tells the two apart by the key "task"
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
