"""The guarantee of a model that has been adapted several times, each time from the one before."""

import dataclasses
import math
from collections.abc import Sequence

from _dp_io import checks, formats
from _dp_io.privacy_record import Link, PrivacyRecord
from accounting._epsilon.costs import Cost, Price


def cost(chain: Sequence[Link]) -> Cost:
    """The most that one record can have paid.

    Costs add, except at a run on new records: a record is then in that run or in the earlier ones, not both.
    """
    total = Cost()
    for link in chain:
        own = Price.of_sums(link.noise_multiplier).cost()
        total = total.or_else(own) if link.new_records else total.plus(own)
    return total


def links(record: PrivacyRecord) -> tuple[Link, ...]:
    """Every run behind a private, adapted model, oldest first."""
    return record.chain or (_own_link(record, new_records=False),)


def _own_link(record: PrivacyRecord, *, new_records: bool) -> Link:
    noise = record.mechanism["noise_multiplier"]
    return Link(run_id=record.run_id, noise_multiplier=noise, new_records=new_records)


def check_parent(parent: PrivacyRecord, unit: str, *, source: object) -> None:
    """Raises unless a run with this unit can be composed with a private `parent`."""
    if (parent.unit, parent.adjacency) != (unit, "replace_one"):
        raise ValueError(
            f"the guarantee of {source} is per {parent.unit} ({parent.adjacency}), and this run's "
            f"per {unit}; match its --group-by, or start from the model before it"
        )
    with formats.parsing(f"the privacy record of {source}"):
        for link in links(parent):
            checks.positive("noise_multiplier", link.noise_multiplier)
        found = cost(links(parent)).epsilon_at(checks.probability("delta", parent.delta))
        if not math.isclose(found, parent.epsilon, rel_tol=1e-6):
            raise ValueError(f"its noise gives epsilon {found:g}, but it states {parent.epsilon:g}")


def composed(parent: PrivacyRecord, own: PrivacyRecord, *, new_records: bool) -> PrivacyRecord:
    """The record of a run, extended to cover the model that it started from, at the run's delta."""
    if not own.private:
        return own
    if not parent.private:
        limit = "everything: the model that this one was adapted from has no guarantee"
        return dataclasses.replace(own, epsilon=math.inf, not_covered=(limit,))
    chain = (*links(parent), _own_link(own, new_records=new_records))
    return dataclasses.replace(
        own,
        epsilon=cost(chain).epsilon_at(own.delta),
        not_covered=tuple(dict.fromkeys(own.not_covered + parent.not_covered)),
        chain=chain,
    )
