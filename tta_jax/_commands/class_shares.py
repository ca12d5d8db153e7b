"""Reading how common each class is, from a table with the columns `label` and `share`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from _dp_io.tables import reading
from tta_jax._default import declared_shares
from tta_jax._images import class_folders

_COLUMNS = ("label", "share")


def read(source: str | Path | Mapping[str, float], labels: Sequence[str], *, multi_label: bool) -> np.ndarray:
    """One share for each of `labels`, as `default_adapter` takes them.

    A share is a fraction, or a percentage with its sign. Classes that are left out divide what remains of 1.
    If every class is listed, the shares may also be whole counts, or add up to 100. With `multi_label`,
    every label needs its prevalence, and they need not add up to anything.
    """
    origin, rows = _rows(source)
    cells: dict[int, str] = {}
    for name, cell in rows:
        if (index := _class_of(origin, name, labels)) in cells:
            raise ValueError(f"{origin} names the class {labels[index]!r} more than once")
        cells[index] = cell or ""
    shares = np.full(len(labels), np.nan)
    for index, cell in cells.items():
        shares[index] = _number(origin, labels[index], cell)

    omitted = np.isnan(shares)
    if multi_label:
        _require_prevalences(origin, shares, labels)
    elif omitted.any():
        shares[omitted] = _remainder(origin, shares, labels[omitted.argmax()]) / omitted.sum()
    elif _on_another_scale(shares) and not any(cell.endswith("%") for cell in cells.values()):
        shares /= shares.sum()
    return declared_shares.checked(shares, len(labels), multi_label=multi_label, name=origin)


def _rows(source: str | Path | Mapping[str, float]) -> tuple[str, list[tuple[str | None, str | None]]]:
    """What to call the source in a message, and its names and shares as text."""
    if isinstance(source, Mapping):
        table = reading.Table("class_shares", [{"label": name, "share": source[name]} for name in source])
    else:
        table = reading.read(source, columns=[_COLUMNS])
    if not all(map(table.has, _COLUMNS)):
        raise ValueError(f"{table.name} needs a header with the columns 'label' and 'share'")
    names, shares = (table.cells(column, option="--class-shares") for column in _COLUMNS)
    return table.name, [row for row in zip(names, shares, strict=True) if any(row)]


def _class_of(origin: str, name: str | None, labels: Sequence[str]) -> int:
    if name is None:
        raise ValueError(f"{origin} has a share without a label")
    try:
        return int(class_folders.truth([name], labels, multi_label=False).argmax())
    except ValueError:
        raise ValueError(
            f"{origin} names {name!r}, which is not exactly one of the model's {len(labels)} classes; "
            f"name a class by its label (such as {labels[0]!r}), wnid or index"
        ) from None


def _number(origin: str, label: str, cell: str) -> float:
    try:
        share = float(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise ValueError(
            f"{origin} gives {label!r} the share {cell!r}; write a number of at least 0, such as 0.02 or 2%"
        )
    return share


def _require_prevalences(origin: str, shares: np.ndarray, labels: Sequence[str]) -> None:
    for label, share in zip(labels, shares, strict=True):
        if not share <= 1:
            found = "no share" if math.isnan(share) else f"the share {share:g}"
            raise ValueError(
                f"{origin} gives {label!r} {found}; a multi-label model needs the share of images "
                "that have each label, such as 0.02 or 2%"
            )


def _remainder(origin: str, shares: np.ndarray, omitted: str) -> float:
    if (total := np.nansum(shares)) > 1 + declared_shares.ROUNDING:
        raise ValueError(
            f"{origin} leaves out {omitted!r}, but its shares add up to {total:g}, which is more than 1; "
            "list every class, or write shares such as 0.02 or 2%"
        )
    return max(1 - total, 0.0)


def _on_another_scale(shares: np.ndarray) -> bool:
    """Whether they are counts, or percentages without the sign."""
    counts = shares.any() and (shares == shares.round()).all()
    return bool(counts or abs(shares.sum() / 100 - 1) <= declared_shares.ROUNDING)
