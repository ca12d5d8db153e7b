"""Trains certified senders and their receivers on rows that have been encoded once. Not private."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdp_jax._columns.input_columns import States
from nvdp_jax._estimators import class_shares, projection
from nvdp_jax._estimators.response_decoding import Confusion
from nvdp_jax._model.certified_sender import CertifiedSender
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._networks.pooling import ProjectionNetwork
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._privacy.posteriors import Posterior
from nvdp_jax._privacy.response import Response
from nvdp_jax._tasks import Classes, Task, each_column, each_task
from nvdp_jax._training import class_statistics, frozen_encoder
from nvdp_jax._training.certified_objective import CertifiedObjective

_LEAST_ROWS = 100  # a smaller table cannot spare any
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 200, 5000
_LEAST_MEASURED = 5  # a class with fewer held-out rows is measured on its training rows too


def held_out_count(task: Task, rows: int) -> int:
    """How many rows to keep from training, on which to measure how classes are confused."""
    if rows < _LEAST_ROWS or not any(isinstance(each, Classes) for each in each_task(task)):
        return 0
    return min(max(rows // 10, min(_ENOUGH_HELD_OUT, rows // 5)), _MOST_HELD_OUT)


def new_model_id() -> str:
    """Random even in a seeded run: the same seed with other data gives another model."""
    return secrets.token_hex(16)


class Trained(NamedTuple):
    sender: CertifiedSender
    receiver: Receiver


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EncodedExamples:
    """Every row's states and label, with the rows to train on and those held out."""

    states: Sequence[States]
    labels: Sequence[Any]
    task: Task
    training: np.ndarray
    held_out: np.ndarray
    paired: bool
    epochs: int | None
    insecure_seed: int | None

    def labels_of(self, rows: np.ndarray) -> list[Any]:
        return [self.labels[row] for row in rows]

    def posterior(self, sender: CertifiedSender, rows: np.ndarray) -> Posterior:
        return frozen_encoder.posteriors(sender, [self.states[row] for row in rows])

    def train(self, mechanism: Mechanism) -> Trained:
        objective = CertifiedObjective.of(mechanism, self.task, paired=self.paired)
        weights = frozen_encoder.fit(
            objective,
            [self.states[row] for row in self.training],
            self.task.goals(self.labels_of(self.training)),
            epochs=self.epochs,
            insecure_seed=self.insecure_seed,
        )
        sender = CertifiedSender(objective.sender, weights.sender)
        if isinstance(mechanism.limits, Response):
            return self.with_response_receiver(sender)
        measured = self._measured(sender).items()
        counters = {place: class_shares.counter(vectors, one_hot) for place, (vectors, one_hot) in measured}
        receiver = Receiver(
            model_id=new_model_id(),
            _task=self.task,
            _row_shape=sender.row_shape,
            _variables=weights.head,
            _counters={place: counter for place, counter in counters.items() if counter},
        )
        return Trained(sender, receiver)

    def with_response_receiver(self, sender: CertifiedSender) -> Trained:
        response = sender.network.mechanism.limits
        assert isinstance(response, Response)
        each = zip(response.columns, self._measured(sender).values(), strict=True)
        confusions = [Confusion(vectors[:, columns].T @ one_hot) for columns, (vectors, one_hot) in each]
        sizes = [one_hot.sum(axis=0) for one_hot in self._one_hot.values()]
        return Trained(sender, response_receiver(response, self.task, confusions, sizes))

    @functools.cached_property
    def _one_hot(self) -> dict[int, np.ndarray]:
        """Every row's label in each classification, by its place among the tasks."""
        columns = enumerate(each_column(self.task, self.labels))
        return {place: task.one_hot(labels) for place, (task, labels) in columns if isinstance(task, Classes)}

    def _measured(self, sender: CertifiedSender) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each classification, the noiseless vectors and one-hot labels of the rows that measure it."""
        found, is_held_out = {}, np.isin(np.arange(len(self.labels)), self.held_out)
        for place, one_hot in self._one_hot.items():
            rare = one_hot[is_held_out].sum(axis=0) < _LEAST_MEASURED
            rows = np.flatnonzero(one_hot.any(axis=1) & is_held_out | one_hot[:, rare].any(axis=1))
            z = sender.network.mechanism.noiseless(self.posterior(sender, rows)).z
            found[place] = np.asarray(z, np.float64).reshape(len(rows), -1), one_hot[rows].astype(np.float64)
        return found


def response_receiver(
    response: Response, task: Task, confusions: Sequence[Confusion], sizes: Sequence[np.ndarray]
) -> Receiver:
    return Receiver(
        model_id=new_model_id(),
        _task=task,
        _row_shape=(response.slots, response.dim),
        _variables=class_statistics.response_head(response, confusions, sizes),
        _linear=True,
        _counters=class_statistics.response_counters(response, confusions),
    )


def projecting_sender(mechanism: Mechanism, states: Sequence[States]) -> CertifiedSender:
    """The sender of a task-agnostic model."""
    means = np.stack([row.values.mean(axis=0, dtype=np.float32) for row in states])
    size = mechanism.slots * mechanism.dim
    centre, matrix = projection.fit(means, size)
    constants = {"centre": centre, "matrix": matrix, "covariance": np.zeros((size, size), np.float32)}
    sender = CertifiedSender(ProjectionNetwork(mechanism), {"constants": constants})
    one_state_each = [States(mean[None], np.zeros(1, bool)) for mean in means]
    projected = np.reshape(frozen_encoder.posteriors(sender, one_state_each).mean, (-1, size))
    covariance = np.cov(projected.T, dtype=np.float32).reshape(size, size)
    return dataclasses.replace(sender, variables={"constants": constants | {"covariance": covariance}})
