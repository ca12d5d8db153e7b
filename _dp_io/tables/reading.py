"""Reading rows from CSV, TSV and JSON Lines. A damaged row keeps its place and holds no cells."""

import itertools
import json
import numbers
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from _dp_io import messages
from _dp_io.tables import tfds_source
from _dp_io.tables.delimited import Delimited
from _dp_io.tables.splitting import QUOTINGS

_COLUMNS_SHOWN = 20
_RUNS_SHOWN = 100
_DELIMITED, _JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")

Rows = Sequence[Mapping[str, Any]]


class Table:
    """Rows of named cells. A file's header is the line that names the first columns asked for."""

    def __init__(
        self, name: str, source: Rows | Delimited, *, folder: Path = Path(), has_header: bool = True
    ) -> None:
        self.name, self.folder = name, folder
        self.has_header = has_header  # otherwise its columns are whatever keys its rows have
        self._source = source
        self._columns: Sequence[str] = ()
        if not isinstance(source, Delimited):
            self._settle(list(dict.fromkeys(str(key) for row in source for key in row)), source)

    @property
    def rows(self) -> Rows:
        return self.under_header(())

    def under_header(self, choices: Sequence[Sequence[str]]) -> Rows:
        """The rows under the line that names all the columns of one of `choices`, unless that is settled."""
        if not isinstance(source := self._source, Delimited):
            return source
        header = source.header(lambda cells: any(_among(cells, columns) for columns in choices))
        self._settle(header.cells, rows := source.rows(header))
        if header.line:
            messages.warn(f"the header of {self.name} is line {header.line + 1}; what is above is skipped")
        return rows

    def _settle(self, columns: Sequence[str], rows: Rows) -> None:
        if not rows:
            raise ValueError(f"{self.name} has no rows")
        if not columns:
            raise ValueError(f"{self.name} has no columns; each line should be one JSON object")
        self._columns, self._source = columns, rows

    def cells(self, column: str, *, option: str) -> list[str | None]:
        """A column's cells, `spelled` one way; None where one is empty or missing."""
        return [cell and spelled(cell) for cell in self.paths(column, option=option)]

    def paths(self, column: str, *, option: str) -> list[str | None]:
        """As `cells`, but with accents left as they are, since a file system may tell the forms apart."""
        return [_text(value) for value in self.values(column, option=option)]

    def values(self, column: str, *, option: str) -> list[Any]:
        """A column as it was given, which for JSON Lines and Python's rows need not be text."""
        if not self.has(column):
            raise ValueError(f"{self.name} has no column {column!r}; {self._choices(option)}")
        if any(self._columns.count(name) > 1 for name in self._columns if _folded(name) == _folded(column)):
            raise ValueError(f"{self.name} has more than one column named {column!r}")
        return [_cell(row, column) for row in self.rows]

    def texts(self, columns: Sequence[str]) -> list[tuple[str, ...] | None]:
        """Each row's text or pair; None where a part of it is empty or missing."""
        if isinstance(columns, str) or not 1 <= len(columns) <= 2:
            raise ValueError(f"give a list of one text column, or two for pairs; got {columns!r}")
        cells = [self.cells(column, option="--text-column") for column in columns]
        return [None if None in row else row for row in zip(*cells, strict=True)]

    def first_of(self, choices: Sequence[tuple[str, ...]], described: str, *, option: str) -> tuple[str, ...]:
        """The first of `choices` whose columns are all here."""
        self.under_header(choices)
        for columns in choices:
            if all(map(self.has, columns)):
                return columns
        raise ValueError(f"{self.name} has no column {described}; {self._choices(option)}")

    def has(self, column: str) -> bool:
        self.under_header([(column,)])
        return _among(self._columns, [column])

    def _choices(self, option: str) -> str:
        shown = ", ".join(repr(name[:60]) for name in self._columns[:_COLUMNS_SHOWN])
        more = ", ..." * (len(self._columns) > _COLUMNS_SHOWN)
        return f"its columns are {shown}{more}. Name one with {option}, or mend the header"


Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Table


def read(data: Data, *, quoting: str | None = None) -> Table:
    """The table in a file, or the one made of rows that map column names to values."""
    if quoting is not None:
        if quoting not in QUOTINGS:
            raise ValueError(f"--quoting must be one of {', '.join(QUOTINGS)}; got {quoting!r}")
        if not isinstance(data, str | os.PathLike) or Path(data).suffix.lower() not in _DELIMITED:
            raise ValueError("--quoting is only for a .csv or .tsv file; leave it out")
    if isinstance(data, Table):
        return data
    if isinstance(data, str) and data.startswith(tfds_source.PREFIX):
        return Table(data, tfds_source.rows(data))
    if isinstance(data, str | os.PathLike):
        return _read_file(Path(data), quoting)
    rows = list(data)
    if not all(isinstance(row, Mapping) for row in rows):
        raise ValueError("data must be a file's path, or rows such as [{'text': 'a fine film'}]")
    return Table("the data", rows, has_header=False)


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
        shown = ", ".join(named) + ", ..." * (len(runs) > _RUNS_SHOWN)
        messages.warn(f"{sum(marked)} of {len(marked)} rows {consequence} (counting from 0: {shown})")


def _read_file(path: Path, quoting: str | None) -> Table:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file")
    suffix = path.suffix.lower()
    if suffix not in _DELIMITED + _JSON_LINES:
        raise ValueError(f"cannot tell the format of {path}; its name should end in .csv, .tsv or .jsonl")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {path} is not UTF-8; save the file as UTF-8") from error
    if suffix in _JSON_LINES:
        rows = [_json_row(line) for line in text.split("\n") if line.strip()]
        return Table(str(path), rows, folder=path.parent, has_header=False)
    return Table(str(path), Delimited(path, text, quoting=quoting), folder=path.parent)


def _json_row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_int=str, parse_float=str)  # numbers keep their spelling
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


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
    # JSON can escape half of a surrogate pair, which tokenizers refuses.
    return cell.encode("utf-8", "replace").decode().strip() or None
