"""What the commands print: results on standard output, progress and mistakes on standard error."""

import contextlib
import io
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import ROUND_CEILING, Context, Decimal
from typing import Annotated, Any, TypeVar

import rich.console
import rich.progress
import typer

from _dp_io import files

T = TypeVar("T")

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def new_app(summary: str) -> typer.Typer:
    """A command group with plain errors. Rich's tracebacks print locals, which can hold noise keys."""
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run(app: typer.Typer) -> None:
    """Runs a command group. A ValueError or OSError is a user's mistake: one message, status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not fail on a name that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def report(result: Mapping[str, Any], text: str, *, as_json: bool) -> None:
    """Prints a command's result, for a program or for a person."""
    print(files.to_json(result) if as_json else text)


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def progress(items: Iterable[T], description: str, *, total: int | None = None) -> Iterator[T]:
    """Yields `items` under a progress bar."""
    with rich.progress.Progress(
        *rich.progress.Progress.get_default_columns(),
        rich.progress.MofNCompleteColumn(),
        console=rich.console.Console(stderr=True),
        redirect_stdout=False,
        speed_estimate_period=600,  # one item can be a minute of work
    ) as bar:
        yield from bar.track(items, total=total, description=description)


@contextlib.contextmanager
def busy(description: str) -> Iterator[None]:
    """Shows that one long piece of work is under way."""
    for _ in progress([None], description):
        yield


def rounded_up(value: float, digits: int = 6) -> str:
    """Formats an epsilon or a noise multiplier so that the text is never below the value."""
    if not math.isfinite(value):
        return str(value)
    ceiling = Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(float(value))))
    return f"{float(ceiling):.{digits}g}"
