"""Reading rows from CSV, TSV and JSON Lines. A damaged row keeps its place and holds no cells."""

import csv
import dataclasses
import io
import json
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from _dp_io import terminal
from nvdp_jax import _tfds

_COLUMNS_SHOWN = 20
_ROWS_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Mapping[str, Any]]
    folder: Path = Path()
    has_header: bool = True  # otherwise its columns are whatever keys its rows have

    def cells(self, column: str, *, option: str) -> list[str | None]:
        """A column's cells without surrounding spaces; None where one is empty or missing."""
        if not self.has(column):
            raise ValueError(f"{self.name} has no column {column!r}; {self._choices(option)}")
        if any(self.columns.count(name) > 1 for name in self.columns if _folded(name) == _folded(column)):
            raise ValueError(f"{self.name} has more than one column named {column!r}")
        return [_text(_cell(row, column)) for row in self.rows]

    def texts(self, columns: Sequence[str]) -> list[tuple[str, ...] | None]:
        """Each row's text or pair; None where a part of it is empty or missing."""
        if isinstance(columns, str) or not 1 <= len(columns) <= 2:
            raise ValueError(f"give a list of one text column, or two for pairs; got {columns!r}")
        cells = [self.cells(column, option="--text-column") for column in columns]
        return [None if None in row else row for row in zip(*cells, strict=True)]

    def first_of(self, choices: Sequence[tuple[str, ...]], described: str, *, option: str) -> tuple[str, ...]:
        """The first of `choices` whose columns are all here."""
        for columns in choices:
            if all(map(self.has, columns)):
                return columns
        raise ValueError(f"{self.name} has no column {described}; {self._choices(option)}")

    def has(self, column: str) -> bool:
        return _folded(column) in map(_folded, self.columns)

    def _choices(self, option: str) -> str:
        shown = ", ".join(repr(name[:60]) for name in self.columns[:_COLUMNS_SHOWN])
        more = ", ..." * (len(self.columns) > _COLUMNS_SHOWN)
        return f"its columns are {shown}{more}. Name one with {option}, or mend the header"


Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Table


def read(data: Data) -> Table:
    """The table in a file, or the one made of rows that map column names to values."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str) and data.startswith(_tfds.PREFIX):
        table = dataclasses.replace(_from_rows(data, _tfds.rows(data)), has_header=True)
    elif isinstance(data, str | os.PathLike):
        table = dataclasses.replace(_read_file(Path(data)), folder=Path(data).parent)
    else:
        rows = list(data)
        if not all(isinstance(row, Mapping) for row in rows):
            raise ValueError("data must be a file's path, or rows such as [{'text': 'a fine film'}]")
        table = _from_rows("the data", rows)
    if not table.rows:
        raise ValueError(f"{table.name} has no rows")
    if not table.columns:
        raise ValueError(f"{table.name} has no columns; each line should be one JSON object")
    return table


def warn_of_gaps(values: Sequence[object], consequence: str) -> None:
    """Tells the operator which rows are None."""
    if gaps := [row for row, value in enumerate(values) if value is None]:
        shown = ", ".join(map(str, gaps[:_ROWS_SHOWN])) + ", ..." * (len(gaps) > _ROWS_SHOWN)
        terminal.warn(f"{len(gaps)} of {len(values)} rows {consequence} (counting from 0: {shown})")


def _read_file(path: Path) -> Table:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file")
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".jsonl", ".ndjson"):
        raise ValueError(f"cannot tell the format of {path}; its name should end in .csv, .tsv or .jsonl")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {path} is not UTF-8; save the file as UTF-8") from error
    # A form feed, U+2028 or lone carriage return inside a text must not make two rows of one.
    lines = list(io.StringIO(text if "\n" in text else text.replace("\r", "\n"), newline="\n"))
    if suffix == ".csv":
        return _from_records(str(path), _csv_records(path, lines))
    if suffix == ".tsv":
        return _from_records(str(path), (line.rstrip("\r\n").split("\t") for line in lines))
    return _from_rows(str(path), [_json_row(line) for line in lines if line.strip()])


def _csv_records(path: Path, lines: list[str]) -> list[list[str]]:
    header = next((line for line in lines if line.strip()), "")
    if "\t" in header.strip() and "," not in header:
        raise ValueError(f"the header of {path} is separated by tabs; end the file's name in .tsv")
    reader = csv.reader(lines, delimiter=";" if ";" in header and "," not in header else ",", strict=True)
    records, start = [], 1
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for record in reader:
            records.append(record)
            start = reader.line_num + 1
    except csv.Error as error:
        # A stray quote swallows the rows after it, so their number and order are unknown.
        raise ValueError(
            f"the row at line {start} of {path} is not valid CSV ({error}); "
            "close the quotes around a text, and double the quotes inside it"
        ) from error
    finally:
        csv.field_size_limit(limit)
    return records


def _from_records(name: str, records: Iterable[list[str]]) -> Table:
    remaining: Iterator[list[str]] = iter(records)
    header = next((record for record in remaining if "".join(record).strip()), [])
    named = max((index + 1 for index, column in enumerate(header) if column.strip()), default=0)
    rows = []
    for record in remaining:
        # In a table of one column, a blank line is how an empty text is written.
        if len(header) > 1 and len(record) <= 1 and not "".join(record).strip():
            continue
        # With cells too few or too many, nothing says which cell is the text.
        aligned = len(record) >= named and not "".join(record[len(header) :]).strip()
        rows.append(dict(zip(header, record, strict=False)) if aligned else {})
    return Table(name, header, rows)


def _json_row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_int=str, parse_float=str)  # numbers keep their spelling
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def _from_rows(name: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    return Table(name, list(dict.fromkeys(str(key) for row in rows for key in row)), rows, has_header=False)


def _folded(name: object) -> str:
    return str(name).strip().casefold()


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
