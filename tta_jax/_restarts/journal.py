"""A run's state folder: one SQLite file that changes in whole steps, and is used by one process at a time."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from _dp_io import drafts, files, formats
from accounting._shared import Mark, resumed_runs

FORMAT_VERSION = 1
FILE_NAME = "state.sqlite"
_APPLICATION_ID = int.from_bytes(b"DPJS")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE state (header TEXT, arrays BLOB, sha256 TEXT);
CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
"""

Arrays = Mapping[str, Any]


class Journal:
    """Opens the folder, or makes it. Raises if it is damaged, in use, or was started with other `settings`.

    It is not safe under threads, but may be passed from one to another.

    Attributes:
        progress: What the run last said of how far it has got; empty in a new folder.
        arrays: The run's last saved state.
        mark: What ties this step of the folder to a ledger.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, json.loads(json.dumps(settings, default=_plain))
        self.progress: Mapping[str, Any] = {}
        self.arrays: Arrays = {}
        self.mark, self._entries_sum = Mark.first(), 0
        if not (folder.is_dir() and any(map(_shows_use, folder.iterdir()))):
            self._create()
        if not (folder / FILE_NAME).is_file():
            raise ValueError(
                f"{folder} is not empty and has no {FILE_NAME}, so it is damaged or no run's folder"
            )
        with contextlib.ExitStack() as opened:
            try:
                opened.enter_context(
                    filelock.FileLock(folder / ".lock", timeout=0, mode=0o600, thread_local=False)
                )
            except filelock.Timeout:
                raise ValueError(
                    f"{folder} is in use by another run; only one may use it at a time"
                ) from None
            opened.enter_context(self._connected(folder / FILE_NAME))
            self._load()
            self.close = opened.pop_all().close

    def resume(self, ledger: Path | None) -> bool:
        """Whether the run has begun, and so was charged. Raises if the folder is behind the ledger."""
        if not self.progress or (ledger and not resumed_runs.was_charged(ledger, self.mark)):
            return False
        if ledger:
            resumed_runs.confirm(ledger, self.mark)
        return True

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        """The value of an entry; None if there is no such entry."""
        with self._errors():
            row = self._connection.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return None if row is None else json.loads(row[0])

    def commit(
        self,
        *,
        progress: Mapping[str, Any] | None = None,
        arrays: Arrays | None = None,
        entries: Mapping[str, Any] | None = None,
        mark: Mark | None = None,
    ) -> None:
        """Replaces what is given, and adds new `entries`. All of it is on disk on return, or none of it."""
        progress, arrays = (
            self.progress if progress is None else progress,
            self.arrays if arrays is None else arrays,
        )
        rows = [(key, json.dumps(value)) for key, value in (entries or {}).items()]
        total, mark = self._entries_sum ^ _sum_of(iter(rows)), mark or self.mark
        header = json.dumps(
            {"settings": self._settings, "progress": progress, "mark": mark, "entries": f"{total:x}"}
        )
        content = safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in arrays.items()})
        with self._errors(), self._connection:
            self._connection.executemany("INSERT INTO entries VALUES (?, ?)", rows)
            self._connection.execute("DELETE FROM state")
            self._connection.execute(
                "INSERT INTO state VALUES (?, ?, ?)", (header, content, _digest(header, content))
            )
        self.progress, self.arrays, self.mark, self._entries_sum = progress, arrays, mark, total

    def _create(self) -> None:
        """The file appears whole, so an unreadable one is never mistaken for a new one."""
        folder = self._folder
        if folder.is_dir():  # it is kept, since a link or a mounted volume cannot be replaced
            with contextlib.suppress(PermissionError):  # a volume may be root's; our files are closed anyway
                folder.chmod(0o700)
        else:
            with files.staged(folder) as draft:
                draft.mkdir(mode=0o700)
        with drafts.hidden(folder / FILE_NAME) as draft:
            draft.touch(mode=0o600)
            with self._connected(draft), self._errors():
                self._connection.executescript(_SCHEMA)
                self.commit()
            with contextlib.suppress(FileExistsError):  # another process was quicker, and the lock decides
                drafts.move_without_replacing(draft, folder / FILE_NAME)
        drafts.flush(folder)

    def _load(self) -> None:
        execute = self._connection.execute
        with self._errors():
            if execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise sqlite3.DatabaseError(f"{FILE_NAME} is not ours")
            formats.check_version(
                execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION, source=self._folder
            )
            rows, self._entries_sum = (
                execute("SELECT * FROM state").fetchall(),
                _sum_of(execute("SELECT * FROM entries")),
            )
            if execute("PRAGMA quick_check(1)").fetchall() != [("ok",)] or len(rows) != 1:
                raise sqlite3.DatabaseError("its tables are not whole")
            header, content, digest = rows[0]
            if (
                digest != _digest(header, content)
                or json.loads(header)["entries"] != f"{self._entries_sum:x}"
            ):
                raise sqlite3.DatabaseError("its checksum does not match")
        stored = json.loads(header)
        if stored["progress"]:  # otherwise its run was refused before it began, and binds this one to nothing
            self._require_same(stored["settings"])
            self.progress, self.mark = stored["progress"], Mark(*stored["mark"])
            self.arrays = safetensors.numpy.load(content)

    def _require_same(self, stored: Mapping[str, Any]) -> None:
        for name, before in stored.items():  # a setting that came later than the folder cannot differ
            if (now := self._settings.get(name)) != before:
                values = "" if name.endswith("digest") else f" ({before!r}, not {now!r})"
                raise ValueError(
                    f"{self._folder} belongs to a run that differs in its {name.removesuffix('_digest')}"
                    f"{values}; repeat that run as it was, or start a new folder, which pays again"
                )

    @contextlib.contextmanager
    def _connected(self, path: Path) -> Iterator[None]:
        with self._errors():
            self._connection = sqlite3.connect(path, check_same_thread=False)
        with contextlib.closing(self._connection):
            with self._errors():  # a commit outlasts a power cut; on macOS that takes the second setting too
                self._connection.execute("PRAGMA synchronous = EXTRA")
                self._connection.execute("PRAGMA fullfsync = ON")
            yield

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorname", "")  # the errors of Python's own module have none
            if code.startswith(
                ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")
            ):
                raise OSError(f"cannot use {self._folder}: {error}") from error
            raise ValueError(
                f"{self._folder} is damaged or was edited ({error}), and was left as it is. Start a new "
                "folder, which pays again; an older copy of this one could use records twice unnoticed"
            ) from error


def _shows_use(entry: Path) -> bool:
    """A new volume has `lost+found`, and a kill during `_create` leaves a draft."""
    return entry.name != "lost+found" and not entry.name.startswith(".partial-")


def _plain(value: Any) -> Any:
    """A NumPy number or array, in JSON's types."""
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"the setting {value!r} cannot be stored")
    return value.tolist()


def _digest(header: object, content: object) -> str:
    return hashlib.sha256(str(header).encode() + (content if isinstance(content, bytes) else b"")).hexdigest()


def _sum_of(entries: Iterator[tuple[Any, Any]]) -> int:
    """A checksum that ignores order, so that adding entries does not mean reading the earlier ones."""
    total = 0
    for entry in entries:
        total ^= int.from_bytes(hashlib.sha256(json.dumps(entry, default=repr).encode()).digest()[:16])
    return total
