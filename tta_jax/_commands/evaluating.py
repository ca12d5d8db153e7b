"""Accuracy on labelled images, alone or against the source model. It is not private."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tta_jax._commands import metrics, predicting
from tta_jax._commands.metrics import ClassScore, Estimate
from tta_jax._commands.predicting import Prediction
from tta_jax._images import class_folders
from tta_jax._images.image_set import open_images
from tta_jax.models._classifier import Classifier
from tta_jax.models._loading import load_classifier, load_pair


class _EvaluationTuple(NamedTuple):
    records: int
    accuracy: Estimate
    source: Estimate | None = None
    gain: Estimate | None = None


class Evaluation(_EvaluationTuple):
    """What `evaluate_folder` measured. It is not private. It unpacks as its first four attributes.

    Attributes:
        records: The number of images that were scored. Unreadable ones are left out.
        accuracy: The model's top-1 accuracy; for a multi-label model, the share with every label right.
        source: The source model's accuracy on the same images; None without a source model.
        gain: The model's accuracy minus the source model's; None without a source model.
        balanced_accuracy: The mean of the classes' recalls, so that a rare class counts as much as any.
        classes: The scores of each class that occurs or is predicted, by its label.
        source_balanced_accuracy: The source model's; None without one.
        source_classes: The source model's; None without one.
    """

    balanced_accuracy: float | None = None
    classes: Mapping[str, ClassScore] | None = None
    source_balanced_accuracy: float | None = None
    source_classes: Mapping[str, ClassScore] | None = None


class _Scored(NamedTuple):
    correct: np.ndarray
    balanced_accuracy: float
    classes: dict[str, ClassScore]


def evaluate_folder(
    images: str | Path,
    *,
    model: str | Path,
    source: str | Path | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    quoting: str | None = None,
    precision: str = "auto",
    **model_options: Any,
) -> Evaluation:
    """Scores a model on a folder that has a subfolder for each class, named by label, wnid or class index.

    `images` may also be archives of such folders, or a table with a `path_column` and a `label_column`. For a
    multi-label model, a class's name joins its labels with "+", or is "none". `source` is a model to compare
    with on the same images, such as the one before adaptation. `model_options` are those of
    `load_classifier`.
    """
    image_set = open_images(images, path_column=path_column, label_column=label_column, quoting=quoting)
    names = image_set.class_names()
    models = (
        [load_classifier(model, **model_options)]
        if source is None
        else load_pair(model, source, **model_options)
    )
    truth = class_folders.truth(names, models[0].labels, multi_label=models[0].multi_label)
    predictions = [predicting.predict(classifier, image_set, precision) for classifier in models]
    read = np.flatnonzero(np.all([[row.label is not None for row in rows] for rows in predictions], axis=0))
    scored = [_score([rows[index] for index in read], truth[read], models[0]) for rows in predictions]
    after, before = scored[0], scored[-1]
    found = Evaluation(len(read), metrics.accuracy(after.correct))
    if source is not None:
        found = found._replace(
            source=metrics.accuracy(before.correct), gain=metrics.gain(after.correct, before.correct)
        )
        found.source_balanced_accuracy, found.source_classes = before.balanced_accuracy, before.classes
    found.balanced_accuracy, found.classes = after.balanced_accuracy, after.classes
    return found


def _score(predictions: Sequence[Prediction], truth: np.ndarray, classifier: Classifier) -> _Scored:
    if classifier.multi_label:
        scores = np.array([[*(row.scores or {}).values()] for row in predictions])
        predicted = scores > predicting.THRESHOLD
    else:
        scores = None
        predicted = np.array([row.class_index for row in predictions])[:, None] == np.arange(truth.shape[1])
    return _Scored(
        correct=(predicted == truth).all(axis=1),
        balanced_accuracy=metrics.balanced_accuracy(truth, predicted, multi_label=classifier.multi_label),
        classes=metrics.by_class(truth, predicted, classifier.labels, scores),
    )
