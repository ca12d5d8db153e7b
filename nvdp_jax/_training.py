"""From a labelled table to a `Model`."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from accounting import _checks
from nvdp_jax import _labels, _optimise, _table
from nvdp_jax._mechanism import Mechanism
from nvdp_jax._model import Model
from nvdp_jax._receiver import Receiver
from nvdp_jax.encoders._text import TextEncoder


def train(
    data: _table.Data,
    *,
    encoder: str | Path | TextEncoder,
    release_epsilon: float | None = None,
    delta: float = 1e-5,
    mechanism: str = "cap",
    text_columns: Sequence[str] | None = None,
    label_column: str = "label",
    dim: int = 8,
    slots: int | None = None,
    epochs: int | None = None,
    no_privacy: bool = False,
    insecure_seed: int | None = None,
) -> Model:
    """Trains a model whose releases are certified at `release_epsilon` for each row.

    Training itself is not private: the weights and the rows of `data` are not protected. Rows without a
    text or a label are left out, with a warning.

    Args:
        data: The path of a CSV, TSV or JSON Lines file, or rows such as `[{"text": "fine", "label": 1}]`.
        encoder: A BERT checkpoint's folder or Hugging Face id. It stays frozen.
        release_epsilon: What one release of one row may cost.
        delta: For "gaussian" and "nvib". The cap's delta is 0.
        mechanism: "cap", "gaussian" or "nvib".
        text_columns: One column, or two for pairs. By default "sentence", "text" or a GLUE pair.
        label_column: The column of classes.
        dim: The length of a released vector.
        slots: The vectors released for a row. By default 1, or 2 for "nvib".
        epochs: By default 8, or more for a small table.
        no_privacy: Trains without noise, in place of `release_epsilon`.
        insecure_seed: Makes the weights repeatable.
    """
    if bool(no_privacy) == (release_epsilon is not None):
        raise ValueError("give either --release-epsilon or, for a model with no guarantee, --no-privacy")
    if release_epsilon is not None:
        _checks.positive("the release epsilon", release_epsilon)
    noise = Mechanism.calibrate(mechanism, release_epsilon, delta=delta, slots=slots, dim=dim)
    epochs = None if epochs is None else _checks.integer("epochs", epochs)
    _checks.seed("insecure_seed", insecure_seed)

    table = _table.read(data)
    text_columns = text_columns or table.usual_text_columns()
    texts, labels = table.texts(text_columns), table.cells(label_column, option="--label-column")
    examples = [(text, label) if text and label else None for text, label in zip(texts, labels, strict=True)]
    kept = [example for example in examples if example]
    kept_labels = [label for _, label in kept]
    classes = _labels.classes_of(kept_labels, column=label_column)
    if not isinstance(encoder, TextEncoder):
        encoder = TextEncoder(encoder)
    _table.warn_of_gaps(examples, "have no usable text or no label, and are left out of training")
    _labels.warn_of_slips(kept_labels)

    layers = _useful_layers(encoder.config.num_hidden_layers)
    states = {
        row: batch.states[index, batch.mask[index]].astype(np.float16)  # these take most of the memory
        for batch in encoder.encode([text for text, _ in kept], layers)
        for index, row in enumerate(batch.rows)
    }
    class_index = {label: index for index, label in enumerate(classes)}
    sender, head = _optimise.fit(
        [states[row] for row in range(len(kept))],
        np.array([class_index[label] for label in kept_labels]),
        mechanism=noise,
        classes=len(classes),
        epochs=epochs,
        insecure_seed=insecure_seed,
    )
    # The id is random even in a seeded run, where other data would give other weights.
    receiver = Receiver(
        model_id=secrets.token_hex(16), labels=classes, _row_shape=(noise.slots, noise.dim), _variables=head
    )
    return Model(
        receiver=receiver,
        text_columns=tuple(text_columns),
        label_column=label_column,
        _encoder=encoder,
        _layers=layers,
        _mechanism=noise,
        _variables=sender,
        _seeded=insecure_seed is not None,
    )


def _useful_layers(depth: int) -> tuple[int, ...]:
    """The two layers before the last, which is shaped by its pretraining task and transfers less well."""
    return (depth - 2, depth - 1) if depth > 2 else (depth,)
