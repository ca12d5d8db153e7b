"""Opening a ledger of any version, upgraded to the latest."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from _dp_io import record_ids
from accounting._ledger import duplicates, store


@contextlib.contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator[store.Book]:
    """As `store.opened`. The file itself gets the latest version only if the caller commits."""
    with store.opened(path, write=write) as book:
        if book.version() == 1:
            _join_spellings(book)
            book.set_version(2)
        yield book


def _join_spellings(book: store.Book) -> None:
    """Version 1 kept some invisible characters in its ids. Each such id joins its canonical spelling."""
    aliases, runs = book.aliases(), book.runs()
    for id_ in sorted({id_ for id_ in book.ids() if record_ids.canonical(id_) != id_}):
        source, target = (duplicates.account(name, aliases) for name in (id_, record_ids.canonical(id_)))
        if source != target:
            duplicates.merge(book, source, target, aliases=aliases, runs=runs)
