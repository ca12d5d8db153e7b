"""The types of file that a table can be in. To add one, write its reader and list it in `READERS`."""

import json
import tokenize
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from _dp_io import messages
from _dp_io.tables import arrow_files, columns, spreadsheets
from _dp_io.tables.columns import Columns
from _dp_io.tables.delimited import Delimited
from _dp_io.tables.headers import IsHeader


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


def _read_spreadsheet(path: Path, quoting: str | None, is_header: IsHeader) -> Columns:
    return spreadsheets.read(path, is_header)


def _read_parquet(path: Path, quoting: str | None, is_header: IsHeader) -> Columns:
    return arrow_files.parquet([path])


def _read_arrow(path: Path, quoting: str | None, is_header: IsHeader) -> Columns:
    return arrow_files.arrow(path)


def _read_array(path: Path, quoting: str | None, is_header: IsHeader) -> Columns:
    def mapped() -> np.ndarray:
        """Each chunk maps the file anew, so that the pages of earlier chunks leave this process's memory."""
        try:
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"{path} is damaged, or is not a NumPy array of numbers: {error}") from error

    return columns.of_matrix(mapped, str(path))


# A reader ignores the arguments that its type of file does not need.
READERS: dict[str, Callable[[Path, str | None, IsHeader], Contents | Columns]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
    ".feather": _read_arrow,
    ".xlsx": _read_spreadsheet,
    ".xlsm": _read_spreadsheet,
    ".xls": _read_spreadsheet,
    ".ods": _read_spreadsheet,
    ".npy": _read_array,
}


def read(path: Path, quoting: str | None, is_header: IsHeader) -> Contents | Columns:
    if path.is_dir() and (parts := _parquet_parts(path)):
        return arrow_files.parquet(parts)
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file")
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise ValueError(f"cannot tell the format of {path}; its name should end in {', '.join(READERS)}")
    return reader(path, quoting, is_header)


def takes_quoting(path: Path) -> bool:
    return READERS.get(path.suffix.lower()) is _read_delimited


def _parquet_parts(folder: Path) -> list[Path]:
    """In order of name. Spark and macOS start the names of their own files with "_" or "."."""
    if partition := next(folder.glob("*=*/*.parquet"), None):
        raise ValueError(
            f"{folder} is partitioned by value, as in {partition.parent.name}, so the order of its rows "
            "depends on their content; save it as one Parquet file"
        )
    return sorted(folder.glob("[!._]*.parquet"))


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
