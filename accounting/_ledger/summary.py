"""Reading a ledger, and changing its budget."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _dp_io import checks, messages, record_ids
from accounting._ledger import duplicates, upgrade
from accounting._ledger.charging import PLURAL

# The upper ends of the bands, as fractions of the budget. A record can be over a budget that was lowered.
_BANDS = (0.25, 0.5, 0.75, 1.0, math.inf)
_RUNS_SHOWN = 10


def ledger_state(path: str | Path, *, record: str | None = None) -> dict[str, Any]:
    """What `dp-account ledger --json` prints. Like the ledger itself, it is sensitive.

    Args:
        path: A ledger. One that is missing, damaged or too new raises ValueError or OSError.
        record: The id of one image, row or person, to describe in place of all. An unknown one raises.

    Returns:
        The ledger's `unit`, `budget` and `delta`; the number of `records`; `epsilon`, the most that one has
        spent; `spent`, the number of records in each quarter of the budget; and the `runs`.
    """
    with upgrade.opened(Path(path)) as book:
        settings, runs = book.settings(), book.runs()
        if record is None:
            totals = list(book.totals())
        else:
            account = duplicates.account(record_ids.canonical(record), book.aliases())
            if not (numbers := book.history_numbers([account])):
                raise ValueError(f"the ledger {path} has charged no {settings.unit} with the id {record!r}")
            history = book.history(numbers[account])
            totals, runs = [(history.spent, 1)], {number: runs[number] for number in history.uses}
    most = 0.0
    counts = {band * settings.budget: 0 for band in _BANDS}
    for cost, count in totals:
        if not cost.fits(most * (1 - 1e-6), settings.delta):  # `fits` is much cheaper than `epsilon_at`
            most = max(most, cost.epsilon_at(settings.delta))
        lowest_band = next((top for top in counts if cost.fits(top, settings.delta)), math.inf)
        counts[lowest_band] += count
    return {
        **settings._asdict(),
        "records": sum(counts.values()),
        "epsilon": most,
        "spent": [{"up_to": top, "records": count} for top, count in counts.items() if count],
        "runs": [
            {
                **{name: getattr(run, name) for name in ("run_id", "time", "command", "records")},
                "epsilon": run.price.cost().epsilon_at(settings.delta),
            }
            for run in runs.values()
        ],
    }


def set_budget(path: str | Path, *, budget: float | None = None, delta: float | None = None) -> None:
    """Changes what every record of a ledger may spend in all. What they have spent stays."""
    with upgrade.opened(Path(path), write=True) as book:
        old = book.settings()
        book.set_settings(
            old._replace(
                budget=old.budget if budget is None else checks.positive("the budget", budget),
                delta=old.delta if delta is None else checks.probability("the budget's delta", delta),
            )
        )
        book.commit()


def described(state: Mapping[str, Any], record: str | None) -> str:
    """A `ledger_state` as text."""
    most, runs, units = messages.rounded_up(state["epsilon"]), state["runs"], PLURAL[state["unit"]]
    lines = [f"Budget: epsilon {state['budget']:g}, delta {state['delta']:g}, per {state['unit']}."]
    if record is None:
        lines.append(
            f"{units.title()} charged: {state['records']}. The most one has spent is epsilon {most}."
        )
        for band in state["spent"]:
            amount = f"up to {band['up_to']:g}" if band["up_to"] <= state["budget"] else "over the budget"
            lines.append(f"  {amount}: {band['records']}")
    else:
        lines.append(f"{record} has spent epsilon {most}.")
    lines.append(f"Runs: {len(runs)}")
    if len(runs) > _RUNS_SHOWN:
        lines[-1] += f", of which the last {_RUNS_SHOWN} are"
    lines += [
        f"  {run['time']}  {run['command']}  {run['run_id']}  "
        f"epsilon {messages.rounded_up(run['epsilon'])}  {units}: {run['records']}"
        for run in runs[-_RUNS_SHOWN:]
    ]
    return "\n".join(lines)
