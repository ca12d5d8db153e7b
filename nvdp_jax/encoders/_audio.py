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


def read(path: Path, *, rate: int, samples: int) -> np.ndarray | None:
    """The start of a clip as at most `samples` finite mono samples at `rate`, or None if it is unusable."""
    import soundfile
    import soxr

    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return None
        with soundfile.SoundFile(os.fsencode(path)) as file:
            own_rate = file.samplerate
            if not LOWEST_RATE <= own_rate <= HIGHEST_RATE or file.channels > _MOST_CHANNELS:
                return None
            channels = file.read(math.ceil(samples * own_rate / rate), dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, OSError, TypeError, ValueError):  # TypeError: a name ending in .raw
        return None
    if not channels.size or not np.abs(channels).max() < _LOUDEST:
        return None
    mono = channels.mean(axis=1)
    return (mono if own_rate == rate else soxr.resample(mono, own_rate, rate))[:samples]
