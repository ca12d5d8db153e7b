"""What the library tells its operator while it works: warnings about their data, and progress."""

import contextlib
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from decimal import ROUND_CEILING, Context, Decimal
from typing import TypeVar

T = TypeVar("T")


class _ToStandardError(logging.Handler):
    """Unlike `StreamHandler`, it follows `sys.stderr` when a progress bar or a notebook replaces that."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"Warning: {record.getMessage()}", file=sys.stderr)


# These warnings bear on privacy, so they show until the user changes this logger's level or handlers.
_logger = logging.getLogger("dp_jax")
_logger.setLevel(_logger.level or logging.INFO)
if not _logger.handlers:
    _logger.addHandler(_ToStandardError())
    _logger.propagate = False


def warn(message: str) -> None:
    _logger.warning(message)


def progress(items: Iterable[T], description: str, *, total: int | None = None) -> Iterator[T]:
    """Yields `items` under a progress bar, unless the logger's level is above INFO."""
    import rich.console  # imported here to keep `--help` quick
    import rich.progress

    with rich.progress.Progress(
        *rich.progress.Progress.get_default_columns(),
        rich.progress.MofNCompleteColumn(),
        console=rich.console.Console(stderr=True),
        disable=not _logger.isEnabledFor(logging.INFO),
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
