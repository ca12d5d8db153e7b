"""The ledger's SQLite file. It only stores and fetches; `charging.py` decides what may be spent."""

import contextlib
import hashlib
import itertools
import json
import os
import sqlite3
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from _dp_io import drafts, formats
from accounting._epsilon.costs import Cost, Price

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"DPJX")
_LOCK_TIMEOUT = 600  # seconds to wait while another run holds the file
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


class Settings(NamedTuple):
    unit: str
    budget: float
    delta: float


class Run(NamedTuple):
    run_id: str
    time: str
    command: str
    records: int
    price: Price
    id_column: str | None


class History(NamedTuple):
    """The runs that a record took part in, and its total. Records with the same runs share one row."""

    uses: dict[int, int]  # from a run's number to how many times that run used the record
    spent: Cost


class Book:
    """A ledger within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._execute = connection, connection.execute

    def version(self) -> int:
        return int(self._execute("PRAGMA user_version").fetchone()[0])

    def set_version(self, version: int) -> None:
        self._execute(f"PRAGMA user_version = {version}")

    def settings(self) -> Settings:
        return Settings(*self._execute("SELECT * FROM settings").fetchone())

    def set_settings(self, settings: Settings) -> None:
        self._execute("DELETE FROM settings")
        self._execute("INSERT INTO settings VALUES (?, ?, ?)", settings)

    def runs(self) -> dict[int, Run]:
        rows = self._execute("SELECT * FROM runs ORDER BY number")
        return {
            number: Run(run_id, time, command, records, Price(Cost(*once), bool(summed)), id_column)
            for number, run_id, time, command, records, summed, *once, id_column in rows
        }

    def add_run(self, run: Run) -> int:
        values = (*run[:4], run.price.summed, *run.price.once, run.id_column)
        return self._insert("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *values)

    def set_run_size(self, number: int, records: int) -> None:
        self._execute("UPDATE runs SET records = ? WHERE number = ?", (records, number))

    def mark(self, run_id: str) -> str | None:
        if not self._execute("SELECT 1 FROM sqlite_master WHERE name = 'marks'").fetchone():
            return None
        row = self._execute("SELECT mark FROM marks WHERE run_id = ?", (run_id,)).fetchone()
        return row[0] if row else None

    def set_mark(self, run_id: str, mark: str) -> None:
        """The table is optional and outside the checksum, so that any reader of version 2 accepts the file.

        Damage to it can only make a run's folder be refused.
        """
        self._execute("CREATE TABLE IF NOT EXISTS marks (run_id TEXT PRIMARY KEY, mark TEXT) WITHOUT ROWID")
        self._execute("REPLACE INTO marks VALUES (?, ?)", (run_id, mark))

    def history(self, number: int) -> History:
        """Number 0 is the history of a record that has spent nothing."""
        if not number:
            return History({}, Cost())
        row = self._execute("SELECT * FROM histories WHERE number = ?", (number,)).fetchone()
        return History(dict(json.loads(row[1])), Cost(*row[2:]))

    def history_numbers(self, ids: Iterable[str]) -> dict[str, int]:
        """The number of each id's history, for those of `ids` that are in the ledger."""
        return dict(self._matching("SELECT * FROM records WHERE id", ids))

    def set_history(self, ids: Iterable[str], history: History) -> None:
        uses = json.dumps(sorted(history.uses.items()), separators=(",", ":"))
        number = self._insert("INSERT INTO histories VALUES (NULL, ?, ?, ?, ?)", uses, *history.spent)
        self._connection.executemany("REPLACE INTO records VALUES (?, ?)", ((id_, number) for id_ in ids))

    def totals(self) -> Iterator[tuple[Cost, int]]:
        """Each distinct total that has been spent, and the number of records that have spent it."""
        rows = self._execute(
            "SELECT mu_squared, epsilon, delta, sum(size) FROM histories "
            "JOIN (SELECT history, count(*) AS size FROM records GROUP BY history) ON number = history "
            "GROUP BY 1, 2, 3 ORDER BY 1 DESC, 2 DESC"
        )
        return ((Cost(*spent), count) for *spent, count in rows)

    def ids(self) -> Iterator[str]:
        """Every id in any table, perhaps more than once."""
        columns = ("id FROM records", "id FROM aliases", "same_as FROM aliases", "id FROM files")
        return (id_ for column in columns for (id_,) in self._execute(f"SELECT {column}"))

    def aliases(self) -> dict[str, str]:
        return dict(self._execute("SELECT * FROM aliases"))

    def add_alias(self, id_: str, same_as: str) -> None:
        self._execute("INSERT INTO aliases VALUES (?, ?)", (id_, same_as))
        self._execute("DELETE FROM records WHERE id = ?", (id_,))

    def files(self, digests: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The (digest, id) pairs under which these files have been seen."""
        return self._matching("SELECT * FROM files WHERE digest", digests)

    def add_files(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._connection.executemany("INSERT INTO files VALUES (?, ?)", sorted(pairs))

    def commit(self) -> None:
        """Saves all the changes so far at once. Without it, they are undone when the ledger is closed."""
        self._execute("DELETE FROM histories WHERE number NOT IN (SELECT history FROM records)")
        self._execute("UPDATE checksum SET sha256 = ?", (self._checksum(),))
        self._execute("COMMIT")

    def is_whole(self) -> bool:
        """SQLite checks its own structure, and the checksum catches a changed figure or a lost row."""
        if self._execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            return False
        return self._execute("SELECT * FROM checksum").fetchall() == [(self._checksum(),)]

    def _checksum(self) -> str:
        digest = hashlib.sha256()
        if (version := self.version()) > 1:  # version 1 left its own number out
            digest.update(str(version).encode())
        for table in ("settings", "runs", "histories", "records", "aliases", "files"):
            digest.update(table.encode())
            order = "1, 2" if table == "files" else "1"  # by the primary key
            rows = self._execute(f"SELECT * FROM {table} ORDER BY {order}")
            while chunk := rows.fetchmany(_ROWS_AT_ONCE):
                digest.update(json.dumps(chunk, default=repr).encode())
        return digest.hexdigest()

    def _insert(self, statement: str, *values: object) -> int:
        return self._execute(statement, values).lastrowid or 0

    def _matching(self, query: str, keys: Iterable[str]) -> Iterator[Any]:
        remaining = iter(sorted(keys))  # in order, so that SQLite reads each page once
        while chunk := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            yield from self._execute(f"{query} IN ({', '.join('?' * len(chunk))})", chunk).fetchall()


@contextlib.contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator[Book]:
    """A ledger that has been checked for damage. With `write`, no other process can write meanwhile.

    Without `write`, a ledger of an earlier version is copied to memory, where the caller can upgrade it.
    """
    if not path.is_file():
        raise FileNotFoundError(f"the ledger {path} does not exist or is not a file")
    with _connected(path, name=path) as connection:
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise ValueError(f"{path} is not a dp-jax ledger")
        book = Book(connection)
        formats.check_version(book.version(), FORMAT_VERSION, source=f"the ledger {path}")
        if not book.is_whole():
            raise ValueError(f"the ledger {path} is damaged or was edited; restore a copy with all its runs")
        if write:
            book.set_version(book.version())  # a trial write, so that a charge does not fail after the work
        if write or book.version() == FORMAT_VERSION:
            yield book
            return
        with contextlib.closing(sqlite3.connect(":memory:")) as copy:
            connection.backup(copy)
            yield Book(copy)


@contextlib.contextmanager
def started(path: Path, settings: Settings) -> Iterator[Book]:
    """An empty ledger that only its owner can read. It appears if the block succeeds, replacing nothing."""
    with drafts.hidden(path) as draft:
        with drafts.failing_as(path):
            draft.touch(mode=0o600)
        with _connected(draft, name=path) as connection:
            connection.executescript(f"BEGIN; {_SCHEMA}")
            book = Book(connection)
            book.set_settings(settings)
            book.commit()
            connection.execute("BEGIN")
            yield book
        with contextlib.suppress(FileExistsError):  # another run was first, and a charge checks again
            drafts.move_without_replacing(draft, path)


def _address(path: PurePath) -> str:
    """A URI that opens `path` and never creates it.

    `as_uri` would make a host of the server in a UNC path, and SQLite refuses hosts.
    """
    return f"file:{urllib.parse.quote(os.fsencode(path), safe='')}?mode=rw"


@contextlib.contextmanager
def _connected(path: Path, *, name: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(
            sqlite3.connect(_address(path.resolve()), uri=True, timeout=_LOCK_TIMEOUT, isolation_level=None)
        ) as connection:
            # A commit outlasts a power cut. On macOS that takes the second setting too.
            connection.execute("PRAGMA synchronous = EXTRA")
            connection.execute("PRAGMA fullfsync = ON")
            yield connection
    except sqlite3.OperationalError as error:
        code = getattr(error, "sqlite_errorname", "")  # the errors of Python's own module have none
        if code.startswith("SQLITE_READONLY"):
            raise PermissionError(f"the ledger {name} and its folder must be writable") from error
        advice = f"; SQLite must also be able to create {name}-journal" if code == "SQLITE_CANTOPEN" else ""
        raise OSError(f"cannot use the ledger {name}: {error}{advice}") from error
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} is not a dp-jax ledger, or is damaged: {error}") from error
