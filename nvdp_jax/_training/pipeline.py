"""From a table and checked options to a `Model`: certified, certified and trained by DP-SGD, or published."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from _dp_io.tables import reading
from nvdp_jax import _tasks
from nvdp_jax._columns import bare_data, input_columns, label_columns, training_table
from nvdp_jax._columns.label_columns import Column
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._model.model import Model
from nvdp_jax._model.model_folder import Sender
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._privacy.response import Response
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._published.paper_sender import PaperSender
from nvdp_jax._training import certified_training, choosing, dp_sgd, dp_sgd_examples, examples, fine_tuning
from nvdp_jax._training.certified_objective import CertifiedObjective
from nvdp_jax._training.certified_training import EncodedExamples, new_model_id
from nvdp_jax._training.examples import Examples
from nvdp_jax._training.fine_tuning_objectives import LinearProbe, Objective, PaperObjective
from nvdp_jax._training.options import TrainingOptions
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder
from nvdp_jax.encoders._vectors import AnyEncoder, GivenVectors

_FINE_TUNING_EPOCHS = 3
_PAPERS_EPOCHS = 10
_PAPERS_TOKENS = 128
_OUTLIER = 1000  # times the median of the vectors' largest values
_CHOSEN_WITHOUT_DATA = (
    "Chose randomised response without reading the rows, as it suits most tasks of classes."
)


def train_model(
    data: bare_data.Data, encoder: str | Path | Encoder | None, options: TrainingOptions
) -> Model:
    trainer = Trainer.of(data, encoder, options)
    if options.dp_sgd.train_epsilon is not None:
        return trainer.certified_by_dp_sgd(options.dp_sgd.train_epsilon)
    usable = trainer.examples()
    if options.published:
        return trainer.published(usable, options.published)
    return trainer.certified(usable) if usable.task else trainer.task_agnostic(usable)


@dataclasses.dataclass(frozen=True)
class Trainer:
    table: reading.Table
    encoder: AnyEncoder
    columns: tuple[str, ...]
    label_column: Column | None
    options: TrainingOptions

    @classmethod
    def of(
        cls, data: bare_data.Data, encoder: str | Path | Encoder | None, options: TrainingOptions
    ) -> "Trainer":
        """Reads the table, and then loads the encoder. Without one, the rows are vectors."""
        wanted = options.data
        options.require_suited(has_encoder=encoder is not None)
        if encoder is not None and not options.frozen:
            fine_tuning.require_tunable(encoder)
        table = training_table.read(
            data,
            encoder,
            named=wanted.inputs,
            label_column=wanted.label_columns,
            task_agnostic=wanted.task_agnostic,
            quoting=wanted.quoting,
            labels=wanted.labels,
        )
        named = wanted.inputs.columns and (wanted.label_columns or wanted.task_agnostic)
        if options.dp_sgd.train_epsilon is not None and not (table.has_header or named):
            raise ValueError(
                f"{table.name} has no header, so one row's keys could choose the columns for all; with "
                "--train-epsilon, name them with --text-column, --audio-column or --vector-column, and "
                "--label-column"
            )
        label_column = None
        if not wanted.task_agnostic:
            label_column = wanted.label_columns or label_columns.usual_column(table)
            for name in label_columns.names(label_column):
                table.cells(name, option="--label-column")  # refuses a wrong name before the encoder loads
        if encoder is None:
            column = input_columns.vector_column(table, wanted.inputs)
            return cls(table, GivenVectors(table.vectors(column).width), (column,), label_column, options)
        if not isinstance(encoder, Encoder):
            at_most = _PAPERS_TOKENS if options.published else None
            encoder = _load.load(encoder, max_tokens=wanted.max_tokens, default_at_most=at_most)
        columns = input_columns.columns(table, encoder, wanted.inputs)
        return cls(table, encoder, tuple(columns), label_column, options)

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers to read. A frozen encoder's last one suits its pretraining, and transfers less well."""
        depth = self.encoder.depth
        if not self.options.frozen or depth <= 2:
            return (depth,)
        return (depth // 3, depth // 2) if self.encoder.audio else (depth - 2, depth - 1)

    def examples(self) -> Examples:
        return examples.read(
            self.table, self.encoder, self.columns, self.label_column, self.options.data.task
        )

    def encoded(
        self, usable: Examples, training: np.ndarray, held_out: np.ndarray
    ) -> tuple[AnyEncoder, EncodedExamples]:
        """The encoder, fine-tuned on the training rows if that was asked for, and all the rows' states."""
        task, encoder, epochs = usable.task, self.encoder, self.options.optimiser.epochs
        assert task
        if not self.options.frozen:
            probe = LinearProbe(task.outputs, task.loss)
            encoder = self.tune(usable.only(training), probe, _FINE_TUNING_EPOCHS).encoder
            epochs = None  # those given were for fine-tuning
        states = input_columns.states(encoder, usable.items, self.layers)
        if isinstance(encoder, GivenVectors):
            _refuse_outliers([row.values for row in states], self.columns[0])
        return encoder, EncodedExamples(
            states=states,
            labels=usable.labels,
            task=task,
            training=training,
            held_out=held_out,
            paired=len(self.columns) == 2,
            epochs=epochs,
            insecure_seed=self.options.optimiser.insecure_seed,
        )

    def certified(self, usable: Examples) -> Model:
        task, noise = usable.task, self.options.noise
        assert task
        mechanism, choice = noise.calibrate(task), None
        random = np.random.default_rng(self.options.optimiser.insecure_seed)
        count = certified_training.held_out_count(task, len(usable.items))
        encoder, encoded = self.encoded(usable, *usable.split(count, random))
        if noise.left_to_us and isinstance(response := mechanism.limits, Response):
            trained, choice = choosing.best_for_classes(encoded, response.epsilon, response.classes)
        else:
            trained = encoded.train(mechanism)
        return self._model(encoder, trained.sender, trained.receiver, choice)

    def task_agnostic(self, usable: Examples) -> Model:
        mechanism = self.options.noise.calibrate(None, width=self.encoder.width)
        states = input_columns.states(self.encoder, usable.items, self.layers)
        return self._model(self.encoder, certified_training.projecting_sender(mechanism, states), None)

    def certified_by_dp_sgd(self, epsilon: float) -> Model:
        """A certified model whose weights are private too, so its task must not come from the rows."""
        task, optimiser, width = self.options.declared_task, self.options.optimiser, self.encoder.width
        mechanism = self.options.noise.calibrate(task, width=width)
        objective = CertifiedObjective.of(
            mechanism, task or width, paired=len(self.columns) == 2, averaged=True
        )
        plan = dp_sgd.plan(
            len(self.table),
            epsilon=epsilon,
            delta=self.options.dp_sgd.delta,
            epochs=optimiser.epochs,
            seed=optimiser.insecure_seed,
        )
        rows = dp_sgd_examples.read(
            self.table, self.encoder, self.columns, self.layers, self.label_column, task
        )
        weights, confusions = dp_sgd.fit(objective, rows, plan)
        sender = CertifiedSender(objective.sender, weights.sender, dp_sgd.record(plan))
        if task is None or not isinstance(mechanism.limits, Response):
            return self._model(self.encoder, sender, _receiver(sender, task, weights.head) if task else None)
        sizes = [confusion.counts.sum(axis=0) for confusion in confusions]
        receiver = certified_training.response_receiver(mechanism.limits, task, confusions, sizes)
        choice = _CHOSEN_WITHOUT_DATA if self.options.noise.left_to_us else None
        return self._model(self.encoder, sender, receiver, choice)

    def published(
        self, usable: Examples, paper: PublishedOptions, objective: type[PaperObjective] = PaperObjective
    ) -> Model:
        """A published model. The benchmarks pass another `objective` to try the authors' starts."""
        task, encoder = usable.task, self.encoder
        assert task
        assert isinstance(encoder, Encoder)
        network = paper_networks.network(
            paper, outputs=task.outputs, width=encoder.width, heads=encoder.heads
        )
        tuned = self.tune(usable, objective(network, task.loss), _PAPERS_EPOCHS)
        sender = PaperSender(
            network=network,
            variables={"params": tuned.params},
            max_tokens=encoder.max_tokens,
            delta=self.options.noise.delta,
            non_finite_steps=tuned.non_finite_steps,
        )
        receiver = _receiver(sender, task, {"params": tuned.params["receiver"]})
        return self._model(tuned.encoder, sender, receiver)

    def tune(self, usable: Examples, objective: Objective, default_epochs: int) -> fine_tuning.Tuned:
        optimiser, frozen = self.options.optimiser, self.options.frozen
        assert usable.task
        assert isinstance(self.encoder, Encoder)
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

    def _model(
        self, encoder: AnyEncoder, sender: Sender, receiver: Receiver | None, choice: str | None = None
    ) -> Model:
        return Model(
            model_id=receiver.model_id if receiver else new_model_id(),
            label_column=self.label_column,
            choice=choice,
            _columns=self.columns,
            _receiver=receiver,
            _encoder=encoder,
            _layers=self.layers,
            _sender=sender,
            _seeded=self.options.optimiser.insecure_seed is not None,
        )


def _refuse_outliers(vectors: Sequence[np.ndarray], column: str) -> None:
    """All vectors are standardised by one deviation, so a huge one would shrink the others to nothing."""
    peaks = np.array([np.abs(vector).max() for vector in vectors], np.float64)
    usual = np.median(peaks[peaks > 0]) if peaks.any() else 0.0
    if (huge := peaks > _OUTLIER * usual).any():
        raise ValueError(
            f"{huge.sum()} of the vectors in column {column!r} reach as far as {peaks.max():.3g}, where most "
            f"reach about {usual:.3g}; mend or remove them, or scale each vector to unit length"
        )


def _receiver(sender: Sender, task: _tasks.Task, head: object) -> Receiver:
    return Receiver(model_id=new_model_id(), _task=task, _row_shape=sender.row_shape, _variables=head)
