"""Plots as files. They need the `plot` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from _dp_io import extras, files

_FORMATS = (".png", ".pdf", ".svg")


def require_possible(path: Path) -> Any:
    """Raises unless a plot could be written to `path`. Returns matplotlib's module of figures."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(_FORMATS)}")
    files.require_new(path)
    return extras.load("matplotlib.figure", extra="plot", needed_for="a plot")


@contextmanager
def drawn(path: Path, *, size: tuple[float, float]) -> Iterator[Any]:
    """Yields a figure, which is written to `path` if the block succeeds."""
    figure = require_possible(path).Figure(figsize=size, layout="constrained")
    yield figure
    with files.staged(path) as draft:
        figure.savefig(draft)
