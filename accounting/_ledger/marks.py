"""Telling a run's own state folder from a restored or copied one, which would use its records again.

Each time the folder moves on, it stores a new random mark, and then the ledger replaces the previous mark
with it. A copy that has fallen behind holds two marks of which the ledger has neither.
"""

import secrets
from pathlib import Path
from typing import NamedTuple, Self

from accounting._ledger import store


class Mark(NamedTuple):
    run_id: str
    previous: str | None  # None until the run has moved on from its first mark
    current: str

    @classmethod
    def first(cls) -> Self:
        return cls(secrets.token_hex(16), None, secrets.token_hex(16))

    def next(self) -> Self:
        return self._replace(previous=self.current, current=secrets.token_hex(16))


def advance(book: store.Book, mark: Mark, path: Path) -> bool:
    """Moves the ledger at `path` on to this mark. Returns False if it was there already."""
    stored = book.mark(mark.run_id)
    if stored == mark.current:
        return False
    if stored is None and mark.previous is not None:
        raise ValueError(
            f"the ledger {path} was never charged for this run; give the one that it started with"
        )
    if stored != mark.previous:
        raise ValueError(
            f"the ledger {path} and the run's folder disagree on how far the run has got, so one of them is "
            "a copy or was restored, and records could be used twice. Use the latest of both, or start a new "
            "folder, which pays again"
        )
    book.set_mark(mark.run_id, mark.current)
    return True
