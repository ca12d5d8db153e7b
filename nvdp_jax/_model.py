"""The owner's model: texts in, releases out."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import files, terminal
from _dp_io.privacy import PrivacyRecord
from accounting import _checks
from nvdp_jax import _receiver, _stored, _table
from nvdp_jax._bounds import Bounds
from nvdp_jax._empirical import Empirical, measure
from nvdp_jax._mechanism import Mechanism
from nvdp_jax._network import Packed, Sender, sender_shapes
from nvdp_jax._posterior import Posterior, clip_posterior
from nvdp_jax._receiver import Receiver
from nvdp_jax._release_file import Release
from nvdp_jax.encoders._text import TextEncoder

_SETTINGS = "nvdp.json"
_SENDER = "sender.safetensors"
_ENCODER = "encoder"
_FORMAT_VERSION = 1
_PAPERS_ORDER = 1.1

Texts = Sequence[tuple[str, ...] | None]


class Evaluation(NamedTuple):
    """What `Model.evaluate` found. These figures come from the raw rows, and no guarantee covers them.

    Attributes:
        metric: "accuracy".
        score: The receiver's mean score over the noise draws, as a fraction.
        score_std: The standard deviation of one release's score; None for a single draw.
        records: How many rows were scored.
        certified: The guarantee of one release, which holds for every input.
        empirical: Divergences between the rows measured. None for the cap, without noise, or for one row.
    """

    metric: str
    score: float
    score_std: float | None
    records: int
    certified: PrivacyRecord
    empirical: Empirical | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A frozen encoder with a trained sender and receiver. Get one from `train` or `Model.load`.

    The weights are not private. `data` is the path of a CSV, TSV or JSON Lines file, or rows such as
    `[{"text": "a fine film"}]`. Warnings and progress go to standard error.

    Attributes:
        receiver: The half that classifies releases.
        text_columns: The text columns of the training data, which later calls default to.
        label_column: The same for the label.
    """

    receiver: Receiver
    text_columns: tuple[str, ...]
    label_column: str
    _encoder: TextEncoder
    _layers: tuple[int, ...]
    _mechanism: Mechanism
    _variables: Any = dataclasses.field(repr=False)
    _seeded: bool = False

    @property
    def privacy(self) -> PrivacyRecord:
        """The guarantee of one release. A model fresh from a seeded `train` reports none."""
        return self._mechanism.record(seeded=self._seeded)

    def release(
        self,
        data: _table.Data,
        *,
        text_columns: Sequence[str] | None = None,
        no_privacy: bool = False,
        insecure_seed: int | None = None,
    ) -> Release:
        """One noisy row for each row of `data`, in order, with local DP between any two values of a row.

        A row whose text is empty, missing or unreadable releases a fixed point under the same noise.
        `no_privacy` leaves out the noise and `insecure_seed` makes it repeatable; both void the guarantee.
        """
        _checks.seed("insecure_seed", insecure_seed)
        if not no_privacy and not self._mechanism.record().private:
            raise ValueError(
                "this model has no privacy guarantee; train one with --release-epsilon, "
                "or pass --no-privacy to release without one"
            )
        texts = self._texts(_table.read(data), text_columns)
        usable = [text for text in texts if text is not None]
        if copies := len(usable) - len(set(usable)):
            terminal.warn(
                f"{copies} of {len(texts)} rows are exact copies of an earlier row. The guarantee is per "
                "row, so a text released n times costs up to n times epsilon"
            )
        return self._draw(self._posterior(texts), no_privacy, insecure_seed)

    def evaluate(
        self,
        data: _table.Data,
        *,
        text_columns: Sequence[str] | None = None,
        label_column: str | None = None,
        draws: int = 20,
        no_privacy: bool = False,
        insecure_seed: int | None = None,
    ) -> Evaluation:
        """Scores the receiver on `draws` releases of the labelled rows of `data`. None of them is kept."""
        _checks.seed("insecure_seed", insecure_seed)
        draws = _checks.integer("draws", draws)
        table = _table.read(data)
        labels = self._labels(table, self.label_column if label_column is None else label_column)
        texts = self._texts(table, text_columns)
        scored = [row for row, label in enumerate(labels) if label is not None]
        posterior = self._posterior([texts[row] for row in scored])
        scores = []
        for draw in terminal.progress(range(draws), "Scoring"):
            release = self._draw(
                posterior, no_privacy, None if insecure_seed is None else insecure_seed + draw
            )
            predictions = zip(scored, self.receiver.predict(release), strict=True)
            scores.append(np.mean([labels[row] == prediction for row, prediction in predictions]))
        empirical, limits = None, self._mechanism.limits
        if isinstance(limits, Bounds) and not no_privacy and len(scored) > 1:
            for clipped in terminal.progress([clip_posterior(posterior, limits)], "Comparing all pairs"):
                empirical = measure(clipped, order=_PAPERS_ORDER, delta=self._mechanism.delta)
        spread = float(np.std(scores, ddof=1)) if draws > 1 else None
        return Evaluation("accuracy", float(np.mean(scores)), spread, len(scored), release.privacy, empirical)

    def save(self, folder: str | Path) -> None:
        """Writes a new folder that holds everything, the encoder included."""
        settings = {
            "format_version": _FORMAT_VERSION,
            "model_id": self.receiver.model_id,
            "text_columns": self.text_columns,
            "label_column": self.label_column,
            "encoder_layers": self._layers,
            "mechanism": self._mechanism.to_dict(),
        }
        with files.staged(Path(folder)) as draft:
            draft.mkdir()
            files.write_json(draft / _SETTINGS, settings)
            _stored.write_variables(draft / _SENDER, self._variables)
            self._encoder.write(draft / _ENCODER)
            self.receiver.save(draft / _receiver.FOLDER)
            self.privacy.write(draft)

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        """Reads a model's folder. One that is damaged or too new raises ValueError or OSError."""
        folder = Path(folder)
        if not folder.is_dir():
            raise FileNotFoundError(f"model {folder} does not exist or is not a folder")
        if not (path := folder / _SETTINGS).is_file():
            raise FileNotFoundError(
                f"{folder} has no {_SETTINGS}; give the whole folder that `nvdp train` wrote"
            )
        stored = files.read_json(path)
        _stored.check_version(stored.get("format_version"), _FORMAT_VERSION, source=path)
        for part in (_ENCODER, _receiver.FOLDER):  # or the encoder's path would be taken for a Hub id
            if not (folder / part).is_dir():
                raise FileNotFoundError(f"{folder} has no {part} folder")
        receiver, encoder = Receiver.load(folder), TextEncoder(folder / _ENCODER)
        with _stored.parsing(path):
            mechanism = Mechanism.from_dict(stored["mechanism"])
            columns, label_column = (
                _stored.texts(stored, "text_columns"),
                _stored.text(stored, "label_column"),
            )
            layers = tuple(_checks.integer("a layer", layer, least=0) for layer in stored["encoder_layers"])
            if max(layers) > encoder.config.num_hidden_layers:
                raise ValueError(f"the encoder has no layer {max(layers)}")
            if stored["model_id"] != receiver.model_id:
                raise ValueError(f"its model id is not that of {folder / _receiver.FOLDER}")
            like = sender_shapes(mechanism, width=encoder.width)
        return cls(
            receiver=receiver,
            text_columns=columns,
            label_column=label_column,
            _encoder=encoder,
            _layers=layers,
            _mechanism=mechanism,
            _variables=_stored.read_variables(folder / _SENDER, like),
        )

    def _texts(self, table: _table.Table, columns: Sequence[str] | None) -> Texts:
        texts = table.texts(columns := columns or self.text_columns)
        if len(columns) != len(self.text_columns):
            raise ValueError(f"the model was trained on the columns {list(self.text_columns)}; give as many")
        _table.warn_of_gaps(texts, "have no usable text, and each releases a noised fixed point")
        return texts

    def _labels(self, table: _table.Table, column: str) -> list[str | None]:
        labels, known = table.cells(column, option="--label-column"), set(self.receiver.labels)
        if known.isdisjoint(labels):
            raise ValueError(f"column {column!r} of {table.name} holds none of the labels {sorted(known)}")
        _table.warn_of_gaps(labels, "have no label, and are not scored")
        if unknown := [label for label in labels if label is not None and label not in known]:
            terminal.warn(
                f"{len(unknown)} of {len(labels)} rows have a label that training never saw, "
                f"such as {unknown[0]!r}, and count as wrong"
            )
        return labels

    def _posterior(self, texts: Texts) -> Posterior:
        """Rows without a text stay at the fixed point, which is all zeros before clipping."""
        mechanism = self._mechanism
        shape = (len(texts), mechanism.slots, mechanism.dim)
        mean, log_std = np.zeros((2, *shape), np.float32)
        fields: Any = (mean, log_std, np.zeros(shape[:2], np.float32) if mechanism.weighted else None)
        for batch in self._encoder.encode(texts, self._layers):
            found = _send(Sender(mechanism), self._variables, batch.states, batch.mask)
            for field, values in zip(fields, found, strict=True):
                if field is not None:
                    field[batch.rows] = np.asarray(values)[: len(batch.rows)]
        return Posterior(*fields)

    def _draw(self, posterior: Posterior, no_privacy: bool, insecure_seed: int | None) -> Release:
        sample, privacy = self._mechanism.draw(posterior, no_privacy=no_privacy, insecure_seed=insecure_seed)
        return Release(sample=sample, privacy=privacy, model_id=self.receiver.model_id)


@functools.partial(jax.jit, static_argnums=0)
def _send(sender: Sender, variables: Any, states: np.ndarray, mask: np.ndarray) -> Any:
    owner = jnp.where(mask, jnp.arange(len(mask))[:, None], -1)
    return sender.apply(variables, Packed(states.reshape(mask.size, -1), owner.ravel()), len(mask))
