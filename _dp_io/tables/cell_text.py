"""A cell as text. Each cell is spelled without regard to the others."""

import datetime
import decimal
import json
import numbers
import os
import uuid
from typing import Any

import numpy as np

_EXACT_BELOW = 2.0**53


def text(cell: Any) -> str | None:
    """The cell less surrounding spaces; None if it is empty, missing, or not a single value."""
    if type(cell) is int:  # the usual label, for which the checks below are slow
        return str(cell)
    if isinstance(cell, bytes | os.PathLike):
        cell = os.fsdecode(cell) if isinstance(cell, os.PathLike) else cell.decode("utf-8", "replace")
    if isinstance(cell, str):
        # JSON can escape half of a surrogate pair, which the tokenizers library refuses.
        return cell.encode("utf-8", "replace").decode().strip() or None
    if isinstance(cell, bool | np.bool_):
        return json.dumps(bool(cell))
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, numbers.Real | decimal.Decimal | datetime.date | datetime.time | uuid.UUID):
        # NaN and NaT are how data frames write a missing value. A spreadsheet stores a date as its midnight.
        return str(cell).removesuffix(" 00:00:00") if cell == cell else None
    return None


def whole(cell: Any) -> Any:
    """A whole number as an integer, and anything else as it is.

    Spreadsheets store every number as a float, and one missing value makes pandas do so for a whole column.
    """
    if isinstance(cell, float | np.floating) and abs(float(cell)) < _EXACT_BELOW and cell.is_integer():
        return int(cell)
    return cell
