"""Holding a run to its records' budgets: a check before the work, and a charge before any output."""

import collections
import contextlib
import dataclasses
import datetime
import os
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from _dp_io import checks, messages, record_ids
from _dp_io.privacy_record import PrivacyRecord
from accounting._epsilon.costs import Cost, Price
from accounting._ledger import duplicates, store, upgrade

_DELTA = 1e-6  # of a ledger whose first run has none
_NOT_COVERED = (
    "that the run took place: a file that repeats an earlier one stops a run until the operator says whose "
    "it is, and neither that stop nor that decision is hidden"
)
PLURAL = {"person": "people", "image": "images", "row": "rows"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Terms:
    """The ledger's options, under their names in `adapt_folder` and `Model.release`."""

    ledger: str | Path | None = None
    budget: float | None = None
    budget_delta: float | None = None
    skip_spent: bool = False
    copies: str | None = None

    def __post_init__(self) -> None:
        if self.ledger is None and (
            self.skip_spent or (self.budget, self.budget_delta, self.copies) != (None, None, None)
        ):
            raise ValueError("--budget, --budget-delta, --skip-spent and --copies need a --ledger")
        if self.budget is not None:
            checks.store(self, budget=checks.positive("--budget", self.budget))
        if self.budget_delta is not None:
            checks.store(self, budget_delta=checks.probability("--budget-delta", self.budget_delta))
        if self.copies not in (None, "same", "distinct"):
            raise ValueError(f"--copies must be same or distinct, got {self.copies!r}")

    def require_guarantee(self, private: bool) -> None:
        if self.ledger is not None and not private:
            raise ValueError("this run has no guarantee, so no budget can pay for it; leave out --ledger")


class _Cohort(NamedTuple):
    """Records with one past, which this run uses equally often."""

    accounts: list[str]
    history: store.History
    uses: int
    after: Cost
    affordable: bool


class Claim:
    """One run's claim on a ledger. Making it checks the budgets and spends nothing; `charge` spends.

    Attributes:
        admitted: For each of `records`, whether the run may use it. The others must count for nothing.
    """

    def __init__(
        self,
        terms: Terms,
        *,
        command: str,
        unit: str,
        price: Price,
        delta: float,
        records: Sequence[str | None],
        files: Iterable[tuple[str, Path]] = (),
        id_column: str | None = None,
    ) -> None:
        """`records` has a canonical id for each use, or None if there is none. `files` are (id, path)."""
        assert terms.ledger is not None
        self._terms, self._path, self._command = terms, Path(terms.ledger), command
        self._unit, self._price = unit, price
        self._id_column = None if id_column is None else record_ids.canonical_column(id_column)
        if new := not os.path.lexists(self._path):
            if terms.budget is None:
                raise FileNotFoundError(f"the ledger {self._path} does not exist; give --budget to start it")
            settings = store.Settings(unit, terms.budget, terms.budget_delta or delta or _DELTA)
        self._files = [(digest, id_) for id_, path in files if (digest := record_ids.digest(path))]
        self._records = [id_ for id_ in records if id_ is not None]
        with store.started(self._path, settings) if new else upgrade.opened(self._path, write=True) as book:
            self._settle(book)
            aliases = book.aliases()
            if unit == "person":
                self._records = _one_name_each(self._records, aliases)
            cohorts = self._cohorts(book)
            spent = {account for cohort in cohorts if not cohort.affordable for account in cohort.accounts}
            if spent and not terms.skip_spent:
                raise ValueError(
                    f"{self._overspending(book, cohorts)}. Add --skip-spent to go on without them, or raise "
                    f"the budget with `dp-account ledger {self._path}` and --set-budget or --set-delta"
                )
            if spent:
                messages.warn(f"{self._overspending(book, cohorts)}. They keep their slots and add nothing")
            self._held = {run.run_id: number for number, run in book.runs().items()}
            self._met = {run for cohort in cohorts if cohort.affordable for run in cohort.history.uses}
        if new:
            messages.warn(f"started a new ledger, {self._path}, in which nothing has been spent")
        self._records = [id_ for id_ in self._records if duplicates.account(id_, aliases) not in spent]
        admitted = set(self._records)
        self.admitted = [id_ in admitted for id_ in records]

    def holds(self, run_ids: Collection[str | None]) -> bool:
        """Whether all these runs were charged to this ledger."""
        return all(run_id in self._held for run_id in run_ids)

    def overlaps(self, run_ids: Collection[str | None]) -> bool:
        """Whether one of these runs was charged for a record that is now admitted."""
        return any(self._held.get(run_id or "") in self._met for run_id in run_ids)

    def charged(self, record: PrivacyRecord) -> PrivacyRecord:
        """Charges, and returns the run's `record` with its id and the ledger's own limit."""
        return dataclasses.replace(
            record, run_id=self.charge(), not_covered=(*record.not_covered, _NOT_COVERED)
        )

    def charge(self) -> str:
        """Checks again and charges the admitted records, in one transaction. Returns the run's random id."""
        run_id, time = secrets.token_hex(16), datetime.datetime.now(datetime.UTC).isoformat("T", "seconds")
        with upgrade.opened(self._path, write=True) as book:
            book.add_files(self._settle(book))
            cohorts = self._cohorts(book)
            if not all(cohort.affordable for cohort in cohorts):
                raise ValueError(
                    f"the ledger changed while this run worked: {self._overspending(book, cohorts)}. "
                    "Nothing was written or charged; run again with --skip-spent"
                )
            size, price = sum(len(cohort.accounts) for cohort in cohorts), self._price
            run = book.add_run(
                store.Run(run_id, time, self._command, size, price.summed, price.once, self._id_column)
            )
            for cohort in cohorts:
                uses = cohort.history.uses | {run: cohort.uses}
                book.set_history(cohort.accounts, store.History(uses, cohort.after))
            book.commit()
        return run_id

    def _settle(self, book: store.Book) -> list[tuple[str, str]]:
        """Checks the ledger's terms and deals with copies. Returns the files that are new to it."""
        self._check_settings(book.settings())
        stored = {run.id_column for run in book.runs().values()}
        columns = {record_ids.canonical_column(name) for name in stored if name is not None} - {
            self._id_column
        }
        if self._id_column is not None and columns:
            raise ValueError(
                f"the ledger {self._path} knows each {self._unit} by the column {columns.pop()!r}, not "
                f"{self._id_column!r}; other ids would start every budget afresh. Use the old name"
            )
        new, copies = duplicates.find(book, self._files)
        if copies and self._terms.copies is None:
            raise ValueError(
                f"a file of {copies[0][0]!r} is a copy of one that the ledger {self._path} or this run has "
                f"under {copies[0][1][0]!r} ({len(copies)} in all). Remove it or restore its name; or add "
                f"`--copies same` if they are one {self._unit} with one budget, or `--copies distinct` if not"
            )
        if self._terms.copies == "same":
            duplicates.join(book, copies)
        return new

    def _check_settings(self, stored: store.Settings) -> None:
        name, terms = f"the ledger {self._path}", self._terms
        if stored.unit != self._unit:
            raise ValueError(
                f"{name} counts each {stored.unit}, and this run each {self._unit}; "
                "match its --group-by, or use another ledger"
            )
        for what, given, kept in (
            ("budget", terms.budget, stored.budget),
            ("delta", terms.budget_delta, stored.delta),
        ):
            if given not in (None, kept):
                raise ValueError(
                    f"{name} has a {what} of {kept!r}, not {given!r}; give that, or change it with "
                    f"`dp-account ledger {self._path} --set-{what}`"
                )
        if not (alone := self._price.cost()).fits(stored.budget, stored.delta):
            raise ValueError(
                f"this run alone costs {_described(alone, stored.delta)}, which is over the budget of "
                f"{stored.budget:g} in {name}; lower the run's epsilon, or raise the budget or its delta"
            )

    def _cohorts(self, book: store.Book) -> list[_Cohort]:
        aliases, settings = book.aliases(), book.settings()
        uses = collections.Counter(duplicates.account(id_, aliases) for id_ in self._records)
        numbers, alike = book.history_numbers(uses), collections.defaultdict(list)
        for account in sorted(uses):
            alike[numbers.get(account, 0), uses[account]].append(account)
        cohorts, costs = [], {count: self._price.cost(count) for _, count in alike}
        for (number, count), accounts in alike.items():
            history = book.history(number)
            after = Cost(*history.spent).plus(costs[count])
            cohorts.append(
                _Cohort(accounts, history, count, after, after.fits(settings.budget, settings.delta))
            )
        return cohorts

    def _overspending(self, book: store.Book, cohorts: Sequence[_Cohort]) -> str:
        over, settings = [cohort for cohort in cohorts if not cohort.affordable], book.settings()
        some, total = (sum(len(cohort.accounts) for cohort in group) for group in (over, cohorts))
        repeated = f", used {over[0].uses} times here," * (over[0].uses > 1)
        return (
            f"{some} of {total} {PLURAL[self._unit]} cannot afford this run: {over[0].accounts[0]!r}"
            f"{repeated} would reach {_described(over[0].after, settings.delta)}, and the budget in "
            f"{self._path} is {settings.budget:g}"
        )


@contextlib.contextmanager
def paid_for(record: PrivacyRecord) -> Iterator[None]:
    """Surrounds the writing of a run's outputs. If a ledger was charged for them, a failure says so."""
    try:
        yield
    except (OSError, ValueError) as error:
        if record.run_id is None:
            raise
        note = f"The budget was already charged for this run ({record.run_id}), and a rerun pays again"
        if isinstance(error, ValueError):
            raise ValueError(f"{error}. {note}") from error
        failure = type(error)(f"{error}. {note}")
        failure.errno = error.errno
        raise failure from error


def _one_name_each(people: Sequence[str], aliases: Mapping[str, str]) -> list[str]:
    """A person under two names would fill two slots, which the run's own guarantee does not cover."""
    first: dict[str, str] = {}
    for name in people:
        if (other := first.setdefault(duplicates.account(name, aliases), name)) != name:
            messages.warn(f"{name!r} is the same person as {other!r} and adds nothing; give both one name")
    return [name for name in people if first[duplicates.account(name, aliases)] == name]


def _described(cost: Cost, delta: float) -> str:
    if (epsilon := cost.epsilon_at(delta)) == float("inf"):
        return f"a delta of {messages.rounded_up(cost.delta, 3)} where {delta:g} is allowed (see --set-delta)"
    return f"epsilon {messages.rounded_up(epsilon)} at delta {delta:g}"
