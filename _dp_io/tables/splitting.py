"""Splitting the lines of a CSV or TSV file into records, under a given separator and quoting."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

STANDARD, BACKSLASH, NONE = QUOTINGS = ("standard", "backslash", "none")

# Decoded UTF-8 never holds a lone surrogate, so these cannot clash with a file's own characters.
NO_SEPARATOR = "\ud800"
_HIDE_BREAKS = str.maketrans("\r\n", "\ud801\ud802")
_SHOW_BREAKS = str.maketrans("\ud801\ud802", "\r\n")


class Dialect(NamedTuple):
    separator: str
    quoting: str


class Record(NamedTuple):
    """The cells of `lines[start:stop]`. A record whose quotes are `malformed` has none."""

    start: int
    stop: int
    cells: list[str]
    malformed: bool = False


def lines_of(text: str) -> list[str]:
    """Lines end as the first one does, so that another kind of break inside a text does not split its row."""
    ending = "\r" if re.match(r"[^\r\n]*\r++(?!\n)", text) else "\n"
    return list(io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline=ending))


def read_all(lines: Sequence[str], start: int, dialect: Dialect) -> list[Record]:
    """The records from line `start` on. After a malformed one, reading goes on at its second line."""
    records = []
    while start < len(lines):
        records.append(read_one(lines, start, dialect))
        start = records[-1].stop
    return records


def read_one(lines: Sequence[str], start: int, dialect: Dialect, *, strict: bool = True) -> Record:
    """The record that begins at line `start`. Unless `strict`, malformed quotes are read as text."""
    if dialect.quoting == NONE or '"' not in lines[start]:
        return Record(start, start + 1, lines[start].rstrip("\r\n").split(dialect.separator))
    source = (_for_csv(lines[line], dialect.quoting) for line in range(start, len(lines)))
    reader = csv.reader(source, delimiter=dialect.separator, skipinitialspace=True, strict=strict)
    try:
        with _cells_of_any_length():
            cells = next(reader)
    except csv.Error:
        return Record(start, start + 1, [], malformed=True)
    return Record(start, start + reader.line_num, [cell.translate(_SHOW_BREAKS) for cell in cells])


def _for_csv(line: str, quoting: str) -> str:
    """Hides breaks inside the line, which the csv module would take for the end of a record."""
    if quoting == BACKSLASH:  # not csv's `escapechar`, which would drop the backslashes that R leaves single
        line = line.replace('\\"', '""')
    body = line.rstrip("\r\n")
    return body.translate(_HIDE_BREAKS) + line[len(body) :]


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
