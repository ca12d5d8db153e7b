"""The owner's model: texts or clips in, releases out."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _dp_io import checks, files, formats, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_io.tables import reading
from accounting._shared import LedgerOptions, costs
from nvdp_jax import _stored
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._columns.id_columns import IdOptions
from nvdp_jax._model import evaluation
from nvdp_jax._model.certified_sender import PooledSender
from nvdp_jax._model.evaluation import Evaluation
from nvdp_jax._model.receiver import FOLDER, NO_HEAD, Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._privacy.randomised_response import LabelNoise
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_sender import PaperSender
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder

_SENDER = "sender.safetensors"
_ENCODER = "encoder"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """An encoder with a trained sender and receiver. Get one from `train` or `Model.load`.

    The weights are private only if `train` had a `train_epsilon`. `data` is the path of a CSV, TSV or JSON
    Lines file, or rows such as `[{"text": "a fine film"}]`. Columns default to those of training, and
    `quoting` is as in `train`. Warnings and progress go to standard error.

    Attributes:
        model_id: The random, public name that ties releases to receivers.
        label_column: The label column of the training data; None for a task-agnostic model.
    """

    model_id: str
    label_column: str | None
    _columns: tuple[str, ...]
    _receiver: Receiver | None
    _encoder: Encoder
    _layers: tuple[int, ...]
    _sender: PooledSender | PaperSender
    _seeded: bool = False

    @property
    def receiver(self) -> Receiver:
        """The half that predicts from releases. A task-agnostic model has none, and raises ValueError."""
        if self._receiver is None:
            raise ValueError(NO_HEAD)
        return self._receiver

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The text columns of the training data; empty for audio."""
        return () if self._encoder.audio else self._columns

    @property
    def audio_column(self) -> str | None:
        return self._columns[0] if self._encoder.audio else None

    @property
    def privacy(self) -> PrivacyRecord:
        """The guarantee of one release, with that of private training as its `training`.

        A model fresh from a seeded `train` reports none.
        """
        return self._sender.record(seeded=self._seeded)

    def release(
        self,
        data: reading.Data,
        *,
        text_columns: Sequence[str] | None = None,
        audio_column: str | None = None,
        quoting: str | None = None,
        label_epsilon: float | None = None,
        label_column: str | None = None,
        group_by: str | None = None,
        max_rows: int | None = None,
        ledger: str | Path | None = None,
        budget: float | None = None,
        budget_delta: float | None = None,
        id_column: str | None = None,
        skip_spent: bool = False,
        copies: str | None = None,
        no_privacy: bool = False,
        insecure_seed: int | None = None,
    ) -> Release:
        """One noisy row for each row of `data`, in order, with local DP between any two values of a row.

        A row whose text or clip is empty, missing or unreadable releases a fixed point under the same noise.
        So does one whose encoder states are not finite.
        `label_epsilon` adds each row's label by randomised response, and adds to the release's epsilon.
        `no_privacy` leaves out the noise and `insecure_seed` makes it repeatable; both void the guarantee.
        A published model releases only with `no_privacy`, and keeps its noise.

        `group_by` names the column of people. The model's epsilon and `label_epsilon` are then per person,
        and are split over each person's first `max_rows` rows (1 by default).

        `ledger` and the options after it are those of `nvdp release`. A release that would overspend raises
        ValueError before the slow work. The charge is made before this returns, whether or not you save.
        """
        checks.seed("insecure_seed", insecure_seed)
        ledger_options = LedgerOptions(
            ledger=ledger, budget=budget, budget_delta=budget_delta, skip_spent=skip_spent, copies=copies
        )
        id_options = IdOptions(ledger_options, id_column=id_column, group_by=group_by, max_rows=max_rows)
        sender, rows = self._sender, id_options.max_rows or 1
        if not no_privacy and not sender.record().private:
            raise ValueError(
                "this model has no privacy guarantee; train one with --release-epsilon, "
                "or pass --no-privacy to release without one"
            )
        ledger_options.require_guarantee(not no_privacy and insecure_seed is None)
        if group_by is not None:
            if not isinstance(sender, PooledSender):
                raise ValueError("a published model has no epsilon to split; leave out --group-by")
            sender = sender.per_person(rows)
        table = reading.read(data, quoting=quoting)
        columns = input_columns.columns(
            table, self._encoder, text_columns, audio_column, trained=self._columns
        )
        noise, true = self._labels(table, label_epsilon, label_column, rows)
        cost = noise.cost(rows) if noise else costs.Cost()
        if ledger is not None and isinstance(sender, PooledSender):
            cost = cost.plus(sender.network.mechanism.cost())
        admission = id_options.admit(
            table,
            columns,
            labels=(label_column or self.label_column),
            audio=self._encoder.audio,
            cost=cost,
            delta=sender.record().delta,
        )

        items = _only(admission.admitted, self._items(table, columns))
        input_columns.warn_of_copies(items)
        encoded: Any = sender.encode(self._encoder, items, self._layers)
        sample, privacy = sender.draw(encoded, no_privacy=no_privacy, insecure_seed=insecure_seed)
        labels = None
        if noise:
            seed = None if insecure_seed is None else insecure_seed + 1
            labels = noise.draw(_only(admission.admitted, true), insecure_seed=seed)
            privacy = noise.added_to(privacy, rows)
        privacy = admission.charge(privacy)
        return Release(
            sample=sample, privacy=privacy, model_id=self.model_id, labels=labels, _label_noise=noise
        )

    def _labels(
        self, table: reading.Table, epsilon: float | None, column: str | None, rows: int
    ) -> tuple[LabelNoise | None, list[Any]]:
        """The noise of each of `rows` labels that share `epsilon`, and the table's true labels."""
        if epsilon is None:
            if column is not None:
                raise ValueError("--label-column needs --label-epsilon; without it no labels are released")
            return None, []
        if self._receiver is None or self.label_column is None:
            raise ValueError("--label-epsilon needs a model's label set, and this model is task-agnostic")
        each = costs.share(checks.positive("the label epsilon", epsilon), rows)
        noise, fate = LabelNoise(self._receiver._task, each), "get a random one"
        return noise, label_columns.known(
            table, column or self.label_column, noise.task, missing=fate, unknown=fate, needed=False
        )

    def evaluate(
        self,
        data: reading.Data,
        *,
        text_columns: Sequence[str] | None = None,
        audio_column: str | None = None,
        quoting: str | None = None,
        label_column: str | None = None,
        receiver: Receiver | None = None,
        draws: int = 20,
        no_privacy: bool = False,
        insecure_seed: int | None = None,
    ) -> Evaluation:
        """Scores `draws` releases of the labelled rows of `data`, none of which is kept.

        `receiver` is one from `fit`, to score in place of the model's own. If it had labels of its own,
        their column is the default.
        """
        checks.seed("insecure_seed", insecure_seed)
        draws = checks.integer("draws", draws)
        if no_privacy and isinstance(self._sender, PaperSender) and self._sender.network.paper.noisy:
            raise ValueError("a published model's noise is part of it; evaluate it without --no-privacy")
        reader = receiver or self.receiver
        reader._require_model(self.model_id)
        table, task = reading.read(data, quoting=quoting), reader._task
        columns = input_columns.columns(
            table, self._encoder, text_columns, audio_column, trained=self._columns
        )
        column = (
            label_column or reader._label_column or self.label_column or label_columns.usual_column(table)
        )
        labels = label_columns.known(table, column, task, missing="are not scored", unknown="count as wrong")
        items = self._items(table, columns)
        truth = [label for label in labels if label is not None]
        scored = [item for item, label in zip(items, labels, strict=True) if label is not None]
        encoded: Any = self._sender.encode(self._encoder, scored, self._layers)
        alone, whole = [], []
        for draw in messages.progress(range(draws), "Scoring"):
            seed = None if insecure_seed is None else insecure_seed + draw
            theirs, *own = self._sender.outputs(encoded, reader, no_privacy=no_privacy, insecure_seed=seed)
            alone.append(task.metrics(truth, theirs))
            whole.append(task.metrics(truth, own[0]) if own and receiver is None else alone[-1])
        empirical = self._sender.measure(encoded) if len(truth) > 1 and not no_privacy else None
        certified = self._sender.record(no_privacy=no_privacy, seeded=insecure_seed is not None)
        return evaluation.summarise(whole, alone, len(truth), certified, empirical)

    def save(self, folder: str | Path) -> None:
        """Writes a new folder that holds everything, the encoder included."""
        settings = {
            "format_version": _FORMAT_VERSION,
            "model_id": self.model_id,
            "text_columns": self.text_columns,
            "audio_column": self.audio_column,
            "label_column": self.label_column,
            "encoder_layers": self._layers,
            "max_tokens": self._encoder.max_tokens,
            **self._sender.to_dict(),
        }
        with files.staged(Path(folder)) as draft:
            draft.mkdir()
            files.write_json(draft / _stored.MODEL_SETTINGS, settings)
            _stored.write_variables(draft / _SENDER, self._sender.variables)
            self._encoder.write(draft / _ENCODER)
            if self._receiver:
                self._receiver.save(draft / FOLDER)
            self.privacy.write(draft)

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        """Reads a model's folder. One that is damaged or too new raises ValueError or OSError."""
        folder = Path(folder)
        if not folder.is_dir():
            raise FileNotFoundError(f"model {folder} does not exist or is not a folder")
        if not (path := folder / _stored.MODEL_SETTINGS).is_file():
            raise FileNotFoundError(
                f"{folder} has no {path.name}; give the whole folder that `nvdp train` wrote"
            )
        stored = files.read_json(path)
        formats.check_version(stored.get("format_version"), _FORMAT_VERSION, source=path)
        with formats.parsing(path):
            model_id, published = (
                _stored.text(stored, "model_id"),
                stored["mechanism"]["name"] in paper_networks.NAMES,
            )
            label_column = None if stored["label_column"] is None else _stored.text(stored, "label_column")
            columns = _stored.texts(stored, "text_columns") or (_stored.text(stored, "audio_column"),)
            layers = tuple(checks.integer("a layer", layer, least=0) for layer in stored["encoder_layers"])
            max_tokens = (
                checks.integer("max_tokens", stored["max_tokens"]) if "max_tokens" in stored else None
            )
        for part in (_ENCODER, FOLDER)[: 1 if label_column is None else 2]:
            if not (folder / part).is_dir():  # or the encoder's path would be taken for a Hub id
                raise FileNotFoundError(f"{folder} has no {part} folder")
        receiver = None if label_column is None else Receiver.load(folder)
        encoder = _load.load(folder / _ENCODER, max_tokens=max_tokens, trained=True)
        with formats.parsing(path):
            if max(layers) > encoder.depth:
                raise ValueError(f"the encoder has no layer {max(layers)}")
            if receiver and receiver.model_id != model_id:
                raise ValueError(f"its model id is not that of {folder / FOLDER}")
        return cls(
            model_id=model_id,
            label_column=label_column,
            _columns=columns,
            _receiver=receiver,
            _encoder=encoder,
            _layers=layers,
            _sender=(PaperSender if published else PooledSender).read(
                stored, path, folder / _SENDER, encoder
            ),
        )

    def _items(self, table: reading.Table, columns: Sequence[str]) -> input_columns.Items:
        items = input_columns.prepare(table, self._encoder, columns)
        noun = input_columns.noun(self._encoder)
        reading.warn_of_gaps(items, f"have no usable {noun}, and each releases a noised fixed point")
        input_columns.warn_of_cuts(items, self._encoder)
        return items


def _only(kept: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value if keep else None for keep, value in zip(kept, values, strict=True)]
