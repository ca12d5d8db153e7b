"""Scores as the field reports them. Each is a fraction, or a correlation."""

from collections.abc import Sequence

import numpy as np
from scipy import stats


def of_classes(truth: Sequence[str], predicted: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
    """Accuracy; macro F1 over the classes that occur or are predicted; and for two labels, the last's F1."""
    true, found = np.array(truth, object), np.array(predicted, object)

    def f1(label: str) -> float:
        hits = np.sum((true == label) & (found == label))
        return float(2 * hits / max(np.sum(true == label) + np.sum(found == label), 1))

    binary = {"f1": f1(labels[1])} if len(labels) == 2 else {}
    macro = float(np.mean([f1(label) for label in sorted({*truth, *predicted})]))
    return {"accuracy": float(np.mean(true == found)), **binary, "macro_f1": macro}


def of_scores(truth: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    """Pearson's and Spearman's correlations, which are 0 if either side is constant."""
    if np.ptp(truth) == 0 or np.ptp(predicted) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": float(stats.pearsonr(truth, predicted).statistic),
        "spearman": float(stats.spearmanr(truth, predicted).statistic),
    }
