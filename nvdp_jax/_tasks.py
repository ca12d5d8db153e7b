"""What a receiver predicts: one of some classes, or a score."""

import dataclasses
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _dp_io import checks
from nvdp_jax import _metrics, _stored

Loss = Callable[[Any, Any], jax.Array]  # outputs and goals to one loss a row

_NEARLY_BALANCED = 1.5
_LARGEST_SCORE = 1e30


def squared_error(outputs: jax.Array, goals: jax.Array) -> jax.Array:
    return jnp.mean((outputs - goals) ** 2, axis=-1)


@dataclasses.dataclass(frozen=True)
class Classes:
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
        return _metrics.of_classes(truth, self.predictions(outputs), self.labels)

    def to_dict(self) -> dict[str, Any]:
        return {"task": self.name, "labels": self.labels}

    def __str__(self) -> str:
        return f"the classes {', '.join(self.labels)}"


def class_weights(targets: np.ndarray) -> np.ndarray:
    """Evens out classes of nearly equal size, and leaves a clear imbalance for the head to learn.

    A noisy release is weak evidence, so even a slight excess of one class would sway many predictions.
    """
    counts = np.bincount(targets)
    return counts.mean() / counts if counts.max() <= _NEARLY_BALANCED * counts.min() else np.ones(len(counts))


@dataclasses.dataclass(frozen=True)
class Scores:
    """Regression. A network's output is a score less `centre`, over `scale`."""

    low: float
    high: float
    centre: float
    scale: float

    name: ClassVar = "regression"
    outputs: ClassVar = 1
    loss = staticmethod(squared_error)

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
        return _metrics.of_scores(truth, self.predictions(outputs))

    def to_dict(self) -> dict[str, Any]:
        return {"task": self.name, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return f"scores from {self.low:g} to {self.high:g}"


Task = Classes | Scores


def from_dict(stored: Mapping[str, Any]) -> Task:
    if stored["task"] == Classes.name:
        return Classes(_stored.texts(stored, "labels"))
    if stored["task"] != Scores.name:
        raise ValueError(f"unknown task {stored['task']!r}")
    low, high, centre = (checks.number(key, stored[key]) for key in ("low", "high", "centre"))
    checks.positive("high less low", high - low)
    return Scores(low, high, centre, checks.positive("scale", stored["scale"]))
