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
from accounting._ledger import duplicates, marks, store, upgrade

_DEFAULT_DELTA = 1e-6  # of a ledger whose first run has none
_NOT_COVERED = (
    "that the run took place: a file that repeats an earlier one stops a run until the operator says whose "
    "it is, and neither that stop nor that decision is hidden"
)
PLURAL = {"person": "people", "image": "images", "row": "rows"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LedgerOptions:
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

    def admit(
        self,
        records: Sequence[str | None],
        *,
        command: str,
        unit: str,
        price: Price | None,
        delta: float,
        files: Iterable[tuple[str, record_ids.Readable]] = (),
        id_column: str | None = None,
    ) -> "Admission":
        """Checks which records can afford a run, and spends nothing. Without a ledger, all of them can.

        Args:
            records: A canonical id for each use of a record. A use whose id is None is never admitted.
            command: The run's name in the ledger.
            unit: What a record is: "image", "row" or "person".
            price: What the run costs a record; None if it has no guarantee, which a ledger refuses.
            delta: The run's delta, which a new ledger takes unless there is a `budget_delta`.
            files: The (id, path) of each file, to catch a copy under a new id.
            id_column: The name of the column that the ids come from.
        """
        self.require_guarantee(price is not None)
        if self.ledger is None or price is None:
            return Admission([id_ is not None for id_ in records])
        column = None if id_column is None else record_ids.canonical_column(id_column)
        claim = Claim(self, path=Path(self.ledger), command=command, unit=unit, price=price, id_column=column)
        admitted = set(claim.check([id_ for id_ in records if id_ is not None], files, delta=delta))
        return Admission([id_ in admitted for id_ in records], claim)


@dataclasses.dataclass(frozen=True)
class Admission:
    """Which records a run may use. Call `charge` after the work, and before anything is written."""

    admitted: list[bool]  # for each record; one that is not admitted must not affect the output
    claim: "Claim | None" = None  # what `charge` will spend; None without a ledger

    def charge(self, record: PrivacyRecord, mark: marks.Mark | None = None) -> PrivacyRecord:
        """Charges the ledger, if there is one, and returns `record` as `charged` gives it.

        A run that can be resumed gives its first `mark`, which names it.
        """
        return record if self.claim is None else charged(record, self.claim.charge(mark))


def charged(record: PrivacyRecord, run_id: str) -> PrivacyRecord:
    """`record` with the run's id in the ledger, and the ledger's limit."""
    return dataclasses.replace(record, run_id=run_id, not_covered=(*record.not_covered, _NOT_COVERED))


class _Cohort(NamedTuple):
    """Accounts that have the same history and that this run uses equally often, so they cost the same."""

    accounts: list[str]
    history: store.History
    uses: int
    total_after_run: Cost
    affordable: bool


@dataclasses.dataclass
class Claim:
    """One run's two transactions with a ledger: `check` spends nothing, and `charge` spends."""

    options: LedgerOptions
    _: dataclasses.KW_ONLY
    path: Path
    command: str
    unit: str
    price: Price
    id_column: str | None

    def check(
        self, ids: list[str], files: Iterable[tuple[str, record_ids.Readable]], *, delta: float
    ) -> list[str]:
        """Starts the ledger if it is new. Returns those of `ids` that can afford the run."""
        if os.path.lexists(self.path):
            new_settings = None
        elif self.options.budget is None:
            raise FileNotFoundError(f"the ledger {self.path} does not exist; give --budget to start it")
        else:
            budget_delta = self.options.budget_delta or delta or _DEFAULT_DELTA
            new_settings = store.Settings(self.unit, self.options.budget, budget_delta)
        self._digests = [(digest, id_) for id_, path in files if (digest := record_ids.digest(path))]
        with (
            store.started(self.path, new_settings) if new_settings else upgrade.opened(self.path, write=True)
        ) as book:
            self._check_run(book)
            aliases = book.aliases()
            if self.unit == "person":
                ids = _one_name_each(ids, aliases)
            cohorts = self._cohorts(book, ids)
            spent = {account for cohort in cohorts if not cohort.affordable for account in cohort.accounts}
            if spent and not self.options.skip_spent:
                raise ValueError(
                    f"{self._overspending(book, cohorts)}. Add --skip-spent to go on without them, or raise "
                    f"the budget with `dp-account ledger {self.path}` and --set-budget or --set-delta"
                )
            if spent:
                messages.warn(f"{self._overspending(book, cohorts)}. They keep their slots and add nothing")
            self._runs = book.runs()
            self._run_numbers = {run.run_id: number for number, run in self._runs.items()}
            self._runs_of_admitted = {
                number for cohort in cohorts if cohort.affordable for number in cohort.history.uses
            }
        if new_settings:
            messages.warn(f"started a new ledger, {self.path}, in which nothing has been spent")
        self._admitted = [id_ for id_ in ids if duplicates.account(id_, aliases) not in spent]
        return self._admitted

    def ledger_has_all(self, run_ids: Collection[str | None]) -> bool:
        """Whether all these runs were charged to this ledger."""
        return all(run_id in self._run_numbers for run_id in run_ids)

    def commands_of(self, run_ids: Collection[str | None]) -> set[str]:
        """The commands under which this ledger has these runs."""
        return {run.command for run in self._runs.values() if run.run_id in run_ids}

    def shares_records_with(self, run_ids: Collection[str | None]) -> bool:
        """Whether one of these runs was charged for a record that is now admitted."""
        return any(self._run_numbers.get(run_id or "") in self._runs_of_admitted for run_id in run_ids)

    def charge(self, mark: marks.Mark | None = None) -> str:
        """Checks again and charges the admitted records, in one transaction. Returns the run's random id."""
        run_id = mark.run_id if mark else secrets.token_hex(16)
        time = datetime.datetime.now(datetime.UTC).isoformat("T", "seconds")
        with upgrade.opened(self.path, write=True) as book:
            if mark and not marks.advance(book, mark, self.path):
                raise ValueError(f"the ledger {self.path} was just charged for a copy of this run's folder")
            book.add_files(self._check_run(book))
            cohorts = self._cohorts(book, self._admitted)
            if not all(cohort.affordable for cohort in cohorts):
                raise ValueError(
                    f"the ledger changed while this run worked: {self._overspending(book, cohorts)}. "
                    "Nothing was written or charged; run again with --skip-spent"
                )
            size = sum(len(cohort.accounts) for cohort in cohorts)
            number = book.add_run(store.Run(run_id, time, self.command, size, self.price, self.id_column))
            for cohort in cohorts:
                uses = cohort.history.uses | {number: cohort.uses}
                book.set_history(cohort.accounts, store.History(uses, cohort.total_after_run))
            book.commit()
        return run_id

    def _check_run(self, book: store.Book) -> list[tuple[str, str]]:
        """Checks that the run suits the ledger, and applies `--copies`. Returns the files new to it."""
        self._check_settings(book.settings())
        stored = [run.id_column for run in book.runs().values() if run.id_column is not None]
        other_columns = set(map(record_ids.canonical_column, stored)) - {self.id_column}
        if self.id_column is not None and other_columns:
            raise ValueError(
                f"the ledger {self.path} knows each {self.unit} by the column {other_columns.pop()!r}, not "
                f"{self.id_column!r}; other ids would start every budget afresh. Use the old name"
            )
        new_files, copies = duplicates.find(book, self._digests)
        if copies and self.options.copies is None:
            id_, other_ids = copies[0]
            raise ValueError(
                f"a file of {id_!r} is a copy of one that the ledger {self.path} or this run has "
                f"under {other_ids[0]!r} ({len(copies)} in all). Remove it or restore its name; or add "
                f"`--copies same` if they are one {self.unit} with one budget, or `--copies distinct` if not"
            )
        if self.options.copies == "same":
            duplicates.join(book, copies)
        return new_files

    def _check_settings(self, stored: store.Settings) -> None:
        name = f"the ledger {self.path}"
        if stored.unit != self.unit:
            raise ValueError(
                f"{name} counts each {stored.unit}, and this run each {self.unit}; "
                "match its --group-by, or use another ledger"
            )
        for what, given, kept in (
            ("budget", self.options.budget, stored.budget),
            ("delta", self.options.budget_delta, stored.delta),
        ):
            if given not in (None, kept):
                raise ValueError(
                    f"{name} has a {what} of {kept!r}, not {given!r}; give that, or change it with "
                    f"`dp-account ledger {self.path} --set-{what}`"
                )
        if not (alone := self.price.cost()).fits(stored.budget, stored.delta):
            raise ValueError(
                f"this run alone costs {_described(alone, stored.delta)}, which is over the budget of "
                f"{stored.budget:g} in {name}; lower the run's epsilon, or raise the budget or its delta"
            )

    def _cohorts(self, book: store.Book, ids: Sequence[str]) -> list[_Cohort]:
        aliases, settings = book.aliases(), book.settings()
        uses = collections.Counter(duplicates.account(id_, aliases) for id_ in ids)
        numbers, alike = book.history_numbers(uses), collections.defaultdict(list)
        for account in sorted(uses):
            alike[numbers.get(account, 0), uses[account]].append(account)
        cohorts, costs = [], {count: self.price.cost(count) for _, count in alike}
        for (number, count), accounts in alike.items():
            history = book.history(number)
            after = history.spent.plus(costs[count])
            affordable = after.fits(settings.budget, settings.delta)
            cohorts.append(_Cohort(accounts, history, count, after, affordable))
        return cohorts

    def _overspending(self, book: store.Book, cohorts: Sequence[_Cohort]) -> str:
        over, settings = [cohort for cohort in cohorts if not cohort.affordable], book.settings()
        count, total = (sum(len(cohort.accounts) for cohort in group) for group in (over, cohorts))
        example = over[0]
        repeated = f", used {example.uses} times here," if example.uses > 1 else ""
        return (
            f"{count} of {total} {PLURAL[self.unit]} cannot afford this run: {example.accounts[0]!r}"
            f"{repeated} would reach {_described(example.total_after_run, settings.delta)}, "
            f"and the budget in {self.path} is {settings.budget:g}"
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
    """Keeps each person's first name. Under two they would count twice, which the guarantee excludes."""
    first: dict[str, str] = {}
    for name in people:
        if (other := first.setdefault(duplicates.account(name, aliases), name)) != name:
            messages.warn(f"{name!r} is the same person as {other!r} and adds nothing; give both one name")
    return [name for name in people if first[duplicates.account(name, aliases)] == name]


def _described(cost: Cost, delta: float) -> str:
    if (epsilon := cost.epsilon_at(delta)) == float("inf"):
        return f"a delta of {messages.rounded_up(cost.delta, 3)} where {delta:g} is allowed (see --set-delta)"
    return f"epsilon {messages.rounded_up(epsilon)} at delta {delta:g}"
