"""The three ways to train a model, once the options are checked."""

import dataclasses
import secrets
from typing import Any

from nvdp_jax import _declared, _optimise, _paper, _private_optimise, _rows, _table, _tasks, _tuning
from nvdp_jax._examples import Examples
from nvdp_jax._mechanism import Mechanism
from nvdp_jax._model import Model
from nvdp_jax._network import Sender
from nvdp_jax._paper import Paper
from nvdp_jax._paper_sender import PaperObjective, PaperSender
from nvdp_jax._pooled_sender import PooledSender
from nvdp_jax._receiver import Receiver
from nvdp_jax._tasks import Task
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
            probe = _tuning.Probe(task.outputs, task.loss)
            encoder, epochs = self._tune(examples, probe, _FINE_TUNING_EPOCHS).encoder, None
        states = _rows.states(encoder, items, self.layers)
        goals, loss = (
            (task.goals(labels), task.loss) if task else (_optimise.gists(states), _tasks.squared_error)
        )
        network = Sender(mechanism, paired=len(self.columns) == 2)
        variables, head = _optimise.fit(
            states, goals, loss, sender=network, epochs=epochs, insecure_seed=self.insecure_seed
        )
        return self._model(encoder, PooledSender(network, variables), task, head)

    def private(
        self, table: _table.Table, task: Task | None, mechanism: Mechanism, *, epsilon: float, delta: float
    ) -> Model:
        """A certified model whose weights are private too. `task` must not come from the rows."""
        plan = _private_optimise.plan(
            len(table.rows), epsilon=epsilon, delta=delta, epochs=self.epochs, seed=self.insecure_seed
        )
        rows = _declared.rows(table, self.encoder, self.columns, self.layers, self.label_column, task)
        network = Sender(mechanism, paired=len(self.columns) == 2, averaged=True)
        loss = task.loss if task else _tasks.squared_error
        variables, head = _private_optimise.fit(rows, loss, sender=network, plan=plan)
        sender = PooledSender(network, variables, _private_optimise.record(plan))
        return self._model(self.encoder, sender, task, head)

    def published(self, examples: Examples, paper: Paper, delta: float) -> Model:
        task, encoder = examples.task, self.encoder
        assert task
        network = _paper.network(paper, outputs=task.outputs, width=encoder.width, heads=encoder.heads)
        encoder, params, skipped = self._tune(examples, PaperObjective(network, task.loss), _PAPERS_EPOCHS)
        sender = PaperSender(network, encoder.max_tokens, delta, skipped, {"params": params})
        return self._model(encoder, sender, task, {"params": params["receiver"]})

    def _tune(self, examples: Examples, objective: _tuning.Objective, default_epochs: int) -> _tuning.Tuned:
        items, task, labels = examples
        assert task
        return _tuning.tune(
            objective,
            self.encoder,
            items,
            task.goals(labels),
            layers=self.layers,
            frozen=self.frozen,
            epochs=self.epochs or default_epochs,
            rate=self.rate or _tuning.default_rate(self.encoder.width, frozen=self.frozen),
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
