"""Importing an optional dependency."""

import importlib
from typing import Any


def load(module: str, *, extra: str, needed_for: str) -> Any:
    """The module, or a ValueError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # OSError: a shared library is missing
        raise ValueError(f"{needed_for} needs the `{extra}` extra: pip install 'dp-jax[{extra}]'") from error
