"""The classes of a label column."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from _dp_io import terminal

_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*([eE][+-]?\d+)?")
_FEW_CLASSES = 20


def classes_of(labels: Sequence[str], *, column: str) -> tuple[str, ...]:
    """The distinct labels in sorted order. Scores, ids and a single class are refused."""
    classes = tuple(sorted(set(labels)))
    if len(classes) < 2:
        raise ValueError(
            f"training needs rows of two or more classes, but the usable rows of column {column!r} "
            f"hold {list(classes)}"
        )
    fractions = [label for label in classes if _FRACTION.fullmatch(label)]
    if 2 * len(fractions) >= len(classes):
        raise ValueError(
            f"column {column!r} looks like scores (such as {fractions[0]}), and only classification is "
            "supported; group the scores into named classes, or choose another --label-column"
        )
    if len(classes) == len(labels) > 2 or len(classes) > max(_FEW_CLASSES, len(labels) / 2):
        raise ValueError(
            f"column {column!r} looks like ids or scores: {len(classes)} different values in {len(labels)} "
            "rows; choose a --label-column that holds classes"
        )
    return classes


def warn_of_slips(labels: Sequence[str]) -> None:
    """Points out classes that are probably typing mistakes. They stay apart, since they may be meant."""
    counts = Counter(labels)
    first: dict[str, str] = {}
    for label in counts:
        if (other := first.setdefault(_plain(label), label)) != label:
            terminal.warn(f"the labels {other!r} and {label!r} look alike, but are trained as two classes")
    if lone := [label for label, count in counts.items() if count == 1]:
        terminal.warn(f"{len(lone)} of {len(counts)} classes have only one row, such as {lone[0]!r}")


def _plain(label: str) -> str:
    label = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    try:
        return repr(float(label))
    except ValueError:
        return label
