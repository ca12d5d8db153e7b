"""The range of clip norms and noise that float32 can carry."""

from _dp_io import checks

# Outside this range, squared norms or the noise's grid leave the range of float32.
_LEAST, _MOST = 1e-10, 1e10


def checked(name: str, value: float) -> float:
    if not _LEAST <= checks.positive(name, value) <= _MOST:
        raise ValueError(f"{name} must lie between {_LEAST:g} and {_MOST:g}, got {value!r}")
    return float(value)
