"""From a table and checked options to a `Model`: certified, certified and trained by DP-SGD, or published."""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns, training_table
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._model.model import Model, Sender
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._networks.pooling import Head, PoolingNetwork
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._published.paper_sender import PaperSender
from nvdp_jax._tasks import Task, squared_error
from nvdp_jax._training import dp_sgd, dp_sgd_examples, examples, fine_tuning, frozen_encoder
from nvdp_jax._training.certified_objective import CertifiedObjective
from nvdp_jax._training.examples import Examples
from nvdp_jax._training.fine_tuning_objectives import LinearProbe, Objective, PaperObjective
from nvdp_jax._training.options import TrainingOptions
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder

_FINE_TUNING_EPOCHS = 3
_PAPERS_EPOCHS = 10
_PAPERS_TOKENS = 128


def train_model(data: reading.Data, encoder: str | Path | Encoder, options: TrainingOptions) -> Model:
    wanted, epsilon = options.data, options.dp_sgd.train_epsilon
    table = training_table.read(
        data,
        encoder,
        quoting=wanted.quoting,
        text_columns=wanted.text_columns,
        audio_column=wanted.audio_column,
        label_column=wanted.label_column,
        task_agnostic=wanted.task_agnostic,
    )
    named = (wanted.text_columns or wanted.audio_column) and (wanted.label_column or wanted.task_agnostic)
    if epsilon is not None and not (table.has_header or named):
        raise ValueError(
            f"{table.name} has no header, so one row's keys could choose the columns for all; with "
            "--train-epsilon, name them with --text-column or --audio-column, and --label-column"
        )
    label_column = None
    if not wanted.task_agnostic:
        label_column = wanted.label_column or label_columns.usual_column(table)
        table.cells(label_column, option="--label-column")  # refuses a wrong name before the encoder loads
    if not isinstance(encoder, Encoder):
        at_most = _PAPERS_TOKENS if options.published else None
        encoder = _load.load(encoder, max_tokens=wanted.max_tokens, default_at_most=at_most)
    columns = input_columns.columns(table, encoder, wanted.text_columns, wanted.audio_column)

    trainer = _Trainer(encoder, tuple(columns), label_column, options)
    if epsilon is not None:
        return trainer.certified_by_dp_sgd(table, epsilon)
    usable = examples.read(table, encoder, columns, label_column, wanted.task)
    return trainer.published(usable, options.published) if options.published else trainer.certified(usable)


@dataclasses.dataclass(frozen=True)
class _Trainer:
    encoder: Encoder
    columns: tuple[str, ...]
    label_column: str | None
    options: TrainingOptions

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers to read. A frozen encoder's last one suits its pretraining, and transfers less well."""
        depth = self.encoder.depth
        if not self.options.frozen or depth <= 2:
            return (depth,)
        return (depth // 3, depth // 2) if self.encoder.audio else (depth - 2, depth - 1)

    def certified(self, usable: Examples) -> Model:
        task, encoder, optimiser = usable.task, self.encoder, self.options.optimiser
        objective, epochs = self._certified_objective(task, averaged=False), optimiser.epochs
        if task and not self.options.frozen:
            encoder = self._tune(usable, LinearProbe(task.outputs, task.loss), _FINE_TUNING_EPOCHS).encoder
            epochs = None  # those given were for fine-tuning
        states = input_columns.states(encoder, usable.items, self.layers)
        goals = task.goals(usable.labels) if task else frozen_encoder.task_agnostic_goals(states)
        weights = frozen_encoder.fit(
            objective, states, goals, epochs=epochs, insecure_seed=optimiser.insecure_seed
        )
        return self._model(encoder, CertifiedSender(objective.sender, weights.sender), task, weights.head)

    def certified_by_dp_sgd(self, table: reading.Table, epsilon: float) -> Model:
        """A certified model whose weights are private too, so its task must not come from the rows."""
        task, optimiser = self.options.declared_task, self.options.optimiser
        objective = self._certified_objective(task, averaged=True)
        plan = dp_sgd.plan(
            len(table.rows),
            epsilon=epsilon,
            delta=self.options.dp_sgd.delta,
            epochs=optimiser.epochs,
            seed=optimiser.insecure_seed,
        )
        rows = dp_sgd_examples.read(table, self.encoder, self.columns, self.layers, self.label_column, task)
        weights = dp_sgd.fit(objective, rows, plan)
        sender = CertifiedSender(objective.sender, weights.sender, dp_sgd.record(plan))
        return self._model(self.encoder, sender, task, weights.head)

    def published(self, usable: Examples, paper: PublishedOptions) -> Model:
        task, encoder = usable.task, self.encoder
        assert task
        network = paper_networks.network(
            paper, outputs=task.outputs, width=encoder.width, heads=encoder.heads
        )
        tuned = self._tune(usable, PaperObjective(network, task.loss), _PAPERS_EPOCHS)
        sender = PaperSender(
            network=network,
            variables={"params": tuned.params},
            max_tokens=encoder.max_tokens,
            delta=self.options.noise.delta,
            non_finite_steps=tuned.non_finite_steps,
        )
        return self._model(tuned.encoder, sender, task, {"params": tuned.params["receiver"]})

    def _certified_objective(self, task: Task | None, *, averaged: bool) -> CertifiedObjective:
        """Without a task, the head learns to reconstruct each row's mean state."""
        outputs, loss = (task.outputs, task.loss) if task else (self.encoder.width, squared_error)
        mechanism = self.options.noise.calibrate(outputs=outputs)
        network = PoolingNetwork(mechanism, paired=len(self.columns) == 2, averaged=averaged)
        return CertifiedObjective(network, Head(outputs), loss)

    def _tune(self, usable: Examples, objective: Objective, default_epochs: int) -> fine_tuning.Tuned:
        optimiser, frozen = self.options.optimiser, self.options.frozen
        assert usable.task
        return fine_tuning.tune(
            objective,
            self.encoder,
            usable.items,
            usable.task.goals(usable.labels),
            layers=self.layers,
            frozen=frozen,
            epochs=optimiser.epochs or default_epochs,
            rate=optimiser.learning_rate or fine_tuning.default_rate(self.encoder.width, frozen=frozen),
            insecure_seed=optimiser.insecure_seed,
        )

    def _model(self, encoder: Encoder, sender: Sender, task: Task | None, head: Any) -> Model:
        # The id is random even in a seeded run: the same seed with other data gives another model.
        model_id, receiver = secrets.token_hex(16), None
        if task:
            receiver = Receiver(model_id=model_id, _task=task, _row_shape=sender.row_shape, _variables=head)
        return Model(
            model_id=model_id,
            label_column=self.label_column,
            _columns=self.columns,
            _receiver=receiver,
            _encoder=encoder,
            _layers=self.layers,
            _sender=sender,
            _seeded=self.options.optimiser.insecure_seed is not None,
        )
