"""Reading the table that a model is trained on."""

from pathlib import Path

from _dp_io.tables import reading
from nvdp_jax._columns import bare_data, input_columns, label_columns
from nvdp_jax._columns.input_columns import Named
from nvdp_jax._columns.label_columns import Column
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder


def read(
    data: bare_data.Data,
    encoder: str | Path | Encoder | None,
    *,
    named: Named,
    label_column: Column | None,
    task_agnostic: bool,
    quoting: str | None = None,
    labels: bare_data.Labels = None,
) -> reading.Table:
    """Its header is the line that names the label column or, without a task, the input columns."""
    bare = bare_data.is_bare(data)
    if (bare or bare_data.is_array_file(data)) and labels is None and not task_agnostic:
        raise ValueError(
            "an array or a list of texts has no labels; give a table with a label column, "
            "--task-agnostic, or in Python labels="
        )
    if bare or labels is not None:
        usual = _usual(encoder)
        pairs = bare and usual is input_columns.USUAL_TEXT and bare_data.holds_pairs(data)
        names = named.columns or (input_columns.USUAL_PAIR if pairs else usual[-1])
        return bare_data.table(data, names, labels, label_column, quoting=quoting)
    if task_agnostic:
        return reading.read(
            data, quoting=quoting, columns=[named.columns] if named.columns else _usual(encoder)
        )
    return reading.read(data, quoting=quoting, columns=label_columns.choices(label_column))


def _usual(encoder: str | Path | Encoder | None) -> reading.Choices:
    if encoder is None:
        return input_columns.USUAL_VECTORS
    audio = encoder.audio if isinstance(encoder, Encoder) else _load.identify(encoder)[0].audio
    return input_columns.USUAL_AUDIO if audio else input_columns.USUAL_TEXT
