"""The owner's model: texts or clips in, releases out."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _dp_io import checks, files, formats, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_io.tables import reading
from _dp_nn import tensor_map
from accounting._shared import LedgerOptions, costs
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._columns.id_columns import IdOptions
from nvdp_jax._model import evaluation, stored_settings
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._model.evaluation import Evaluation
from nvdp_jax._model.receiver import FOLDER, NO_HEAD, Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._privacy.randomised_response import LabelNoise
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_sender import PaperSender
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder

Sender = CertifiedSender | PaperSender

_SENDER = "sender.safetensors"
_ENCODER = "encoder"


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
    _sender: Sender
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

        A model that a seeded `train` has just returned reports none.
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

        A row whose text or clip is empty, missing or unreadable releases a placeholder under the same noise.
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
            sender = sender.per_person(rows)
        columns = input_columns.for_model(self._encoder, text_columns, audio_column, self._columns)
        table = reading.read(data, quoting=quoting, columns=[columns])
        noise, true = self._labels(table, label_epsilon, label_column, rows)
        cost = noise.cost(rows) if noise else costs.Cost()
        if ledger is not None:
            cost = cost.plus(sender.cost())
        admission = id_options.admit(
            table,
            columns,
            labels=label_column or self.label_column,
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
        noise, consequence = LabelNoise(self._receiver._task, each), "get a random one"
        return noise, label_columns.known(
            table,
            column or self.label_column,
            noise.task,
            missing=consequence,
            unknown=consequence,
            needed=False,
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
        if no_privacy and self._sender.always_noisy:
            raise ValueError("a published model's noise is part of it; evaluate it without --no-privacy")
        reader = receiver or self.receiver
        reader._require_model(self.model_id)
        columns = input_columns.for_model(self._encoder, text_columns, audio_column, self._columns)
        table, task = reading.read(data, quoting=quoting, columns=[columns]), reader._task
        column = (
            label_column or reader._label_column or self.label_column or label_columns.usual_column(table)
        )
        labels = label_columns.known(table, column, task, missing="are not scored", unknown="count as wrong")
        items = self._items(table, columns)
        truth = [label for label in labels if label is not None]
        scored = [item for item, label in zip(items, labels, strict=True) if label is not None]
        encoded: Any = self._sender.encode(self._encoder, scored, self._layers)  # once for all draws
        model_metrics, receiver_metrics = [], []
        for draw in messages.progress(range(draws), "Scoring"):
            seed = None if insecure_seed is None else insecure_seed + draw
            alone, own = self._sender.outputs(encoded, reader, no_privacy=no_privacy, insecure_seed=seed)
            receiver_metrics.append(task.metrics(truth, alone))
            if own is not None and receiver is None:
                model_metrics.append(task.metrics(truth, own))
            else:
                model_metrics.append(receiver_metrics[-1])
        empirical = self._sender.measure(encoded) if len(truth) > 1 and not no_privacy else None
        certified = self._sender.record(no_privacy=no_privacy, seeded=insecure_seed is not None)
        return evaluation.summarise(
            model_metrics, receiver_metrics, records=len(truth), certified=certified, empirical=empirical
        )

    def save(self, folder: str | Path) -> None:
        """Writes a new folder that holds everything, the encoder included."""
        settings = stored_settings.ModelSettings(
            model_id=self.model_id,
            text_columns=self.text_columns,
            audio_column=self.audio_column,
            label_column=self.label_column,
            encoder_layers=self._layers,
            max_tokens=self._encoder.max_tokens,
        )
        with files.staged(Path(folder)) as draft:
            draft.mkdir()
            stored_settings.write(draft / stored_settings.MODEL_FILE, settings, self._sender.to_dict())
            tensor_map.write_variables(draft / _SENDER, self._sender.variables)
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
        if not (path := folder / stored_settings.MODEL_FILE).is_file():
            raise FileNotFoundError(
                f"{folder} has no {path.name}; give the whole folder that `nvdp train` wrote"
            )
        stored = stored_settings.read(path)
        settings = formats.decode(stored, stored_settings.ModelSettings, source=path)
        has_receiver = settings.label_column is not None
        for part in (_ENCODER, FOLDER) if has_receiver else (_ENCODER,):
            if not (folder / part).is_dir():  # or the encoder's path would be taken for a Hub id
                raise FileNotFoundError(f"{folder} has no {part} folder")
        receiver = Receiver.load(folder) if has_receiver else None
        encoder = _load.load(folder / _ENCODER, max_tokens=settings.max_tokens, trained=True)
        with formats.parsing(path):
            if (last_layer := max(settings.encoder_layers)) > encoder.depth:
                raise ValueError(f"the encoder has no layer {last_layer}")
            if receiver and receiver.model_id != settings.model_id:
                raise ValueError(f"its model id is not that of {folder / FOLDER}")
            kind = PaperSender if stored["mechanism"]["name"] in paper_networks.NAMES else CertifiedSender
        return cls(
            model_id=settings.model_id,
            label_column=settings.label_column,
            _columns=settings.columns,
            _receiver=receiver,
            _encoder=encoder,
            _layers=settings.encoder_layers,
            _sender=kind.read(stored, path, folder / _SENDER, encoder),
        )

    def _items(self, table: reading.Table, columns: Sequence[str]) -> input_columns.Items:
        items = input_columns.prepare(table, self._encoder, columns)
        noun = input_columns.noun(self._encoder)
        reading.warn_of_gaps(items, f"have no usable {noun}, and each releases a noised placeholder")
        input_columns.warn_of_cuts(items, self._encoder)
        return items


def _only(kept: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """`values`, with None for each row that is not kept."""
    return [value if keep else None for keep, value in zip(kept, values, strict=True)]
