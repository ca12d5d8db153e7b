"""The three ways to train a model, once the options are checked."""

import dataclasses
import secrets
from typing import Any

from _dp_io.tables import reading
from nvdp_jax import _tasks
from nvdp_jax._columns import input_columns
from nvdp_jax._model.certified_sender import PooledSender
from nvdp_jax._model.model import Model
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._networks.pooling import PoolingNetwork
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._published.paper_sender import PaperObjective, PaperSender
from nvdp_jax._tasks import Task
from nvdp_jax._training import dp_sgd, dp_sgd_examples, fine_tuning, frozen_encoder
from nvdp_jax._training.examples import Examples
from nvdp_jax.encoders._encoder import Encoder

_FINE_TUNING_EPOCHS = 3
_PAPERS_EPOCHS = 10


@dataclasses.dataclass(frozen=True)
class Run:
    encoder: Encoder
    columns: tuple[str, ...]
    label_column: str | None
    frozen: bool
    epochs: int | None
    rate: float | None
    insecure_seed: int | None

    @property
    def layers(self) -> tuple[int, ...]:
        """A frozen encoder's top is shaped by its pretraining task, and transfers less well."""
        depth = self.encoder.depth
        if not self.frozen or depth <= 2:
            return (depth,)
        return (depth // 3, depth // 2) if self.encoder.audio else (depth - 2, depth - 1)

    def certified(self, examples: Examples, mechanism: Mechanism) -> Model:
        items, task, labels = examples
        encoder, epochs = self.encoder, self.epochs
        if task and not self.frozen:
            probe = fine_tuning.Probe(task.outputs, task.loss)
            encoder, epochs = self._tune(examples, probe, _FINE_TUNING_EPOCHS).encoder, None
        states = input_columns.states(encoder, items, self.layers)
        goals, loss = (
            (task.goals(labels), task.loss) if task else (frozen_encoder.gists(states), _tasks.squared_error)
        )
        network = PoolingNetwork(mechanism, paired=len(self.columns) == 2)
        variables, head = frozen_encoder.fit(
            states, goals, loss, sender=network, epochs=epochs, insecure_seed=self.insecure_seed
        )
        return self._model(encoder, PooledSender(network, variables), task, head)

    def private(
        self, table: reading.Table, task: Task | None, mechanism: Mechanism, *, epsilon: float, delta: float
    ) -> Model:
        """A certified model whose weights are private too. `task` must not come from the rows."""
        plan = dp_sgd.plan(
            len(table.rows), epsilon=epsilon, delta=delta, epochs=self.epochs, seed=self.insecure_seed
        )
        rows = dp_sgd_examples.rows(table, self.encoder, self.columns, self.layers, self.label_column, task)
        network = PoolingNetwork(mechanism, paired=len(self.columns) == 2, averaged=True)
        loss = task.loss if task else _tasks.squared_error
        variables, head = dp_sgd.fit(rows, loss, sender=network, plan=plan)
        sender = PooledSender(network, variables, dp_sgd.record(plan))
        return self._model(self.encoder, sender, task, head)

    def published(self, examples: Examples, paper: PublishedOptions, delta: float) -> Model:
        task, encoder = examples.task, self.encoder
        assert task
        network = paper_networks.network(
            paper, outputs=task.outputs, width=encoder.width, heads=encoder.heads
        )
        encoder, params, skipped = self._tune(examples, PaperObjective(network, task.loss), _PAPERS_EPOCHS)
        sender = PaperSender(network, encoder.max_tokens, delta, skipped, {"params": params})
        return self._model(encoder, sender, task, {"params": params["receiver"]})

    def _tune(
        self, examples: Examples, objective: fine_tuning.Objective, default_epochs: int
    ) -> fine_tuning.Tuned:
        items, task, labels = examples
        assert task
        return fine_tuning.tune(
            objective,
            self.encoder,
            items,
            task.goals(labels),
            layers=self.layers,
            frozen=self.frozen,
            epochs=self.epochs or default_epochs,
            rate=self.rate or fine_tuning.default_rate(self.encoder.width, frozen=self.frozen),
            insecure_seed=self.insecure_seed,
        )

    def _model(
        self, encoder: Encoder, sender: PooledSender | PaperSender, task: Task | None, head: Any
    ) -> Model:
        # The id is random even in a seeded run, where other data would give other weights.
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
            _seeded=self.insecure_seed is not None,
        )
