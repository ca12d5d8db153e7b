"""The owner's model: texts, clips or vectors in, releases out."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from _dp_io import checks, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_io.tables import reading
from accounting._shared import LedgerOptions, costs
from nvdp_jax._columns import bare_data, input_columns, label_columns
from nvdp_jax._columns.id_columns import IdOptions
from nvdp_jax._columns.input_columns import Named
from nvdp_jax._columns.released_labels import LabelOptions
from nvdp_jax._model import evaluation, model_folder, shuffling, stored_settings
from nvdp_jax._model.evaluation import Evaluation
from nvdp_jax._model.model_folder import Sender
from nvdp_jax._model.receiver import NO_HEAD, Predictions, Receiver
from nvdp_jax._model.release_file import Release
from nvdp_jax._tasks import Several
from nvdp_jax.encoders._vectors import AnyEncoder, GivenVectors

_PLACEHOLDER = "each releases a noised placeholder"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """An encoder with a trained sender and receiver. Get one from `train` or `Model.load`.

    The weights are private only if `train` had a `train_epsilon`. In its methods, `data`, `labels` and
    `quoting` are as in `train`, and columns default to those of training. Warnings and progress go to
    standard error.

    Attributes:
        model_id: The random, public name that ties releases to receivers.
        label_column: The label column of the training data; a tuple for several tasks, and None for a
            task-agnostic model.
        choice: If `train` has just chosen the mechanism, which it took and why.
    """

    model_id: str
    label_column: str | tuple[str, ...] | None
    choice: str | None = None
    _columns: tuple[str, ...]
    _receiver: Receiver | None
    _encoder: AnyEncoder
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
        """The text columns of the training data; empty for audio and for vectors."""
        return self._columns if input_columns.noun(self._encoder) == "text" else ()

    @property
    def audio_column(self) -> str | None:
        return self._columns[0] if self._encoder.audio else None

    @property
    def vector_column(self) -> str | None:
        return self._columns[0] if isinstance(self._encoder, GivenVectors) else None

    @property
    def privacy(self) -> PrivacyRecord:
        """The guarantee of one release, with that of private training as its `training`.

        A model that a seeded `train` has just returned reports none.
        """
        return self._sender.record(seeded=self._seeded)

    def release(
        self,
        data: bare_data.Data,
        *,
        text_columns: Sequence[str] | None = None,
        audio_column: str | None = None,
        vector_column: str | None = None,
        quoting: str | None = None,
        label_epsilon: float | None = None,
        label_column: str | Sequence[str] | None = None,
        labels: bare_data.Labels = None,
        classes: Sequence[str] | None = None,
        score_range: tuple[float, float] | None = None,
        shuffle: bool = False,
        shuffle_delta: float | None = None,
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

        A row whose input is empty, missing, unreadable or not finite releases a placeholder under the same
        noise. So does one whose encoder states are not finite.
        `no_privacy` leaves out the noise and `insecure_seed` makes it repeatable; both void the guarantee.
        A published model releases only with `no_privacy`, and keeps its noise.

        `label_epsilon` adds each row's label by randomised response, and adds to the release's epsilon.
        Several label columns share it. The labels are the model's, or those of `classes` or `score_range`.

        `shuffle` puts the rows in a secret order. Where that gives the file a smaller epsilon, at
        `shuffle_delta` (1e-6 by default), it is `privacy.shuffled`. A ledger still pays the row's epsilon.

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
        label_options = LabelOptions(
            epsilon=label_epsilon,
            column=_label_column(label_column, labels, self.label_column),
            classes=classes,
            score_range=score_range,
        )
        shuffle_delta = shuffling.checked_delta(shuffle, shuffle_delta)
        sender, rows = self._sender, id_options.max_rows or 1
        if not no_privacy and not sender.record().private:
            raise ValueError(
                "this model has no privacy guarantee; train one with --release-epsilon, "
                "or pass --no-privacy to release without one"
            )
        ledger_options.require_guarantee(not no_privacy and insecure_seed is None)
        if group_by is not None:
            sender = sender.per_person(rows)
        columns = self._input_columns(data, Named(text_columns, audio_column, vector_column))
        table = bare_data.table(data, columns, labels, label_options.column, quoting=quoting)
        trained_task = self._receiver._task if self._receiver else None
        noise, column, true = label_options.read(table, trained_task, self.label_column, rows)
        cost = noise.cost(rows) if noise else costs.Cost()
        if ledger is not None:
            cost = cost.plus(sender.cost())
        admission = id_options.admit(
            table,
            columns,
            labels=label_columns.names(column),
            kind=input_columns.noun(self._encoder),
            cost=cost,
            delta=sender.record().delta,
        )

        items = _only(admission.admitted, self._items(table, columns, _PLACEHOLDER))
        input_columns.warn_of_copies(items)
        encoded: Any = sender.encode(self._encoder, items, self._layers)
        del items  # a large table's are as big as its release
        sample, privacy = sender.draw(encoded, no_privacy=no_privacy, insecure_seed=insecure_seed)
        answers = None
        if noise:
            answers = noise.draw(_only(admission.admitted, true), insecure_seed=_later(insecure_seed, 1))
            privacy = noise.added_to(privacy, rows)
        if shuffle:
            one_row_each = id_options.one_row_each(table, columns, kind=input_columns.noun(self._encoder))
            privacy = shuffling.with_figure(
                privacy, rows=len(table), delta=shuffle_delta, one_row_each=one_row_each
            )
        release = Release(
            sample=sample,
            privacy=privacy,
            model_id=self.model_id,
            labels=answers,
            _label_noise=noise,
            _covariance=sender.covariance,
        )
        if shuffle:
            release = shuffling.shuffled(release, insecure_seed=_later(insecure_seed, 2))
        return dataclasses.replace(release, privacy=admission.charge(privacy))

    def classify(
        self,
        data: bare_data.Data,
        *,
        receiver: Receiver | None = None,
        text_columns: Sequence[str] | None = None,
        audio_column: str | None = None,
        vector_column: str | None = None,
        quoting: str | None = None,
    ) -> Predictions:
        """Predicts from your own rows, with no noise and no guarantee. An unusable row gets None.

        `receiver` is one from `fit`, best with `clean_inputs`. By default it is the model's own.
        """
        reader, named = receiver or self.receiver, Named(text_columns, audio_column, vector_column)
        return reader._task.predictions(self._clean_outputs(data, reader, named, quoting))

    def _clean_outputs(
        self, data: bare_data.Data, receiver: Receiver, named: Named, quoting: str | None
    ) -> np.ndarray:
        """The receiver's outputs for each row, which are NaN for an unusable one."""
        if self._sender.always_noisy:
            raise ValueError("a published model's noise is part of it, so it has no clean vectors")
        receiver._require_model(self.model_id)
        columns = self._input_columns(data, named)
        items = self._items(bare_data.table(data, columns, quoting=quoting), columns, "get no prediction")
        encoded: Any = self._sender.encode(self._encoder, items, self._layers)
        outputs, _ = self._sender.outputs(encoded, receiver, no_privacy=True, insecure_seed=None)
        outputs[[item is None for item in items]] = np.nan
        return outputs

    def evaluate(
        self,
        data: bare_data.Data,
        *,
        text_columns: Sequence[str] | None = None,
        audio_column: str | None = None,
        vector_column: str | None = None,
        quoting: str | None = None,
        label_column: str | Sequence[str] | None = None,
        labels: bare_data.Labels = None,
        receiver: Receiver | None = None,
        draws: int = 20,
        no_privacy: bool = False,
        insecure_seed: int | None = None,
    ) -> Evaluation:
        """Scores `draws` releases of the labelled rows of `data`, none of which is kept.

        `receiver` is one from `fit`, to score in place of the model's own. If it had labels of its own,
        their column is the default. One for clean inputs is scored without noise.
        """
        checks.seed("insecure_seed", insecure_seed)
        draws, reader = checks.integer("draws", draws), receiver or self.receiver
        if reader.clean_inputs:
            draws, no_privacy = 1, True
        if no_privacy and self._sender.always_noisy:
            raise ValueError("a published model's noise is part of it; evaluate it without --no-privacy")
        reader._require_model(self.model_id)
        columns, task = (
            self._input_columns(data, Named(text_columns, audio_column, vector_column)),
            reader._task,
        )
        usual = reader._label_column or (task.names if isinstance(task, Several) else self.label_column)
        column = _label_column(label_column, labels, usual) or usual
        table = bare_data.table(data, columns, labels, column, quoting=quoting)
        found = label_columns.known(
            table,
            column or label_columns.usual_column(table),
            task,
            missing="are not scored",
            unknown="count as wrong",
        )
        items = self._items(table, columns, _PLACEHOLDER)
        truth = [label for label in found if label is not None]
        scored = [item for item, label in zip(items, found, strict=True) if label is not None]
        encoded: Any = self._sender.encode(self._encoder, scored, self._layers)  # once for all draws
        model_metrics, receiver_metrics = [], []
        for draw in messages.progress(range(draws), "Scoring"):
            seed = _later(insecure_seed, draw)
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
            vector_column=self.vector_column,
            vector_width=self._encoder.width if self.vector_column else None,
            label_column=self.label_column,
            encoder_layers=self._layers,
            max_tokens=self._encoder.max_tokens,
        )
        contents = model_folder.Contents(settings, self._encoder, self._sender, self._receiver)
        model_folder.write(Path(folder), contents, self.privacy)

    @classmethod
    def load(cls, folder: str | Path) -> "Model":
        """Reads a model's folder. One that is damaged or too new raises ValueError or OSError."""
        settings, encoder, sender, receiver = model_folder.read(Path(folder))
        return cls(
            model_id=settings.model_id,
            label_column=settings.label_column,
            _columns=settings.columns,
            _receiver=receiver,
            _encoder=encoder,
            _layers=settings.encoder_layers,
            _sender=sender,
        )

    def _input_columns(self, data: bare_data.Data, named: Named) -> Sequence[str]:
        usual = ["vector"] if self.vector_column and bare_data.is_array_file(data) else self._columns
        return input_columns.for_model(self._encoder, named, usual)

    def _items(self, table: reading.Table, columns: Sequence[str], outcome: str) -> input_columns.Items:
        items = input_columns.prepare(table, self._encoder, columns)
        noun = input_columns.noun(self._encoder)
        reading.warn_of_gaps(items, f"have no usable {noun}, and {outcome}")
        input_columns.warn_of_cuts(items, self._encoder)
        return items


def _label_column(
    given: str | Sequence[str] | None, labels: bare_data.Labels, usual: label_columns.Column | None
) -> label_columns.Column | None:
    """The label columns that the caller named, or those that `labels` go by."""
    column = label_columns.named(given)
    return column if labels is None else bare_data.label_column(labels, column or usual)


def _later(seed: int | None, steps: int) -> int | None:
    return None if seed is None else seed + steps


def _only(kept: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """`values`, with None for each row that is not kept."""
    return [value if keep else None for keep, value in zip(kept, values, strict=True)]
