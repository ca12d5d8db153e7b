"""The task-free projection: the principal components of the rows' directions, half whitened.

A release has the same noise in every coordinate. Without whitening, the lesser components would drown in it.
With full whitening, they would take as much of the unit norm as the leading ones, which most tasks need more.
"""

import numpy as np

_WHITENING = 0.25  # each component is divided by this power of its variance


def fit(means: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre [H] and the matrix [H, size] for the rows' mean states. Spare columns are zero."""
    norms = np.linalg.norm(means.astype(np.float64), axis=1, keepdims=True)
    directions = means / np.where(norms > 0, norms, 1)
    centre = directions.mean(axis=0)
    _, values, axes = np.linalg.svd(directions - centre, full_matrices=False)
    kept = min(size, int(np.sum(values > 1e-6 * np.sqrt(len(means)))))
    if not kept:
        raise ValueError("a task-agnostic model needs rows that differ, but these all point the same way")
    matrix = axes[:kept].T * (values[0] / values[:kept]) ** (2 * _WHITENING)
    return centre.astype(np.float32), np.pad(matrix, ((0, 0), (0, size - kept))).astype(np.float32)
