"""Putting a release's rows in a secret order, and the smaller epsilon that the file then has."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import accounting
from _dp_io import checks, messages
from _dp_io.privacy_record import PrivacyRecord, Shuffled
from dp_jax._shared import HostRandom
from nvdp_jax._model.release_file import Release
from nvdp_jax._privacy.mechanisms import ORDER_OF_ROWS

_DELTA = 1e-6
_NOTICEABLE_GAIN = 0.01
_ASSUMPTION = (
    "under `shuffled` alone: a receiver who learns the rows' order, ids or unshuffled labels, or the other "
    "rows' noise"
)


def checked_delta(shuffle: bool, delta: float | None) -> float:
    if delta is not None and not shuffle:
        raise ValueError("--shuffle-delta needs --shuffle")
    return _DELTA if delta is None else checks.probability("--shuffle-delta", delta)


def with_figure(record: PrivacyRecord, *, rows: int, delta: float, one_row_each: bool) -> PrivacyRecord:
    """The record of a shuffled file. `record.epsilon` is that of a whole row, labels included."""
    not_covered = tuple(text.replace(ORDER_OF_ROWS, "the number of the rows") for text in record.not_covered)
    record = dataclasses.replace(record, not_covered=not_covered)
    if not record.private:
        return record
    if record.delta or not one_row_each:
        cause = "their mechanism's delta is not 0" if record.delta else "a person can have several of them"
        messages.warn(f"the rows are shuffled, but get no smaller epsilon for it, since {cause}")
        return record
    epsilon = accounting.shuffled_epsilon(record.epsilon, records=rows, delta=delta)
    if epsilon > (1 - _NOTICEABLE_GAIN) * record.epsilon:
        messages.warn(f"shuffling gains almost nothing with only {rows} rows at this epsilon")
    return dataclasses.replace(
        record, shuffled=Shuffled(epsilon, delta), not_covered=(*not_covered, _ASSUMPTION)
    )


def shuffled(release: Release, *, insecure_seed: int | None) -> Release:
    """All the rows in one uniformly random order, each with its own label."""
    order = HostRandom(insecure_seed).permutation(len(release))

    def reordered(field: Any) -> jax.Array:
        return jnp.asarray(np.asarray(field)[order])

    labels = None if release.labels is None else release.labels[order]
    return dataclasses.replace(
        release, sample=jax.tree.map(reordered, release.sample), labels=labels, shuffled=True
    )
