"""A model's predictions for a folder. They reveal the images, so they are for the operator alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from _dp_nn.local_devices import LocalDevices
from tta_jax._core import class_scores
from tta_jax._images import batching, discovery
from tta_jax.models import _precision
from tta_jax.models._classifier import Classifier, load_classifier


class Prediction(NamedTuple):
    """One image's most likely class. For an unreadable image, all but `path` are None.

    Attributes:
        path: The image's path within the folder, with forward slashes.
        class_index: The position of the class among the model's labels.
        label: The name of that class.
        confidence: The probability that the model gives it, to six decimal places.
    """

    path: str
    class_index: int | None = None
    label: str | None = None
    confidence: float | None = None


def from_logits(
    paths: Sequence[Path], readable: np.ndarray, logits: jax.Array, labels: Sequence[str], folder: Path
) -> Iterator[Prediction]:
    probabilities = np.asarray(class_scores.probabilities(logits))
    for path, was_read, row in zip(paths, readable, probabilities, strict=False):  # padding has no path
        name, best = path.relative_to(folder).as_posix(), int(row.argmax())
        if was_read:
            yield Prediction(name, best, labels[best], round(float(row[best]), 6))
        else:
            yield Prediction(name)


def predict(classifier: Classifier, paths: Sequence[Path], folder: Path, precision: str) -> list[Prediction]:
    batching.require_readable(paths, classifier, folder)
    apply, size, devices = jax.jit(classifier.apply), batching.microbatch_size(classifier), LocalDevices()
    params = devices.copy(_precision.cast(classifier.params, precision))
    groups = batching.cut(paths, size)
    predictions: list[Prediction] = []
    for group, batch in zip(groups, batching.read(groups, classifier, size, "Predicting"), strict=True):
        logits = apply(params, devices.split(batch.pixels))
        predictions += from_logits(group, batch.readable, logits, classifier.labels, folder)
    return predictions


def predict_folder(images: str | Path, *, model: str | Path, precision: str = "auto") -> list[Prediction]:
    """Classifies every image under a folder, in sorted order, without adapting."""
    paths = discovery.find(Path(images))
    return predict(load_classifier(model), paths, Path(images), precision)
