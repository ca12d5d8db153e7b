"""Scores of predictions against true labels, with their uncertainty."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """An accuracy, or a difference between two, with its uncertainty.

    Attributes:
        score: The measured value, as a fraction.
        interval: The low and high ends of its 95% confidence interval.
    """

    score: float
    interval: tuple[float, float]


class ClassScore(NamedTuple):
    """How well a model finds one class. A share of no images is None.

    Attributes:
        recall: The share of the class's images that were predicted as it; in medicine, the sensitivity.
        precision: The share of the images predicted as it that belong to it.
        support: The number of its images.
        auc: For a multi-label model, the chance that an image with the label scores above one without it.
    """

    recall: float | None
    precision: float | None
    support: int
    auc: float | None = None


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


def by_class(
    truth: np.ndarray, predicted: np.ndarray, labels: Sequence[str], scores: np.ndarray | None = None
) -> dict[str, ClassScore]:
    """The classes that occur or are predicted. The arrays are [images, classes], the first two boolean."""
    return {
        name: ClassScore(
            recall=_share(predicted[truth[:, k], k]),
            precision=_share(truth[predicted[:, k], k]),
            support=int(truth[:, k].sum()),
            auc=None if scores is None else _auc(scores[truth[:, k], k], scores[~truth[:, k], k]),
        )
        for k, name in enumerate(distinct(labels))
        if truth[:, k].any() or predicted[:, k].any()
    }


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray, *, multi_label: bool) -> float:
    """The mean recall of the classes that occur. In a multi-label model, each label has two: yes and no."""
    if multi_label:
        truth, predicted = np.hstack([truth, ~truth]), np.hstack([predicted, ~predicted])
    support = truth.sum(axis=0)
    return float(np.mean((truth & predicted).sum(axis=0)[support > 0] / support[support > 0]))


def distinct(labels: Sequence[str]) -> list[str]:
    """The labels, with the class index added to any that occurs twice, as ImageNet's "crane" does."""
    counts = collections.Counter(labels)
    return [label if counts[label] == 1 else f"{label} ({k})" for k, label in enumerate(labels)]


def _share(outcomes: np.ndarray) -> float | None:
    return float(outcomes.mean()) if outcomes.size else None


def _auc(with_label: np.ndarray, without: np.ndarray) -> float | None:
    pairs = with_label.size * without.size
    return float(stats.mannwhitneyu(with_label, without).statistic) / pairs if pairs else None
