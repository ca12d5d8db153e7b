"""A model's predictions for a folder. They reveal the images, so they are for the operator alone."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from _dp_io import files, messages
from _dp_nn.local_devices import LocalDevices
from tta_jax._commands import metrics
from tta_jax._core import class_scores
from tta_jax._images import batching, class_folders
from tta_jax._images.image_set import ImageSet, open_images
from tta_jax.models._classifier import Classifier
from tta_jax.models._loading import load_classifier

THRESHOLD = 0.5  # a multi-label model predicts the labels that score above it


class _PredictionTuple(NamedTuple):
    path: str
    class_index: int | None = None
    label: str | None = None
    confidence: float | None = None


class Prediction(_PredictionTuple):
    """One image's most likely class. It unpacks as its first four attributes.

    For an unreadable image, all but `path` are None.

    Attributes:
        path: The image's path within the folder or archive, or from the table's folder, with forward slashes.
        class_index: The position of the class among the model's labels.
        label: The name of that class.
        confidence: The probability that the model gives it, to six decimal places.
        scores: From a multi-label model, the probability of each label; otherwise None.
    """

    scores: Mapping[str, float] | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """What the model predicts: `label` or, from a multi-label model, all that score above one half."""
        if self.scores is None:
            return () if self.label is None else (self.label,)
        return tuple(label for label, score in self.scores.items() if score > THRESHOLD)


@functools.partial(jax.jit, static_argnums=1)
def _probabilities(logits: jax.Array, multi_label: bool) -> jax.Array:
    return jax.nn.sigmoid(logits) if multi_label else class_scores.probabilities(logits)


def from_logits(
    names: Sequence[str], readable: np.ndarray, logits: jax.Array | np.ndarray, classifier: Classifier
) -> Iterator[Prediction]:
    """An image that the model turns into NaN gets an empty prediction, as an unreadable one does."""
    probabilities = np.asarray(_probabilities(logits, classifier.multi_label))
    for name, was_read, row in zip(names, readable, probabilities, strict=False):  # padding has no name
        if has_nan := was_read and np.isnan(row).any():
            messages.warn(f"the model gives NaN for {name}")
        if has_nan or not was_read:
            yield Prediction(name)
            continue
        best = int(row.argmax())
        prediction = Prediction(name, best, classifier.labels[best], round(float(row[best]), 6))
        if classifier.multi_label:
            scores = (round(score, 6) for score in row.tolist())
            prediction.scores = dict(zip(metrics.distinct(classifier.labels), scores, strict=True))
        yield prediction


def write_csv(path: Path, predictions: Sequence[Prediction]) -> None:
    """A multi-label model's table has a column of predicted labels, and a column of scores for each."""
    labels = next((row.scores for row in predictions if row.scores), None)
    if labels is None:
        files.write_csv(path, Prediction._fields, predictions)
        return
    rows = (
        (row.path, class_folders.joined(row.labels), *row.scores.values())
        if row.scores
        else (row.path, None, *[None] * len(labels))
        for row in predictions
    )
    files.write_csv(path, ("path", "labels", *(f"score_{label}" for label in labels)), rows)


def predict(classifier: Classifier, images: ImageSet, precision: str) -> list[Prediction]:
    batching.require_readable(images, classifier)
    apply, size, devices = jax.jit(classifier.apply), batching.microbatch_size(classifier), LocalDevices()
    params = devices.copy(classifier._network.in_precision(precision))
    groups = batching.cut(images.files, size)
    predictions: list[Prediction] = []
    for group, batch in zip(groups, batching.read(groups, classifier, size, "Predicting"), strict=True):
        logits = apply(params, devices.split(batch.pixels))
        predictions += from_logits([file.name for file in group], batch.readable, logits, classifier)
    return predictions


def predict_folder(
    images: str | Path,
    *,
    model: str | Path,
    path_column: str | None = None,
    quoting: str | None = None,
    precision: str = "auto",
    **model_options: Any,
) -> list[Prediction]:
    """Classifies every image in a folder, a table of paths or archives, without adapting.

    They come in a table's order, or else sorted by name. `path_column` and `quoting` say how to read a table.
    `model_options` are those of `load_classifier`.
    """
    image_set = open_images(images, path_column=path_column, quoting=quoting)
    return predict(load_classifier(model, **model_options), image_set, precision)
