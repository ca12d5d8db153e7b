"""Accuracy on labelled images, alone or against the source model. It is not private."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from tta_jax._commands import predicting
from tta_jax._images import class_folders, discovery
from tta_jax.models._classifier import load_classifier


class Estimate(NamedTuple):
    """An accuracy, or a difference between two, with its uncertainty.

    Attributes:
        score: The measured value, as a fraction.
        interval: The low and high ends of its 95% confidence interval.
    """

    score: float
    interval: tuple[float, float]


class Evaluation(NamedTuple):
    """What `evaluate_folder` measured. It is not private.

    Attributes:
        records: The number of images that were scored. Unreadable ones are left out.
        accuracy: The model's top-1 accuracy.
        source: The source model's accuracy on the same images; None without a source model.
        gain: The model's accuracy minus the source model's; None without a source model.
    """

    records: int
    accuracy: Estimate
    source: Estimate | None = None
    gain: Estimate | None = None


def accuracy(correct: np.ndarray) -> Estimate:
    """The fraction that is correct, with Wilson's interval."""
    interval = stats.binomtest(int(correct.sum()), correct.size).proportion_ci(method="wilson")
    return Estimate(float(correct.mean()), (float(interval.low), float(interval.high)))


def gain(correct: np.ndarray, baseline: np.ndarray) -> Estimate:
    """The difference in accuracy on the same images, with Agresti and Min's (2005) paired interval."""
    # Half an image is added to each of the four pairs of outcomes.
    won, lost = np.sum(correct & ~baseline) + 0.5, np.sum(~correct & baseline) + 0.5
    count = correct.size + 2
    centre = float(won - lost) / count
    margin = 1.959964 * math.sqrt(won + lost - (won - lost) ** 2 / count) / count
    return Estimate(float(won - lost) / correct.size, (max(centre - margin, -1.0), min(centre + margin, 1.0)))


def evaluate_folder(
    images: str | Path, *, model: str | Path, source: str | Path | None = None, precision: str = "auto"
) -> Evaluation:
    """Scores a model on a folder that has a subfolder for each class, named by label, wnid or class index.

    `source` is a model to compare with on the same images, such as the one before adaptation.
    """
    folder = Path(images)
    paths = discovery.find(folder)
    classifiers = [load_classifier(name) for name in ([model] if source is None else [model, source])]
    if classifiers[0].labels != classifiers[-1].labels:
        raise ValueError(f"{model} and {source} have different classes, so they cannot be compared")
    truth = np.array(class_folders.true_classes(paths, folder, classifiers[0].labels))
    predictions = [predicting.predict(classifier, paths, folder, precision) for classifier in classifiers]
    # [models, images], with NaN for an image that a model could not read.
    predicted = np.array([[prediction.class_index for prediction in row] for row in predictions], float)
    correct = (predicted == truth)[:, ~np.isnan(predicted).any(axis=0)]
    if source is None:
        return Evaluation(correct.shape[1], accuracy(correct[0]))
    return Evaluation(correct.shape[1], accuracy(correct[0]), accuracy(correct[1]), gain(*correct))
