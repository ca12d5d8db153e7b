"""Reading a table from a file or from data in Python, and reading its columns."""

import itertools
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from _dp_io import messages
from _dp_io.tables import cell_text, file_types, python_data, tfds_source
from _dp_io.tables.columns import Column, Columns, Listed
from _dp_io.tables.splitting import QUOTINGS
from _dp_io.tables.vectors import Vectors

_COLUMNS_SHOWN = 20
_RUNS_SHOWN = 100

Rows = Sequence[Mapping[str, Any]]
Choices = Sequence[Sequence[str]]  # alternative sets of column names


class Table:
    """Rows of named cells, which never change. A name matches whatever its case and spacing.

    Without a `header`, the columns are whatever keys the rows have. Paths in cells start from `folder`.
    """

    def __init__(
        self, name: str, rows: Rows | Columns, *, header: Sequence[str] | None = None, folder: Path = Path()
    ) -> None:
        self.name, self._stored, self.folder = name, rows, folder
        header = rows.names if isinstance(rows, Columns) else header
        self.has_header = header is not None
        self._columns = _keys(self.rows) if header is None else header
        if not len(self):
            raise ValueError(f"{name} has no rows")
        if not self._columns:
            advice = "" if self.has_header else "; each line should be one JSON object"
            raise ValueError(f"{name} has no columns{advice}")

    def __len__(self) -> int:
        return self._stored.length if isinstance(self._stored, Columns) else len(self._stored)

    @property
    def rows(self) -> Rows:
        """Every cell at once. For a table that is stored by column, this loads them all."""
        if not isinstance(self._stored, Columns):
            return self._stored
        columns = [self._values(self._stored.column(index)) for index in range(len(self._columns))]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def damaged_rows(self) -> list[int]:
        """The rows of a text file that could not be split into cells."""
        if isinstance(self._stored, Columns):
            return []
        return [index for index, row in enumerate(self._stored) if not row]

    def cells(self, column: str, *, option: str) -> list[str | None]:
        """A column's cells as text, normalised by `spelled`; None where one is empty or missing."""
        return [cell and spelled(cell) for cell in self.paths(column, option=option)]

    def paths(self, column: str, *, option: str) -> list[str | None]:
        """As `cells`, but with accents left as they are, since a file system may tell the forms apart."""
        return [cell_text.text(value) for value in self.values(column, option=option)]

    def values(self, column: str, *, option: str) -> list[Any]:
        """A column as it was given, which need not be text."""
        return self._values(self._column(column, option))

    def vectors(self, column: str, *, option: str = "--vector-column") -> Vectors:
        """A column of vectors, which are read a chunk at a time."""
        return Vectors(self._column(column, option), f"column {column!r} of {self.name}", option)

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

    def _column(self, column: str, option: str) -> Column:
        matches = [name for name in self._columns if _folded(name) == _folded(column)]
        if not matches:
            raise ValueError(f"{self.name} has no column {column!r}; {self._advice(option)}")
        if len(set(matches)) < len(matches):
            raise ValueError(f"{self.name} has more than one column named {column!r}")
        if isinstance(self._stored, Columns):
            return self._stored.column(self._columns.index(column if column in matches else matches[0]))
        return Listed([_cell(row, column) for row in self._stored])

    def _values(self, column: Column) -> list[Any]:
        """Where a column has one type for all its rows, 1.0 may have been written as 1, and is read so."""
        values = column.values()
        return list(map(cell_text.whole, values) if isinstance(self._stored, Columns) else values)

    def _advice(self, option: str) -> str:
        shown = ", ".join(repr(name[:60]) for name in self._columns[:_COLUMNS_SHOWN])
        more = ", ..." if len(self._columns) > _COLUMNS_SHOWN else ""
        return f"its columns are {shown}{more}. Name one with {option}, or mend the header"


class _Shaped(Protocol):
    """A data frame, an Arrow table or an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...


Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Mapping[str, Any] | _Shaped | Table


def read(data: Data, *, quoting: str | None = None, columns: Choices = ()) -> Table:
    """The table in a file, a data frame, a 2-D array, a mapping of columns, or rows that are mappings.

    A CSV file, a TSV file or a spreadsheet may have a title above its header. The header is the first line
    that has all the names of one of `columns`, or else the first line that is not empty.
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
        if isinstance(found, Columns):
            return Table(str(path), found, folder=path.parent)
        return Table(str(path), found.rows, header=found.header, folder=path.parent)
    if (by_column := python_data.columns_of(data)) is not None:
        return Table("the data", by_column)
    given: list[Any] = list(data) if isinstance(data, Iterable) else [data]
    if not all(isinstance(row, Mapping) for row in given):
        raise ValueError(
            "data must be a file's path, a DataFrame, an Arrow table, a mapping of columns, "
            "or rows such as [{'text': 'a fine film'}]"
        )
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
