"""A linear head for vectors without noise, from rows whose vectors and labels are both noisy.

The two noises are independent, so the covariance of the unbiased vectors with the unbiased labels is that of
the clean ones. With the clean vectors' own covariance, this is all that least squares and linear discriminant
analysis need.
"""

import numpy as np

from nvdp_jax._tasks import class_weights

_PRIOR_SCALES = np.geomspace(1e-4, 1, 41)  # the shares of a label's variance that one direction may explain
_LEAST_WITHIN = 0.05  # of the variance in any direction lies within the classes


def updated_covariance(public: np.ndarray, measured: np.ndarray, error: float) -> np.ndarray:
    """Moves `public` towards `measured` as far as they differ by more than the latter's mean squared `error`.

    The released rows may be another mix of classes than the public ones. This is James-Stein shrinkage.
    """
    distance = float(np.mean((measured - public) ** 2))
    weight = 1 - error / distance if distance > error else 0.0
    variances, axes = np.linalg.eigh(public + weight * (measured - public))
    uncertain = weight * np.sqrt(error * len(public))  # about how far the noise can move an eigenvalue
    updated: np.ndarray = (axes * np.maximum(variances, uncertain)) @ axes.T
    return updated


def fit(
    vectors: np.ndarray, goals: np.ndarray, covariance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel [D, outputs] and bias of the logits, or of the score if there is one output.

    Args:
        vectors: [N, D]: unbiased estimates of the clean vectors.
        goals: [N, outputs]: unbiased estimates of one-hot labels, or of standardised scores.
        covariance: [D, D], of clean vectors. By default that of `vectors`, whose noise then acts as a ridge.
    """
    rows, centre, mean_goal = len(vectors), vectors.mean(axis=0), goals.mean(axis=0)
    vectors, goals = vectors - centre, goals - mean_goal
    variances, axes = np.linalg.eigh(vectors.T @ vectors / rows if covariance is None else covariance)
    varies = variances > 1e-6 * variances.max()
    whitening = axes[:, varies] / np.sqrt(variances[varies])
    white = vectors @ whitening
    moments = _shrunk(white.T @ goals / rows, (white**2).T @ goals**2 / rows**2)
    if goals.shape[1] == 1:
        kernel, bias = moments, mean_goal
    else:
        shares = np.maximum(mean_goal, goals.std(axis=0) / np.sqrt(rows) + 1 / rows)
        class_means = moments / shares
        between, directions = np.linalg.eigh(class_means @ moments.T)
        kernel = (directions / np.maximum(1 - between, _LEAST_WITHIN)) @ directions.T @ class_means
        bias = np.log(shares * class_weights(shares)) - np.sum(kernel * class_means, axis=0) / 2
    kernel = whitening @ kernel
    return kernel, bias - centre @ kernel


def _shrunk(moments: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The posterior mean of `moments[D, outputs]`, each column under its likeliest Gaussian prior."""
    total = _PRIOR_SCALES[:, None, None] + noise
    scale = _PRIOR_SCALES[np.sum(np.log(total) + moments**2 / total, axis=1).argmin(axis=0)]
    shrunk: np.ndarray = moments * scale / (scale + noise)
    return shrunk
