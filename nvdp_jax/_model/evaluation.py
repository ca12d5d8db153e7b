"""Scores over several noise draws."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from _dp_io.privacy_record import PrivacyRecord
from nvdp_jax._divergences.empirical import Empirical
from nvdp_jax._published.token_divergences import TokenEmpirical


class Evaluation(NamedTuple):
    """What `Model.evaluate` found. These figures come from the raw rows, and no guarantee covers them.

    Attributes:
        metric: "accuracy" for classes, and "pearson" for scores.
        score: Its mean over the noise draws, as a fraction.
        score_std: Its standard deviation between draws; None for a single draw.
        records: How many rows were scored.
        certified: The guarantee of one release, which holds for every input.
        empirical: Divergences between the rows measured. None for the cap, without noise, or for one row.
        metrics: The mean of every metric: "accuracy", "macro_f1" and, with two classes, the "f1" of the one
            that sorts last; or "pearson" and "spearman".
        metrics_std: Their standard deviations; empty for a single draw.
        receiver_score: `metric` from the release alone. It is `score`, except for the papers' model, which
            also reads the clean states.
    """

    metric: str
    score: float
    score_std: float | None
    records: int
    certified: PrivacyRecord
    empirical: Empirical | TokenEmpirical | None
    metrics: dict[str, float]
    metrics_std: dict[str, float]
    receiver_score: float


def summarise(
    draws: Sequence[Mapping[str, float]],
    receiver_draws: Sequence[Mapping[str, float]],
    *,
    records: int,
    certified: PrivacyRecord,
    empirical: Empirical | TokenEmpirical | None,
) -> Evaluation:
    """Averages each draw's metrics, of which the first is the headline one."""
    values = {name: [draw[name] for draw in draws] for name in draws[0]}
    means = {name: float(np.mean(found)) for name, found in values.items()}
    deviations = {name: float(np.std(found, ddof=1)) for name, found in values.items() if len(draws) > 1}
    metric = next(iter(means))
    return Evaluation(
        metric=metric,
        score=means[metric],
        score_std=deviations.get(metric),
        records=records,
        certified=certified,
        empirical=empirical,
        metrics=means,
        metrics_std=deviations,
        receiver_score=float(np.mean([draw[metric] for draw in receiver_draws])),
    )
