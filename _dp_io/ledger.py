"""The ledger's SQLite file. It stores figures, and `accounting` gives them their meaning."""

import contextlib
import hashlib
import itertools
import json
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from _dp_io import formats

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"DPJX")
_PATIENCE = 600  # seconds to wait while another run holds the file
_ROWS_AT_ONCE = 500  # part of the checksum's definition

_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE settings (unit TEXT, budget REAL, delta REAL);
CREATE TABLE runs (
    number INTEGER PRIMARY KEY, run_id TEXT, time TEXT, command TEXT, records INTEGER,
    summed INTEGER, mu_squared REAL, epsilon REAL, delta REAL, id_column TEXT
);
CREATE TABLE histories (number INTEGER PRIMARY KEY, uses TEXT, mu_squared REAL, epsilon REAL, delta REAL);
CREATE TABLE records (id TEXT PRIMARY KEY, history INTEGER) WITHOUT ROWID;
CREATE TABLE aliases (id TEXT PRIMARY KEY, same_as TEXT) WITHOUT ROWID;
CREATE TABLE files (digest TEXT, id TEXT, PRIMARY KEY (digest, id)) WITHOUT ROWID;
CREATE TABLE checksum (sha256 TEXT);
INSERT INTO checksum VALUES ('');
"""
_ORDER = {"settings": "1", "runs": "1", "histories": "1", "records": "1", "aliases": "1", "files": "1, 2"}

Figures = tuple[float, float, float]  # mu_squared, epsilon, delta


class Settings(NamedTuple):
    unit: str
    budget: float
    delta: float


class Run(NamedTuple):
    run_id: str
    time: str
    command: str
    records: int
    summed: bool
    price: Figures
    id_column: str | None


class History(NamedTuple):
    """Records that took part in the same runs share one."""

    uses: dict[int, int]  # by the run's number
    spent: Figures


class Book:
    """A ledger within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._run = connection, connection.execute

    def settings(self) -> Settings:
        return Settings(*self._run("SELECT * FROM settings").fetchone())

    def set_settings(self, settings: Settings) -> None:
        self._run("DELETE FROM settings")
        self._run("INSERT INTO settings VALUES (?, ?, ?)", settings)

    def runs(self) -> dict[int, Run]:
        rows = self._run("SELECT * FROM runs ORDER BY number")
        return {row[0]: Run._make((*row[1:5], bool(row[5]), row[6:9], row[9])) for row in rows}

    def add_run(self, run: Run) -> int:
        values = (*run[:5], *run.price, run.id_column)
        return self._insert("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *values)

    def history(self, number: int) -> History:
        """Number 0 is that of a record that has spent nothing."""
        if not number:
            return History({}, (0.0, 0.0, 0.0))
        row = self._run("SELECT * FROM histories WHERE number = ?", (number,)).fetchone()
        return History(dict(json.loads(row[1])), row[2:])

    def history_numbers(self, ids: Iterable[str]) -> dict[str, int]:
        """For those of `ids` that are in the ledger."""
        return dict(self._matching("SELECT * FROM records WHERE id", ids))

    def set_history(self, ids: Iterable[str], history: History) -> None:
        uses = json.dumps(sorted(history.uses.items()), separators=(",", ":"))
        number = self._insert("INSERT INTO histories VALUES (NULL, ?, ?, ?, ?)", uses, *history.spent)
        self._connection.executemany("REPLACE INTO records VALUES (?, ?)", ((id_, number) for id_ in ids))

    def totals(self) -> Iterator[tuple[Figures, int]]:
        """What records have spent, and how many have spent just that."""
        rows = self._run(
            "SELECT mu_squared, epsilon, delta, sum(size) FROM histories "
            "JOIN (SELECT history, count(*) AS size FROM records GROUP BY history) ON number = history "
            "GROUP BY 1, 2, 3 ORDER BY 1 DESC, 2 DESC"
        )
        return ((row[:3], row[3]) for row in rows)

    def aliases(self) -> dict[str, str]:
        return dict(self._run("SELECT * FROM aliases"))

    def add_alias(self, id_: str, same_as: str) -> None:
        self._run("INSERT INTO aliases VALUES (?, ?)", (id_, same_as))
        self._run("DELETE FROM records WHERE id = ?", (id_,))

    def files(self, digests: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The (digest, id) pairs under which these files have been seen."""
        return self._matching("SELECT * FROM files WHERE digest", digests)

    def add_files(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._connection.executemany("INSERT INTO files VALUES (?, ?)", sorted(pairs))

    def commit(self) -> None:
        """Makes every change so far lasting, or none. Without it, all are undone."""
        self._run("DELETE FROM histories WHERE number NOT IN (SELECT history FROM records)")
        self._run("UPDATE checksum SET sha256 = ?", (self._checksum(),))
        self._run("COMMIT")

    def is_whole(self) -> bool:
        """SQLite checks its own structure, but would not notice a changed figure or a lost row."""
        if self._run("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            return False
        return self._run("SELECT * FROM checksum").fetchall() == [(self._checksum(),)]

    def _checksum(self) -> str:
        digest = hashlib.sha256()
        for table, order in _ORDER.items():
            digest.update(table.encode())
            rows = self._run(f"SELECT * FROM {table} ORDER BY {order}")
            while some := rows.fetchmany(_ROWS_AT_ONCE):
                digest.update(json.dumps(some, default=repr).encode())
        return digest.hexdigest()

    def _insert(self, statement: str, *values: object) -> int:
        return self._run(statement, values).lastrowid or 0

    def _matching(self, query: str, keys: Iterable[str]) -> Iterator[Any]:
        remaining = iter(sorted(keys))  # neighbours share pages
        while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            yield from self._run(f"{query} IN ({', '.join('?' * len(some))})", some).fetchall()


@contextlib.contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator[Book]:
    """A ledger that has been checked for damage. With `write`, no other process can write meanwhile."""
    if not path.is_file():
        raise FileNotFoundError(f"the ledger {path} does not exist or is not a file")
    if write and not (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)):
        raise PermissionError(f"the ledger {path} and its folder must be writable")
    with _connected(path, name=path) as connection:
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise ValueError(f"{path} is not a dp-jax ledger")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        formats.check_version(version, FORMAT_VERSION, source=f"the ledger {path}")
        if not (book := Book(connection)).is_whole():
            raise ValueError(f"the ledger {path} is damaged or was edited; restore a copy with all its runs")
        yield book


@contextlib.contextmanager
def started(path: Path, settings: Settings) -> Iterator[Book]:
    """An empty ledger for its owner's eyes alone. It appears if the block succeeds, and replaces nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".partial-") as draft:
        with _connected(Path(draft.name), name=path) as connection:
            connection.executescript(f"BEGIN; {_SCHEMA}")
            book = Book(connection)
            book.set_settings(settings)
            book.commit()
            connection.execute("BEGIN")
            yield book
        with contextlib.suppress(FileExistsError):  # another run was first, and a charge checks again
            os.link(draft.name, path)


@contextlib.contextmanager
def _connected(path: Path, *, name: Path) -> Iterator[sqlite3.Connection]:
    try:
        address = f"{path.resolve().as_uri()}?mode=rw"
        with contextlib.closing(
            sqlite3.connect(address, uri=True, timeout=_PATIENCE, isolation_level=None)
        ) as connection:
            connection.execute("PRAGMA synchronous = EXTRA")  # a commit outlasts a power cut
            yield connection
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use the ledger {name}: {error}") from error
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} is not a dp-jax ledger, or is damaged: {error}") from error
