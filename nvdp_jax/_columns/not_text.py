"""Noticing a column that was given as text but holds something else. It only ever leads to a warning."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from _dp_io import messages

_CHARACTERS_READ = 200  # of each cell, so that a huge one costs no more than the rest
_CALL = re.compile(r"\b[\w.]+\(")  # as in array([...]), np.float32(...) and R's c(...)
_WORD = re.compile(r"""[^\s,;|"'()\[\]{}]+""")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_CLIP_ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3")


def warn(cells: Sequence[Any], column: str) -> None:
    """Tells the operator if most of a text column's filled cells are vectors, numbers or paths of clips."""
    filled = [text for cell in cells if cell is not None and (text := _spelling(cell))]
    for is_kind, kind in (
        (
            _is_vector,
            "vectors or numbers, not sentences; vectors need --vector-column",
        ),
        (_is_clip, "paths of clips, which a text encoder reads as words; clips need a Wav2Vec2 encoder"),
    ):
        if 2 * sum(map(is_kind, filled)) > len(filled):
            messages.warn(f"the text column {column!r} seems to hold {kind}. Check --text-column")


def _spelling(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip()
    return reprlib.repr(cell.tolist() if hasattr(cell, "tolist") else cell)  # a long list's start


def _is_vector(text: str) -> bool:
    words = _WORD.findall(_CALL.sub(" ", text[:_CHARACTERS_READ]))
    return 2 * sum(bool(_NUMBER.fullmatch(word)) for word in words) > len(words)


def _is_clip(text: str) -> bool:
    return text.lower().endswith(_CLIP_ENDINGS)
