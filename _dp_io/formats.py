"""What every stored format shares: a version, and one message for a damaged field."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def check_version(found: object, version: int, *, source: Path | str) -> None:
    """Raises unless `found` is `version` or an earlier one."""
    if str(found) not in (known := [str(number) for number in range(1, version + 1)]):
        raise ValueError(
            f"{source} has format version {found}; this dp-jax reads version {' or '.join(known)}"
        )


class _DamagedError(ValueError):
    """It already names its source, so an enclosing `parsing` lets it pass."""


@contextmanager
def parsing(source: Path | str) -> Iterator[None]:
    """Turns a missing or ill-typed field into one ValueError that names `source`."""
    try:
        yield
    except _DamagedError:
        raise
    except KeyError as error:
        raise _DamagedError(f"{source} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        cause = re.sub(r"^Object missing required field `(.*?)`", r"it lacks '\1'", str(error))
        raise _DamagedError(f"{source} is damaged: {cause}") from error


def decode(stored: object, type: type[T], *, source: Path | str) -> T:
    """Converts a parsed JSON value to `type`, such as a dataclass or a `msgspec.Struct`.

    Unknown keys are ignored. A missing or ill-typed field, or a ValueError from `__post_init__`, raises one
    ValueError that names `source`.
    """
    with parsing(source):
        return msgspec.convert(stored, type)
