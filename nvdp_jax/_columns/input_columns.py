"""From a table's columns of texts, clips or vectors to an encoder's items, with the operator's warnings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _dp_io import messages
from _dp_io.tables import reading
from nvdp_jax._columns import not_text
from nvdp_jax.encoders._encoder import Encoder
from nvdp_jax.encoders._inputs import Item
from nvdp_jax.encoders._vectors import AnyEncoder, GivenVectors

Items = Sequence[Item | None]

USUAL_PAIR = ("sentence1", "sentence2")
USUAL_TEXT = (  # GLUE's, and "text"
    ("question", "sentence"),
    USUAL_PAIR,
    ("question1", "question2"),
    ("#1 String", "#2 String"),
    ("sentence",),
    ("text",),
)
USUAL_AUDIO = (("audio",), ("path",), ("file",))
USUAL_VECTORS = (("embedding",), ("embeddings",), ("vector",))
_WRONG_KIND = {
    "text": "this encoder reads text; name its input with --text-column alone",
    "clip": "this encoder reads audio; name its input with --audio-column alone",
    "vector": "this model reads vectors; name its input with --vector-column alone",
}


class States(NamedTuple):
    """One row's states, kept for training on a frozen encoder."""

    values: np.ndarray  # [T, H]; an encoder's are in float16, since they take most of the memory
    second: np.ndarray  # [T]; True on a pair's second text


class Named(NamedTuple):
    """The input columns that the user named, if any."""

    text_columns: Sequence[str] | None = None
    audio_column: str | None = None
    vector_column: str | None = None

    @property
    def columns(self) -> Sequence[str]:
        return self.text_columns or [name for name in self[1:] if isinstance(name, str)][:1]

    def require_kind(self, encoder: AnyEncoder) -> None:
        given = {"text": self.text_columns or None, "clip": self.audio_column, "vector": self.vector_column}
        if any(value is not None and kind != noun(encoder) for kind, value in given.items()):
            raise ValueError(_WRONG_KIND[noun(encoder)])


def columns(table: reading.Table, encoder: Encoder, named: Named) -> Sequence[str]:
    """The input columns for training: those given, or else the usual ones."""
    named.require_kind(encoder)
    if named.columns:
        return named.columns
    if encoder.audio:
        return table.first_of(USUAL_AUDIO, "'audio', 'path' or 'file'", option="--audio-column")
    return table.first_of(USUAL_TEXT, "'sentence' or 'text'", option="--text-column")


def vector_column(table: reading.Table, named: Named) -> str:
    """The input column for training without an encoder."""
    if named.vector_column is not None:
        return named.vector_column
    option = "--vector-column, give --encoder for texts or clips"
    return table.first_of(USUAL_VECTORS, "'vector' or 'embedding'", option=option)[0]


def for_model(encoder: AnyEncoder, named: Named, trained: Sequence[str]) -> Sequence[str]:
    """The input columns for a trained model: those given, or else those that it was trained on."""
    named.require_kind(encoder)
    names = named.columns or trained
    if len(names) != len(trained):
        raise ValueError(f"the model was trained on the columns {list(trained)}; give as many")
    return names


def prepare(table: reading.Table, encoder: AnyEncoder, names: Sequence[str]) -> list[Item | None]:
    """Each row's item; None if it is unusable. A clip's path is relative to the table's folder."""
    if isinstance(encoder, GivenVectors):
        return encoder.items(table.vectors(names[0]), f"column {names[0]!r} of {table.name}")
    if encoder.audio:
        paths = table.paths(names[0], option="--audio-column")
        cells = [None if path is None else (str(table.folder / path),) for path in paths]
        return [encoder.prepare(row) if row else None for row in messages.progress(cells, "Reading clips")]
    texts = table.texts(names)
    for name in names:
        not_text.warn(table.values(name, option="--text-column"), name)
    return [encoder.prepare(row) if row else None for row in texts]


def noun(encoder: AnyEncoder) -> str:
    if isinstance(encoder, GivenVectors):
        return "vector"
    return "clip" if encoder.audio else "text"


def warn_of_cuts(items: Items, encoder: AnyEncoder) -> None:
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


def states(encoder: AnyEncoder, items: Sequence[Item], layers: tuple[int, ...]) -> list[States]:
    """Every item's states, for training that is not private. Raises ValueError if some are not finite."""
    dtype = np.float32 if isinstance(encoder, GivenVectors) else np.float16  # a user's may have any scale
    found = {
        row: States(batch.states[index, keep].astype(dtype), batch.second[index, keep])
        for batch in encoder.encode(items, layers)
        for index, (row, keep) in enumerate(zip(batch.rows, batch.mask, strict=False))
    }
    if not all(len(row.values) for row in found.values()):
        raise ValueError("cannot train on states that are not finite; check the encoder's checkpoint")
    return [found[row] for row in range(len(items))]
