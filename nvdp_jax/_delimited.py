"""CSV and TSV. The header alone decides how rows are split, so that no row changes how another is read."""

import contextlib
import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from _dp_io import terminal

_HEADER_WITHIN = 20  # lines
_NO_SEPARATOR = "\ud800"  # decoded UTF-8 never holds it


class Header(NamedTuple):
    line: int  # counting from 0
    separator: str
    cells: list[str]


class Delimited:
    """A file's lines. CSV has standard quoting, and TSV has none."""

    def __init__(self, path: Path, lines: Sequence[str], *, tabs: bool) -> None:
        self._path, self._lines, self._tabs = path, lines, tabs

    def header(self, fits: Callable[[Sequence[str]], bool]) -> Header:
        """The first line whose cells `fits` accepts, or else the first line that is not empty."""
        found = [
            Header(line, separator, cells)
            for line in range(min(len(self._lines), _HEADER_WITHIN))
            for separator in (("\t",) if self._tabs else (",", ";"))
            if fits(cells := self._cells(line, separator))
        ]
        if not found:
            return self._first_line()
        if (rival := self._rival(found[0], alone=found[0].line == found[-1].line)) is not None:
            raise ValueError(
                f"the header of {self._path} could be line {rival + 1} or line {found[0].line + 1}; "
                "remove what stands above the header, or name one of its columns"
            )
        return found[0]

    def rows(self, header: Header) -> list[dict[str, str]]:
        """The rows under `header`. One whose cells do not line up with it keeps its place, and is empty."""
        names = header.cells
        # A spreadsheet that separates by semicolons saves a single column with its commas unquoted.
        separator = header.separator if self._tabs or len(names) > 1 else _NO_SEPARATOR
        named = max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)
        rows = []
        for record in self._records(header.line, len(self._lines), separator, strict=True)[1:]:
            # In a table of one column, a blank line is how an empty text is written.
            if len(names) > 1 and len(record) <= 1 and not _filled(record):
                continue
            # With cells too few or too many, nothing says which cell is the text.
            aligned = len(record) >= named and not _filled(record[len(names) :])
            rows.append(dict(zip(names, record, strict=False)) if aligned else {})
        if len(names) > 1 and (
            swallowing := [row for row, cells in enumerate(rows) if _holds_rows(cells, header)]
        ):
            terminal.warn(
                f"a quoted cell in row {swallowing[0]} of {self._path} holds lines that look like rows "
                f"({len(swallowing)} such in all). If its quotes are stray, those rows count as part of it"
            )
        return rows

    def _first_line(self) -> Header:
        line, text = next(((line, text) for line, text in enumerate(self._lines) if text.strip()), (0, ""))
        if not self._tabs and "\t" in text.strip() and "," not in text:
            raise ValueError(f"the header of {self._path} is separated by tabs; end the file's name in .tsv")
        separator = "\t" if self._tabs else ";" if ";" in text and "," not in text else ","
        return Header(line, separator, self._cells(line, separator))

    def _rival(self, header: Header, *, alone: bool) -> int | None:
        """A line above `header` that could be the real one, which would make `header` somebody's row."""
        above = [_filled(self._cells(line, header.separator)) for line in range(header.line)]
        wide = [line for line, filled in enumerate(above) if filled >= _filled(header.cells)]
        # Width cannot tell a title from the header of one column. If no other line fits, then changing
        # one row can get the file refused, but can never move the header.
        if not wide or (alone and (_filled(header.cells) == 1 or not above[-1])):
            return None
        return wide[0]

    def _cells(self, line: int, separator: str) -> list[str]:
        return next(iter(self._records(line, line + _HEADER_WITHIN, separator, strict=False)), [])

    def _records(self, start: int, stop: int, separator: str, *, strict: bool) -> list[list[str]]:
        lines = self._lines[start:stop]
        if self._tabs:
            return [line.rstrip("\r\n").split("\t") for line in lines]
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        records, done = [], 0
        try:
            with _cells_of_any_length():
                for record in reader:
                    records.append(record)
                    done = reader.line_num
        except csv.Error as error:
            if strict:  # a stray quote swallows the rows after it, so their number and order are unknown
                raise ValueError(
                    f"the row at line {start + done + 1} of {self._path} is not valid CSV ({error}); "
                    "close the quotes around a text, and double the quotes inside it"
                ) from error
        return records


def _holds_rows(row: dict[str, str], header: Header) -> bool:
    """Whether every line of a row that has several could be a row by itself."""
    lines = header.separator.join(row.values()).splitlines()
    return len(lines) > 1 and all(line.count(header.separator) == len(header.cells) - 1 for line in lines)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
