"""Reading a table from a file or from rows in Python, and reading its columns."""

import itertools
import json
import numbers
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from _dp_io import messages
from _dp_io.tables import file_types, tfds_source
from _dp_io.tables.splitting import QUOTINGS

_COLUMNS_SHOWN = 20
_RUNS_SHOWN = 100

Rows = Sequence[Mapping[str, Any]]
Choices = Sequence[Sequence[str]]  # alternative sets of column names


class Table:
    """Rows of named cells, which never change. A name matches whatever its case and spacing.

    Without a `header`, the columns are whatever keys the rows have. Paths in cells start from `folder`.
    """

    def __init__(
        self, name: str, rows: Rows, *, header: Sequence[str] | None = None, folder: Path = Path()
    ) -> None:
        self.name, self.rows, self.folder = name, rows, folder
        self.has_header = header is not None
        self._columns = _keys(rows) if header is None else header
        if not rows:
            raise ValueError(f"{name} has no rows")
        if not self._columns:
            raise ValueError(f"{name} has no columns; each line should be one JSON object")

    def cells(self, column: str, *, option: str) -> list[str | None]:
        """A column's cells as text, normalised by `spelled`; None where one is empty or missing."""
        return [cell and spelled(cell) for cell in self.paths(column, option=option)]

    def paths(self, column: str, *, option: str) -> list[str | None]:
        """As `cells`, but with accents left as they are, since a file system may tell the forms apart."""
        return [_text(value) for value in self.values(column, option=option)]

    def values(self, column: str, *, option: str) -> list[Any]:
        """A column as it was given, which for JSON Lines and Python's rows need not be text."""
        if not self.has(column):
            raise ValueError(f"{self.name} has no column {column!r}; {self._advice(option)}")
        if any(self._columns.count(name) > 1 for name in self._columns if _folded(name) == _folded(column)):
            raise ValueError(f"{self.name} has more than one column named {column!r}")
        return [_cell(row, column) for row in self.rows]

    def texts(self, columns: Sequence[str]) -> list[tuple[str, ...] | None]:
        """Each row's text or pair; None where a part of it is empty or missing."""
        if isinstance(columns, str) or not 1 <= len(columns) <= 2:
            raise ValueError(f"give a list of one text column, or two for pairs; got {columns!r}")
        cells = [self.cells(column, option="--text-column") for column in columns]
        return [None if None in row else row for row in zip(*cells, strict=True)]

    def first_of(self, choices: Choices, described: str, *, option: str) -> Sequence[str]:
        """The first of `choices` whose columns are all here."""
        for columns in choices:
            if all(map(self.has, columns)):
                return columns
        raise ValueError(f"{self.name} has no column {described}; {self._advice(option)}")

    def has(self, column: str) -> bool:
        return _among(self._columns, [column])

    def _advice(self, option: str) -> str:
        shown = ", ".join(repr(name[:60]) for name in self._columns[:_COLUMNS_SHOWN])
        more = ", ..." if len(self._columns) > _COLUMNS_SHOWN else ""
        return f"its columns are {shown}{more}. Name one with {option}, or mend the header"


Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Table


def read(data: Data, *, quoting: str | None = None, columns: Choices = ()) -> Table:
    """The table in a file, or the one made of rows that map column names to values.

    A CSV or TSV file may have a title above its header. The header is the first line that has all the names
    of one of `columns`, or else the first line that is not empty.
    """
    if quoting is not None:
        if quoting not in QUOTINGS:
            raise ValueError(f"--quoting must be one of {', '.join(QUOTINGS)}; got {quoting!r}")
        if not isinstance(data, str | os.PathLike) or not file_types.takes_quoting(Path(data)):
            raise ValueError("--quoting is only for a .csv or .tsv file; leave it out")
    if isinstance(data, Table):
        return data
    if isinstance(data, str) and data.startswith(tfds_source.PREFIX):
        rows = tfds_source.rows(data)
        return Table(data, rows, header=_keys(rows))  # the set declares the same features for every row
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        found = file_types.read(path, quoting, lambda cells: any(_among(cells, names) for names in columns))
        return Table(str(path), found.rows, header=found.header, folder=path.parent)
    given = list(data)
    if not all(isinstance(row, Mapping) for row in given):
        raise ValueError("data must be a file's path, or rows such as [{'text': 'a fine film'}]")
    return Table("the data", given)


def spelled(text: str) -> str:
    """Without surrounding spaces, and with accents composed: macOS often stores them apart."""
    return unicodedata.normalize("NFC", text.strip())


def warn_of_gaps(values: Sequence[object], consequence: str) -> None:
    """Tells the operator which rows are None."""
    warn_of_rows([value is None for value in values], consequence)


def warn_of_rows(marked: Sequence[bool], consequence: str) -> None:
    """Tells the operator which rows are `marked`, as in "3, 7-9"."""
    groups = itertools.groupby(range(len(marked)), marked.__getitem__)
    if runs := [list(rows) for mark, rows in groups if mark]:
        named = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RUNS_SHOWN])
        shown = ", ".join(named) + (", ..." if len(runs) > _RUNS_SHOWN else "")
        messages.warn(f"{sum(marked)} of {len(marked)} rows {consequence} (counting from 0: {shown})")


def _keys(rows: Rows) -> list[str]:
    return list(dict.fromkeys(str(key) for row in rows for key in row))


def _among(names: Sequence[str], wanted: Sequence[str]) -> bool:
    return {*map(_folded, wanted)} <= {*map(_folded, names)}


def _folded(name: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def _cell(row: Mapping[str, Any], column: str) -> Any:
    """Names are matched row by row, so that one row's keys cannot change how another is read."""
    if column in row:
        return row[column]
    return next((value for name, value in row.items() if _folded(name) == _folded(column)), None)


def _text(cell: Any) -> str | None:
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, numbers.Real):
        return str(cell) if cell == cell else None  # NaN is how data frames write a missing value
    if isinstance(cell, bytes | os.PathLike):
        cell = os.fsdecode(cell) if isinstance(cell, os.PathLike) else cell.decode("utf-8", "replace")
    if not isinstance(cell, str):
        return None
    # JSON can escape half of a surrogate pair, which the tokenizers library refuses.
    return cell.encode("utf-8", "replace").decode().strip() or None
