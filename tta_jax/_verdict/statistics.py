"""What one record says about two models, as a vector of norm at most 1, and how to read a sum of them.

Only predictions count, never confidence. Wherever an axis has two models, the changed one comes first.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# A yes or no enters as plus or minus its weight, which halves its noise. The squares add up to just under 1:
# usable^2 + changed^2 + 2 stable^2 + 2 predicted^2.
_USABLE, _CHANGED, _STABLE, _PREDICTED = 0.45, 0.2, 0.3, 0.535


class Rates(NamedTuple):
    """Means over the usable records. With noise they may lie outside [0, 1]."""

    changed: np.ndarray  # [...] how often the two models predict differently
    stable: np.ndarray  # [..., 2] how often each keeps its prediction when the image is moved
    predicted: np.ndarray  # [..., 2, classes] how often each predicts each class


def predictions(logits: np.ndarray, *, multi_label: bool) -> np.ndarray | None:
    """From one image's logits [2, K] on its two views: bool[2, classes], or None unless all are finite."""
    if not np.isfinite(logits).all():
        return None
    if multi_label:
        return logits > 0
    if logits.shape[-1] == 1:
        return np.concatenate([logits <= 0, logits > 0], axis=-1)
    return logits.argmax(axis=-1, keepdims=True) == np.arange(logits.shape[-1])


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each statistic lies in a record's vector, and with what weight."""

    classes: int
    multi_label: bool

    @property
    def size(self) -> int:
        return 4 + 2 * self.classes

    @property
    def _class_weight(self) -> float:
        """A multi-label model may predict every label at once."""
        return _PREDICTED / math.sqrt(self.classes if self.multi_label else 1)

    def vector(self, images: Iterable[tuple[np.ndarray | None, np.ndarray | None]]) -> np.ndarray:
        """The mean over a record's images, given both models' `predictions` for each.

        An image that either model has none for is left out, and a record with no other image gives zero.
        """
        total, count = np.zeros(self.size), 0
        for model, source in images:
            if model is not None and source is not None:
                total, count = total + self._of_image(model, source), count + 1
        return total / max(count, 1)

    def _of_image(self, model: np.ndarray, source: np.ndarray) -> np.ndarray:
        answers = [(model[0] != source[0]).any(), *((each[0] == each[1]).all() for each in (model, source))]
        signs = np.where(answers, 1, -1) * [_CHANGED, _STABLE, _STABLE]
        return np.concatenate([[_USABLE], signs, self._class_weight * np.append(model[0], source[0])])

    def usable(self, total: np.ndarray) -> np.ndarray:
        """How many usable records a sum [..., size] holds."""
        return total[..., 0] / _USABLE

    def rates(self, total: np.ndarray) -> Rates:
        """Reads a sum [..., size] that holds at least one usable record."""
        mean = total / self.usable(total)[..., None]
        predicted = mean[..., 4:].reshape(*total.shape[:-1], 2, self.classes) / self._class_weight
        return Rates((1 + mean[..., 1] / _CHANGED) / 2, (1 + mean[..., 2:4] / _STABLE) / 2, predicted)

    def noise_in_count(self, noise_multiplier: float) -> float:
        """The deviation that the noise gives `usable`."""
        return noise_multiplier / _USABLE

    def noise_in_share(self, noise_multiplier: float, records: float) -> float:
        """The deviation that the noise gives one class's share of the predictions."""
        return noise_multiplier / (self._class_weight * records)
