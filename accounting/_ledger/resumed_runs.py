"""What a run that outlives its process asks of the ledger, after its first charge."""

import collections
from collections.abc import Sequence
from pathlib import Path

from accounting._ledger import duplicates, marks, store, upgrade
from accounting._ledger.marks import Mark


def was_charged(path: Path, mark: Mark) -> bool:
    """Whether the run's first charge reached the ledger. A kill can come just before it."""
    if mark.previous is not None:
        return True
    if not path.exists():
        return False
    with upgrade.opened(path) as book:
        return book.mark(mark.run_id) is not None


def confirm(path: Path, mark: Mark) -> None:
    """Records the mark of a run that `was_charged`. Raises if its folder is a copy that has fallen behind."""
    with upgrade.opened(path, write=True) as book:
        if marks.advance(book, mark, path):
            book.commit()


def charge_more(path: Path, mark: Mark, ids: Sequence[str]) -> list[bool]:
    """Confirms a new mark and, in the same transaction, adds those of `ids` to the run that can afford it.

    Returns whether each was charged, and so may be used. No record is charged twice for one run, even under
    another of its names.
    """
    with upgrade.opened(path, write=True) as book:
        marks.advance(book, mark, path)
        number, run = next((number, run) for number, run in book.runs().items() if run.run_id == mark.run_id)
        aliases, settings = book.aliases(), book.settings()
        first_names: dict[str, int] = {}
        for position, id_ in enumerate(ids):
            first_names.setdefault(duplicates.account(id_, aliases), position)
        histories, cohorts = book.history_numbers(first_names), collections.defaultdict(list)
        for account in first_names:
            cohorts[histories.get(account, 0)].append(account)
        charged = set()
        for history_number, accounts in cohorts.items():
            history = book.history(history_number)
            after = history.spent.plus(run.price.cost())
            if number not in history.uses and after.fits(settings.budget, settings.delta):
                book.set_history(accounts, store.History(history.uses | {number: 1}, after))
                charged |= {first_names[account] for account in accounts}
        book.set_run_size(number, run.records + len(charged))
        book.commit()
    return [position in charged for position in range(len(ids))]
