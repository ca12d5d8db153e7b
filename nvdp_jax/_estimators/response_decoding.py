"""The best use of a randomised answer, given how often the sender confuses each pair of classes."""

from typing import NamedTuple

import numpy as np

from nvdp_jax._tasks import class_weights

# Before any rows are seen, each class counts as this many rows, with this accuracy. So a table of few or
# noisy counts leaves the answer as it is.
_PRIOR_ROWS, _PRIOR_ACCURACY = 10, 0.8


class Confusion(NamedTuple):
    counts: np.ndarray  # [predicted class, true class]
    noise: float = 0.0  # the deviation of the noise on each count, if they are private


def answer_logits(confusion: Confusion, sizes: np.ndarray, redraw_chance: float) -> np.ndarray:
    """[answer, true class]: the log posterior, up to a constant. `sizes` are the classes' numbers of rows."""
    counts, classes = confusion.counts, len(sizes)
    prior_rows, one_hot = _PRIOR_ROWS + classes * confusion.noise, np.eye(classes)
    accuracy = (np.trace(counts) + prior_rows * _PRIOR_ACCURACY) / (counts.sum() + prior_rows)
    smoothed = counts + prior_rows * (accuracy * one_hot + (1 - accuracy) * (1 - one_hot) / (classes - 1))
    likelihood = (1 - redraw_chance) * smoothed / smoothed.sum(axis=0) + redraw_chance / classes
    sizes = sizes + 1 + confusion.noise
    logits: np.ndarray = np.log(likelihood * sizes * class_weights(sizes))
    return logits


def accuracy_with_fewer_answers(logits: np.ndarray, true: np.ndarray, epsilon: float) -> float:
    """The best accuracy of randomised response among only the commonest classes, of which some are left out.

    Fewer answers are each kept more often, so this can beat response among all the classes (Ghazi et al.,
    arXiv 2102.06062). A cap can learn to do much the same, and has no other way to be the better mechanism.
    """
    commonest = np.argsort(-np.bincount(true, minlength=logits.shape[1]))
    best, top_logit, predicted = 0.0, logits[:, commonest[0]], np.full(len(true), commonest[0])
    for answers, added in enumerate(commonest[1:-1], start=2):
        predicted = np.where(logits[:, added] > top_logit, added, predicted)
        top_logit = np.maximum(top_logit, logits[:, added])
        right, possible = np.mean(predicted == true), np.mean(np.isin(true, commonest[:answers]))
        other = np.exp(-epsilon)  # the chance of each other answer, over that of the predicted one
        best = max(best, float(right + (possible - right) * other) / (1 + (answers - 1) * other))
    return best
