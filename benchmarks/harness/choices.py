"""Checking the names given to a benchmark's options."""

from collections.abc import Sequence


def chosen(
    names: Sequence[str] | None, known: Sequence[str], default: Sequence[str] | None = None
) -> Sequence[str]:
    if unknown := set(names or ()) - set(known):
        raise ValueError(f"unknown choice '{min(unknown)}'; choose from {', '.join(known)}")
    return names or default or known
