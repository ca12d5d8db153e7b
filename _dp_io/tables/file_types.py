"""The types of file that a table can be in. To add one, write its reader and list it in `READERS`."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from _dp_io import messages
from _dp_io.tables.delimited import Delimited

IsHeader = Callable[[Sequence[str]], bool]  # whether a line's cells name the columns in use


class Contents(NamedTuple):
    """A damaged row keeps its place in `rows`, and has no cells."""

    rows: Sequence[Mapping[str, Any]]
    header: Sequence[str] | None = None  # None if each row names its own columns


def _read_delimited(path: Path, quoting: str | None, is_header: IsHeader) -> Contents:
    file = Delimited(path, _read_text(path), quoting=quoting)
    header = file.header(is_header)
    rows = file.rows(header)
    if header.line and rows:
        messages.warn(f"the header of {path} is line {header.line + 1}; what is above is skipped")
    return Contents(rows, header.cells)


def _read_json_lines(path: Path, quoting: str | None, is_header: IsHeader) -> Contents:
    return Contents([_json_row(line) for line in _read_text(path).split("\n") if line.strip()])


# A reader ignores the arguments that its type of file does not need.
READERS: dict[str, Callable[[Path, str | None, IsHeader], Contents]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
}


def read(path: Path, quoting: str | None, is_header: IsHeader) -> Contents:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file")
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise ValueError(f"cannot tell the format of {path}; its name should end in {' or '.join(READERS)}")
    return reader(path, quoting, is_header)


def takes_quoting(path: Path) -> bool:
    return READERS.get(path.suffix.lower()) is _read_delimited


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {path} is not UTF-8; save the file as UTF-8") from error


def _json_row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_int=str, parse_float=str)  # numbers keep their spelling
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}
