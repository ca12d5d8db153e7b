"""What other systems and file systems demand, simulated."""

import errno
import fcntl
import os
import sqlite3
from contextlib import closing, nullcontext
from pathlib import Path, PureWindowsPath

import pytest

from _dp_io import files
from _dp_io.files import require_apart
from accounting._ledger import store

SETTINGS = store.Settings("row", 10, 1e-6)


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_ledger_starts_without_hard_links_and_still_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    path = tmp_path / "new" / "ledger"
    with store.started(path, SETTINGS._replace(budget=99)), store.started(path, SETTINGS):
        pass
    with store.opened(path) as book:
        assert book.settings() == SETTINGS
    assert (sorted(tmp_path.rglob("*")), path.stat().st_mode & 0o777) == ([path.parent, path], 0o600)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="lists open files as Linux does")
def test_a_new_ledger_is_not_open_when_it_is_opened_or_named(tmp_path, monkeypatch):
    def checked(function):
        def call(*arguments, **options):
            targets = (Path(os.path.realpath(link)) for link in Path("/proc/self/fd").iterdir())
            held.append([target for target in targets if target.is_relative_to(tmp_path)])
            return function(*arguments, **options)

        return call

    held = []
    monkeypatch.setattr(sqlite3, "connect", checked(sqlite3.connect))
    monkeypatch.setattr(os, "link", checked(os.link))
    with store.started(tmp_path / "ledger", SETTINGS):
        pass
    assert held == [[], []]


@pytest.mark.parametrize("name", [r"\\server\share\é #1?.sqlite", r"C:\100%41\ledger"])
def test_sqlite_reads_a_windows_path_from_the_ledgers_address(tmp_path, monkeypatch, name):
    """SQLite parses addresses alike on every system. Here the whole path is the name of one file."""
    monkeypatch.chdir(tmp_path)
    Path(name).touch()
    with closing(sqlite3.connect(store._address(PureWindowsPath(name)), uri=True)) as connection:
        assert connection.execute("PRAGMA database_list").fetchone()[2] == str(tmp_path / name)


def test_the_drives_own_cache_is_flushed_where_that_takes_a_call_of_its_own(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, call: flushed.append((os.fstat(file).st_ino, call)))
    files.write_csv(tmp_path / "out", ["a"], [])
    assert flushed == [((tmp_path / "out").stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]
    with store.started(tmp_path / "ledger", SETTINGS) as book:
        assert book._execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.mark.parametrize(("code", "written"), [(errno.ENOTSUP, True), (errno.EIO, False)])
def test_a_drive_may_lack_that_call_but_not_fail_it(tmp_path, monkeypatch, code, written):
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", failing(code))
    with nullcontext() if written else pytest.raises(OSError, match=os.strerror(code)):
        files.write_csv(tmp_path / "out", ["a"], [])
    assert (tmp_path / "out").exists() == written


def test_an_empty_folder_is_filled_where_a_rename_replaces_nothing(tmp_path, monkeypatch):
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda a, b: (failing(errno.EEXIST) if b.exists() else rename)(a, b))
    (tmp_path / "out").mkdir()
    with files.staged(tmp_path / "out", may_be_empty_folder=True) as draft:
        draft.mkdir()
        (draft / "weights").touch()
    assert (tmp_path / "out" / "weights").exists()


def test_a_name_in_another_case_is_inside_the_output_only_where_case_is_ignored(tmp_path, monkeypatch):
    def mkdir_in_both_cases(path, *arguments):
        mkdir(path, *arguments)
        if path.name != path.name.lower():
            path.with_name(path.name.lower()).symlink_to(path)

    out, predictions, mkdir = tmp_path / "Out", tmp_path / "out" / "online.csv", os.mkdir
    require_apart(out, predictions)
    monkeypatch.setattr(os, "mkdir", mkdir_in_both_cases)
    with pytest.raises(ValueError, match="must stay apart"):
        require_apart(out, predictions)
    assert not list(tmp_path.iterdir())
