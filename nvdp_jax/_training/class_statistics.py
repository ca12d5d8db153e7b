"""What a receiver needs to know of its sender's mistakes, to decode answers and to count classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nvdp_jax._estimators import class_shares, response_decoding
from nvdp_jax._estimators.class_shares import Counter
from nvdp_jax._estimators.response_decoding import Confusion
from nvdp_jax._networks.pooling import LinearHead
from nvdp_jax._privacy.response import Response


def response_head(response: Response, confusions: Sequence[Confusion], sizes: Sequence[np.ndarray]) -> Any:
    """The variables of the `LinearHead` that gives each task's posterior from its answer."""
    kernel = np.zeros((response.dim, sum(response.classes)))
    each = zip(response.columns, confusions, sizes, response.redraw_chances, strict=True)
    for columns, confusion, own_sizes, redraw_chance in each:
        kernel[columns, columns] = response_decoding.answer_logits(confusion, own_sizes, redraw_chance)
    return LinearHead.variables_of(kernel, np.zeros(kernel.shape[1]))


def response_counters(response: Response, confusions: Sequence[Confusion]) -> dict[int, Counter]:
    """Each task is counted from its own answers alone."""
    found = [
        class_shares.counter(np.eye(response.dim)[columns], confusion.counts, confusion.noise)
        for columns, confusion in zip(response.columns, confusions, strict=True)
    ]
    return {place: counter for place, counter in enumerate(found) if counter}
