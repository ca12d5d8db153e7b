"""Reading the table that a model is trained on."""

from collections.abc import Sequence
from pathlib import Path

from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder


def read(
    data: reading.Data,
    encoder: str | Path | Encoder,
    *,
    quoting: str | None,
    text_columns: Sequence[str] | None,
    audio_column: str | None,
    label_column: str | None,
    task_agnostic: bool,
) -> reading.Table:
    """Its header is the line that names the label column or, without a task, the input columns."""
    if not task_agnostic:
        columns = label_columns.choices(label_column or None)
    elif named := input_columns.given(text_columns, audio_column):
        columns = [named]
    else:
        audio = encoder.audio if isinstance(encoder, Encoder) else _load.identify(encoder)[0].audio
        columns = input_columns.USUAL_AUDIO if audio else input_columns.USUAL_TEXT
    return reading.read(data, quoting=quoting, columns=columns)
