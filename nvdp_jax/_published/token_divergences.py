"""Empirical figures for the papers' token-level model, whose rows differ in length."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdp_jax._divergences import pairwise
from nvdp_jax._divergences.empirical import Empirical, measure_groups
from nvdp_jax._privacy.posteriors import Posterior

# The papers evaluate in batches of this many rows, and compare only within a batch.
_PAPERS_BATCH = 16


class TokenEmpirical(NamedTuple):
    """`Empirical` for the published token-level model. It says nothing about inputs that were not measured.

    The first five fields are those of `Empirical`, over all pairs. Rows of unequal length are infinitely far
    apart at every order, since a release shows its length.

    Attributes:
        equal_length: The same figures with each row compared only to the other rows of its length, or None if
            no two rows have one length.
        papers_average: What the papers report as "max RD", which is not a privacy bound: the divergence is
            averaged over components and dimensions, and its infinite terms are skipped.
    """

    order: float
    max_divergence: float
    bayesian_epsilon: float
    infinite_pairs: float
    pairs: int
    equal_length: Empirical | None
    papers_average: float


def measure_tokens(
    rows: Sequence[Posterior], *, order: float, delta: float, padded_slots: int | None = None
) -> TokenEmpirical:
    """Compares every pair of `rows`, each a clipped `Posterior[K_i, d]` with its prior and no padding.

    A NaN counts as infinite. There are two rows or more, and either all have a `log_alpha` or none has.
    `padded_slots` bears only on `papers_average`. Rows that share a length are copied once.
    """
    average = papers_average(rows, order=order, padded_slots=padded_slots)
    by_length = collections.defaultdict(list)
    for row in rows:
        by_length[len(row.mean)].append(row)
    groups = [_pad_and_stack(group) for group in by_length.values() if len(group) > 1]
    equal = measure_groups(groups, order=order, delta=delta) if groups else None
    pairs = math.comb(len(rows), 2)
    if equal is not None and equal.pairs == pairs:
        return TokenEmpirical(*equal, equal, average)
    finite = 0 if equal is None else round(equal.pairs * (1 - equal.infinite_pairs))
    return TokenEmpirical(order, math.inf, math.inf, (pairs - finite) / pairs, pairs, equal, average)


def papers_average(rows: Sequence[Posterior], *, order: float, padded_slots: int | None = None) -> float:
    """The papers' average, to set beside the "max RD" of arXiv 2603.09583. It is not a privacy bound.

    Rows are padded to `padded_slots` (by default the longest row's) with mean 0, deviation 1 and pseudo-count
    0, and aligned by position. A pair's value is the mean of its finite Gaussian terms, plus the Dirichlet
    divergence over the components with finite terms divided by `padded_slots`. The result is the greatest
    value, in either direction, among pairs within consecutive batches of 16 rows.

    That follows the authors' code in averaging over dimensions and components, skipping infinite terms,
    comparing within batches and passing no mask. Unlike that code, it compares each pseudo-count and not only
    the totals, takes both parts in one direction, and zeroes no outlying pair.

    A diverged row, with a NaN or an infinite parameter, makes it infinite, since skipping that row's terms
    would report a small value.
    """
    excess = order - 1
    components = padded_slots or max(len(row.mean) for row in rows)
    if any(map(_diverged, rows)):
        return math.inf
    greatest = 0.0
    for batch in pairwise.blocks(len(rows), _PAPERS_BATCH):
        # Past the batch's longest row both sides are padding, which adds only to the divisor.
        padded = _pad_and_stack(rows[batch])
        mean, log_std = (np.asarray(field).reshape(len(field), -1) for field in (padded.mean, padded.log_std))
        gaussian = pairwise.gaussian(mean, log_std, mean, log_std, excess)
        values = gaussian.finite_sum / np.maximum(components * padded.mean.shape[-1] - gaussian.infinite, 1)
        if padded.log_alpha is not None:
            log_alpha = np.asarray(padded.log_alpha)
            values += pairwise.dirichlet(log_alpha, log_alpha, excess).finite_sum / components
        np.fill_diagonal(values, 0)
        greatest = max(greatest, float(np.where(np.isnan(values), np.inf, values).max()))
    return greatest


def _diverged(row: Posterior) -> bool:
    counts_usable = row.log_alpha is None or np.all(np.asarray(row.log_alpha) < np.inf)
    return not (counts_usable and np.isfinite(row.mean).all() and np.isfinite(row.log_std).all())


def _pad_and_stack(rows: Sequence[Posterior]) -> Posterior:
    """`Posterior[N, K, d]` for the longest row's K, with the papers' padding."""
    components = max(len(row.mean) for row in rows)

    def stack(fields: Sequence[Any], padding: float) -> Any:
        dtype = np.result_type(np.float32, *{field.dtype for field in fields})
        stacked = np.full((len(fields), components, *fields[0].shape[1:]), padding, dtype)
        for target, field in zip(stacked, fields, strict=True):
            target[: len(field)] = field
        return stacked

    means, log_stds, log_alphas = zip(*rows, strict=True)
    return Posterior(
        stack(means, 0.0), stack(log_stds, 0.0), None if log_alphas[0] is None else stack(log_alphas, -np.inf)
    )
