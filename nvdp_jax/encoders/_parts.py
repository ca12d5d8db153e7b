"""Grouping rows by their padded length, so that few shapes are compiled."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple


class Part(NamedTuple):
    """`rows` are padded to the shape [size, length]."""

    rows: list[int]
    size: int
    length: int


def by_length(lengths: Mapping[int, int], size_for: Callable[[int], int]) -> Iterator[Part]:
    """The rows of `lengths`, in its order within each length. A part's size follows from its length alone."""
    buckets = defaultdict(list)
    for row, length in lengths.items():
        buckets[length].append(row)
    for length, rows in buckets.items():
        size = size_for(length)
        yield from (Part(rows[start : start + size], size, length) for start in range(0, len(rows), size))
