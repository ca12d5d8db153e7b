"""What all commands share: some options, results on standard output, and mistakes on standard error."""

import inspect
import io
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from _dp_io import files

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

# The options that `dp-tta adapt` and `nvdp release` share.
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


def new_app(summary: str) -> typer.Typer:
    """A command group with plain errors. Rich's tracebacks print locals, which can hold noise keys."""
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def with_options_of(group: Callable[..., None]) -> Callable[[Any], Any]:
    """Gives a command the options in the signature of `group`. It receives them as `**keywords`."""

    def extend(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *inspect.signature(group).parameters.values()])
        command.__annotations__ |= group.__annotations__
        return command

    return extend


def run(app: typer.Typer) -> None:
    """Runs a command group. A ValueError or OSError is a user's mistake: one message, status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not fail on a name that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def forwarded(arguments: Mapping[str, Any], *, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """A command's arguments that the library takes under the same names. Call it before setting any local."""
    return {name: value for name, value in arguments.items() if name not in (*but, "as_json")}


def report(result: Mapping[str, Any], text: str, *, as_json: bool) -> None:
    """Prints a command's result, for a program or for a person."""
    print(files.to_json(result) if as_json else text)
