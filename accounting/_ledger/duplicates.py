"""Files that the ledger knows under another id, and the joining of ids that turn out to be one record."""

import collections
from collections.abc import Mapping, Sequence

from accounting._epsilon.costs import Cost
from accounting._ledger import store

Copy = tuple[str, list[str]]  # an id, and the other ids that have one of its files


def account(id_: str, aliases: Mapping[str, str]) -> str:
    """The id whose budget `id_` spends."""
    while id_ in aliases:
        id_ = aliases[id_]
    return id_


def find(book: store.Book, files: Sequence[tuple[str, str]]) -> tuple[list[tuple[str, str]], list[Copy]]:
    """The (digest, id) pairs that the ledger lacks, and those that copy one of its files or each other."""
    aliases, new, copies = book.aliases(), [], []
    owners = collections.defaultdict(list)
    for digest, id_ in book.files({digest for digest, _ in files}):
        owners[digest].append(id_)
    for digest, id_ in files:
        if id_ not in (known := owners[digest]):
            if known and account(id_, aliases) not in (account(other, aliases) for other in known):
                copies.append((id_, list(known)))
            known.append(id_)
            new.append((digest, id_))
    return new, copies


def join(book: store.Book, copies: Sequence[Copy]) -> None:
    """Gives each id and the earlier owner of its file one budget, charged with all that both have spent."""
    aliases, runs = book.aliases(), book.runs()
    # A file with several owners cannot say which of them an id is. Files with one owner come first, since
    # they may settle that.
    for id_, others in sorted(copies, key=lambda copy: len(copy[1])):
        new = account(id_, aliases)
        old, *rivals = sorted({account(other, aliases) for other in others})
        if new in (old, *rivals):
            continue
        if rivals:
            raise ValueError(
                f"a file of {id_!r} is known under both {old!r} and {rivals[0]!r}, so `--copies same` cannot "
                "tell which it is; restore its name or remove it"
            )
        merge(book, new, old, aliases=aliases, runs=runs)


def merge(
    book: store.Book, source: str, target: str, *, aliases: dict[str, str], runs: Mapping[int, store.Run]
) -> None:
    """Moves all that one account has spent to another, and adds the alias to both `book` and `aliases`."""
    numbers = book.history_numbers([source, target])
    if source in numbers:
        # Recompute it from the uses: in a summed run that held both, two uses cost more than twice one.
        uses: collections.Counter[int] = collections.Counter()
        for number in numbers.values():
            uses.update(book.history(number).uses)
        spent = Cost()
        for run, count in uses.items():
            spent = spent.plus(runs[run].price.cost(count))
        book.set_history([target], store.History(uses, spent))
    aliases[source] = target
    book.add_alias(source, target)
