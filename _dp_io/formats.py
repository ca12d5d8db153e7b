"""What every stored format shares: a version, and one message for a damaged field."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_version(found: object, version: int, *, source: Path | str) -> None:
    """Raises unless `found` is `version` or an earlier one."""
    if str(found) not in (known := [str(number) for number in range(1, version + 1)]):
        raise ValueError(
            f"{source} has format version {found}; this dp-jax reads version {' or '.join(known)}"
        )


@contextmanager
def parsing(source: Path | str) -> Iterator[None]:
    """Turns a missing or ill-typed field into one message that names `source`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{source} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{source} is damaged: {error}") from error
