"""Decoding an audio file, which may be damaged, huge or not audio at all."""

import math
import os
from pathlib import Path

import numpy as np

from _dp_io import extras

# Beyond these a header is damaged, and trusting it would take too much time or memory.
LOWEST_RATE, HIGHEST_RATE = 1_000, 768_000
_MOST_CHANNELS = 8
_LOUDEST = 1e12  # full scale is 1; sums of squares must fit float32


def require_extra() -> None:
    for module in ("soundfile", "soxr"):
        extras.load(module, extra="audio", needed_for="reading audio")


def read(path: Path, *, rate: int, samples: int) -> np.ndarray:
    """The start of a clip as at most `samples` finite mono samples at `rate`. Raises ValueError otherwise."""
    import soundfile
    import soxr

    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("it does not exist or is not a file")
        with soundfile.SoundFile(os.fsencode(path)) as file:
            if not LOWEST_RATE <= (own_rate := file.samplerate) <= HIGHEST_RATE:
                raise ValueError(f"its rate of {own_rate} Hz is outside {LOWEST_RATE} to {HIGHEST_RATE}")
            if file.channels > _MOST_CHANNELS:
                raise ValueError(f"it has over {_MOST_CHANNELS} channels")
            channels = file.read(math.ceil(samples * own_rate / rate), dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, OSError, TypeError) as error:  # TypeError: a name ending in .raw
        raise ValueError(getattr(error, "error_string", error)) from error
    if not channels.size or not np.abs(channels).max() < _LOUDEST:
        raise ValueError("it is empty, or its samples are far past full scale")
    mono = channels.mean(axis=1)
    return (mono if own_rate == rate else soxr.resample(mono, own_rate, rate))[:samples]
