"""The options that `dp-tta adapt` and `nvdp release` share."""

from pathlib import Path
from typing import Annotated

import typer

Ledger = Annotated[
    Path | None, typer.Option(help="An SQLite file of what each record has spent. Sensitive; never share it.")
]
Budget = Annotated[
    float | None, typer.Option(help="The epsilon that a record may spend in all. It starts a new --ledger.")
]
BudgetDelta = Annotated[
    float | None, typer.Option(help="The delta of --budget; by default, that of the ledger's first run.")
]
SkipSpent = Annotated[
    bool, typer.Option("--skip-spent", help="Go on without the records that cannot afford this run.")
]
Copies = Annotated[
    str | None,
    typer.Option(help="Settle copies under a new id: same (they share one budget) or distinct."),
]
