"""From a table's text or audio columns to an encoder's items, with the operator's warnings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _dp_io import messages
from _dp_io.tables import reading
from nvdp_jax._columns import not_text
from nvdp_jax.encoders._encoder import Encoder
from nvdp_jax.encoders._inputs import Item

Items = Sequence[Item | None]

USUAL_TEXT = (  # GLUE's, and "text"
    ("question", "sentence"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("#1 String", "#2 String"),
    ("sentence",),
    ("text",),
)
USUAL_AUDIO = (("audio",), ("path",), ("file",))


class States(NamedTuple):
    """One row's states, kept for training on a frozen encoder."""

    values: np.ndarray  # [T, H] in float16, since they take most of the memory
    second: np.ndarray  # [T]; True on a pair's second text


def given(text_columns: Sequence[str] | None, audio_column: str | None) -> Sequence[str]:
    """The input columns that the user named, if any."""
    return text_columns or (() if audio_column is None else [audio_column])


def columns(
    table: reading.Table, encoder: Encoder, text_columns: Sequence[str] | None, audio_column: str | None
) -> Sequence[str]:
    """The input columns for training: those given, or else the usual ones."""
    _check_kind(encoder, text_columns, audio_column)
    if names := given(text_columns, audio_column):
        return names
    if encoder.audio:
        return table.first_of(USUAL_AUDIO, "'audio', 'path' or 'file'", option="--audio-column")
    return table.first_of(USUAL_TEXT, "'sentence' or 'text'", option="--text-column")


def for_model(
    encoder: Encoder, text_columns: Sequence[str] | None, audio_column: str | None, trained: Sequence[str]
) -> Sequence[str]:
    """The input columns for a trained model: those given, or else those that it was trained on."""
    _check_kind(encoder, text_columns, audio_column)
    names = given(text_columns, audio_column) or trained
    if len(names) != len(trained):
        raise ValueError(f"the model was trained on the columns {list(trained)}; give as many")
    return names


def _check_kind(encoder: Encoder, text_columns: Sequence[str] | None, audio_column: str | None) -> None:
    if encoder.audio and text_columns:
        raise ValueError("this encoder reads audio; name its input with --audio-column alone")
    if not encoder.audio and audio_column is not None:
        raise ValueError("this encoder reads text; name its input with --text-column alone")


def prepare(table: reading.Table, encoder: Encoder, names: Sequence[str]) -> list[Item | None]:
    """Each row's item; None if it is unusable. A clip's path is relative to the table's folder."""
    if encoder.audio:
        paths = table.paths(names[0], option="--audio-column")
        cells = [None if path is None else (str(table.folder / path),) for path in paths]
        return [encoder.prepare(row) if row else None for row in messages.progress(cells, "Reading clips")]
    texts = table.texts(names)
    for name in names:
        not_text.warn(table.values(name, option="--text-column"), name)
    return [encoder.prepare(row) if row else None for row in texts]


def noun(encoder: Encoder) -> str:
    return "clip" if encoder.audio else "text"


def warn_of_cuts(items: Items, encoder: Encoder) -> None:
    unit = "frames" if encoder.audio else "tokens"
    cut = [item is not None and item.cut for item in items]
    reading.warn_of_rows(cut, f"were cut to {encoder.max_tokens} {unit}")


def warn_of_copies(items: Items, *, verb: str = "released") -> None:
    first: dict[bytes, int] = {}
    reading.warn_of_rows(
        [item is not None and first.setdefault(item.key, row) != row for row, item in enumerate(items)],
        f"are exact copies of an earlier row. The guarantee is per row, so content {verb} n times costs "
        "up to n times epsilon",
    )


def states(encoder: Encoder, items: Sequence[Item], layers: tuple[int, ...]) -> list[States]:
    """Every item's states, for training that is not private. Raises ValueError if some are not finite."""
    found = {
        row: States(batch.states[index, keep].astype(np.float16), batch.second[index, keep])
        for batch in encoder.encode(items, layers)
        for index, (row, keep) in enumerate(zip(batch.rows, batch.mask, strict=False))
    }
    if not all(len(row.values) for row in found.values()):
        raise ValueError("cannot train on states that are not finite; check the encoder's checkpoint")
    return [found[row] for row in range(len(items))]
