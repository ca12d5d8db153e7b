"""Importing an optional dependency."""

import importlib
from typing import Any


def load(module: str, *, extra: str, needed_for: str) -> Any:
    """The module, or a ValueError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # OSError: a shared library is missing
        # pip takes the extra's requirements from the installed dp-jax, wherever that came from.
        advice = f"{needed_for} needs the `{extra}` extra: pip install 'dp-jax[{extra}]'"
        cause = "" if isinstance(error, ModuleNotFoundError) else f" ({module} failed to load: {error})"
        raise ValueError(advice + cause) from error
