"""Parquet and Arrow files, read one column and one batch of rows at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from _dp_io.tables.arrow_columns import ArrowColumn, library
from _dp_io.tables.columns import Columns

_BUFFER_BYTES = 2**20
_ARROW_FILE = b"ARROW1"  # the start of a file with an index; Hugging Face's datasets are streams without it


def parquet(parts: Sequence[Path]) -> Columns:
    """The rows of `parts`, one file after another."""
    names, lengths = None, []
    for part in parts:
        with _open_parquet(part) as file:
            found = file.schema_arrow.names
            lengths.append(file.metadata.num_rows)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if lengths[-1] != sum(group.num_rows for group in groups):
                raise OSError("its number of rows is not as stated")
        if sorted(found) != sorted(names := names or found):
            raise ValueError(f"{parts[0]} and {part} have different columns; name one file, not their folder")
    header = names or []

    def arrays(index: int, rows: int) -> Iterator[Any]:
        for part, length in zip(parts, lengths, strict=True):
            with _open_parquet(part) as file:
                batches = file.iter_batches(rows, columns=[header[index]], use_threads=False)
                yield from _checked((batch.column(header[index]) for batch in batches), length)

    return _columns(header, sum(lengths), arrays)


def arrow(path: Path) -> Columns:
    with _open_arrow(path, 0) as (_, batches):
        length = sum(map(len, batches))
    with _open_arrow(path) as (schema, _):
        names = schema.names

    def arrays(index: int, rows: int) -> Iterator[Any]:
        with _open_arrow(path, index) as (_, batches):
            yield from _checked((batch.column(0) for batch in batches), length)

    return _columns(names, length, arrays)


def _columns(names: Sequence[str], length: int, arrays: Callable[[int, int], Iterator[Any]]) -> Columns:
    return Columns(names, length, lambda index: ArrowColumn(length, functools.partial(arrays, index)))


def _checked(arrays: Iterator[Any], length: int) -> Iterator[Any]:
    """Arrow trusts a file's offsets and counts, so damage would otherwise shift rows or end the process."""
    for array in arrays:
        array.validate(full=True)
        if (length := length - len(array)) < 0:
            break
        yield array
    if length:
        raise OSError("its number of rows is not as stated, or it changed while it was read")


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    # By default a whole row group is loaded, and one may hold a million rows.
    options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES, "page_checksum_verification": True}
    with _opened(path, "Parquet") as source:
        yield library("pyarrow.parquet").ParquetFile(source, **options)


@contextlib.contextmanager
def _open_arrow(path: Path, *fields: int) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The schema and batches of the columns at `fields`, or else of all."""
    ipc = library("pyarrow.ipc")
    options = ipc.IpcReadOptions(included_fields=list(fields), use_threads=False)
    with _opened(path, "Arrow") as source:
        if source.read_at(len(_ARROW_FILE), 0) == _ARROW_FILE:
            file = ipc.open_file(source, options=options)
            yield file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            source.seek(0)
            stream = ipc.open_stream(source, options=options)
            yield stream.schema, iter(stream)


@contextlib.contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    pyarrow = library()
    with pyarrow.OSFile(str(path)) as source:
        try:
            yield source
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"{path} is damaged, or is not in the {kind} format: {cause}") from error
