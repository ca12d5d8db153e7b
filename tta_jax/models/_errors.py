"""One message, naming the model, for whatever goes wrong while it loads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def naming(model: str | Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot load the model {model}: its configuration lacks {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the model {model}: {error}") from error
