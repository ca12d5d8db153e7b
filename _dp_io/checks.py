"""Argument checks shared by everything that bears on an epsilon."""

import math
import numbers
from typing import Any


def number(name: str, value: object) -> float:
    """`value` as a float. Arrays and tracers are refused, because a setting must be public and fixed."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    if (checked := number(name, value)) <= 0:
        raise ValueError(f"{name} must be greater than 0, got {value!r}")
    return checked


def non_negative(name: str, value: object) -> float:
    if (checked := number(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, got {value!r}")
    return checked


def probability(name: str, value: object) -> float:
    if not 0 < (checked := number(name, value)) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value!r}")
    return checked


def integer(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def store(frozen: Any, **checked: object) -> None:
    """Keeps checked values in a frozen dataclass: a list could change, and a NumPy scalar could overflow."""
    for name, value in checked.items():
        object.__setattr__(frozen, name, value)


def seed(name: str, value: object) -> int | None:
    return None if value is None else integer(name, value, least=0)
