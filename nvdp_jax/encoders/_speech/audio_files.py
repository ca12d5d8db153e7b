"""Decoding an audio file, which may be damaged, huge or not audio at all."""

import io
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from _dp_io import extras

# Beyond these a header is damaged, and trusting it would take too much time or memory.
LOWEST_RATE, HIGHEST_RATE = 1_000, 768_000
_MOST_CHANNELS = 8
_LOUDEST = 1e12  # full scale is 1; sums of squares must fit float32
_WAV_HEADER_BYTES, _MOST_SAMPLE_BYTES = 2**16, 8
# Channels cancel if the power of their sum is below this share of what unrelated channels would give.
_CANCELLED = 0.1


class Sound(NamedTuple):
    mono: np.ndarray
    channels_cancel: bool  # as when one is wired in reverse, so that their mean is nearly silent


def require_extra() -> None:
    for module in ("soundfile", "soxr"):
        extras.load(module, extra="audio", needed_for="reading audio")


def read(path: Path, *, rate: int, samples: int) -> Sound:
    """The start of a clip as at most `samples` finite mono samples at `rate`. Raises ValueError otherwise."""
    import soundfile
    import soxr

    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ValueError("it does not exist or is not a file")
        # Windows takes bytes for a name in the local code page. Elsewhere, only bytes can spell every name.
        name = str(path) if sys.platform == "win32" else os.fsencode(path)
        channels, own_rate = _decode(name, rate, samples)
        if not channels.size and (mended := _unfinished_wav(path, own_rate * samples // rate + 1)):
            channels, own_rate = _decode(mended, rate, samples)
    except (soundfile.SoundFileError, OSError, TypeError) as error:  # TypeError: a name ending in .raw
        raise ValueError(getattr(error, "error_string", error)) from error
    if not channels.size or not np.abs(channels).max() < _LOUDEST:
        raise ValueError("it is empty, or its samples are far past full scale")
    mono = channels.mean(axis=1)
    cancels = channels.sum(axis=1).var(dtype=float) < _CANCELLED * channels.var(axis=0, dtype=float).sum()
    return Sound((mono if own_rate == rate else soxr.resample(mono, own_rate, rate))[:samples], bool(cancels))


def _decode(source: str | bytes | io.BytesIO, rate: int, samples: int) -> tuple[np.ndarray, int]:
    """The first `samples / rate` seconds as [T, channels], and the file's own sampling rate."""
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Stops soundfile seeking after a read, which fails in a FLAC file of unstated length."""
            return False

    with Stream(source) as file:
        if not LOWEST_RATE <= (own_rate := file.samplerate) <= HIGHEST_RATE:
            raise ValueError(f"its rate of {own_rate} Hz is outside {LOWEST_RATE} to {HIGHEST_RATE}")
        if file.channels > _MOST_CHANNELS:
            raise ValueError(f"it has over {_MOST_CHANNELS} channels")
        frames = min(math.ceil(samples * own_rate / rate), file.frames)
        return file.read(frames, dtype="float32", always_2d=True), own_rate


def _unfinished_wav(path: Path, frames: int) -> io.BytesIO | None:
    """The start of a WAV file whose writer, such as a pipe, never went back to fill in the length.

    libsndfile reads such a file to its end only if the RIFF size field is 8, as in its own unfinished files.
    """
    with path.open("rb") as file:
        if file.read(8)[:4] != b"RIFF":
            return None
        start = file.read(_WAV_HEADER_BYTES + frames * _MOST_CHANNELS * _MOST_SAMPLE_BYTES)
    return io.BytesIO(b"RIFF" + (8).to_bytes(4, "little") + start)
