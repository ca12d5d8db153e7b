"""True labels released by randomised response, and the losses and estimates that allow for it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from _dp_io import checks
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import costs
from dp_jax._shared import HostRandom
from nvdp_jax._privacy.response import log_redraw_chance, respond
from nvdp_jax._tasks import Classes, JoinedLoss, Loss, OneTask, Several, Task, each_task

_MOST_BINS = 64
_CERTAIN = 100.0  # above this epsilon, a wrong answer is too unlikely to change a float32 loss


@dataclasses.dataclass(frozen=True)
class ColumnNoise:
    """Gives a label's own answer e^epsilon times as often as each other one: pure epsilon-local DP.

    The answers are the task's classes, or equal bins over its range of scores. Both come from the model or
    are declared, and never come from the rows being released.
    """

    task: OneTask
    epsilon: float

    @property
    def answers(self) -> int:
        """How many different answers there are."""
        if isinstance(self.task, Classes):
            return self.task.outputs
        # The error from binning falls as 1 / bins^2, and that from wrong answers grows as bins / e^epsilon.
        return max(2, round(math.exp(min(self.epsilon / 3, math.log(_MOST_BINS)))))

    def draw(self, random: HostRandom, labels: Sequence[Any]) -> np.ndarray:
        """Each row's answer. A missing or unknown label draws uniformly. Scores are clipped to the range."""
        task = self.task
        if isinstance(task, Classes):
            true = task.indices(labels)
        else:
            edges = np.linspace(task.low, task.high, self.answers + 1)[1:-1]
            true = np.array([-1 if score is None else np.searchsorted(edges, score) for score in labels])
        return respond(random, true[:, None], [self.answers], self.epsilon)[:, 0]

    def unbiased(self, answers: np.ndarray) -> np.ndarray:
        """[N, outputs], whose expectation is each true label's one-hot row, or its bin's centre as a goal."""
        task, truthful = self.task, -math.expm1(log_redraw_chance(self.answers, self.epsilon))
        # Uniform answers pull a mean towards the middle. Dividing by the chance of a true one undoes that.
        if isinstance(task, Classes):
            even = 1 / self.answers
            return even + ((answers[:, None] == np.arange(self.answers)) - even) / truthful
        offsets = (answers + 0.5) / self.answers - 0.5
        return task.goals((task.low + task.high) / 2 + (task.high - task.low) * offsets / truthful)

    def objective(self, answers: np.ndarray) -> tuple[Loss, np.ndarray]:
        if isinstance(self.task, Classes):
            # An answer's log likelihood, up to a constant: 0 under its own class and -epsilon under another.
            other_classes = np.eye(self.answers, dtype=np.float32)[answers] - 1
            return _answer_loss, np.float32(min(self.epsilon, _CERTAIN)) * other_classes
        return self.task.loss, self.unbiased(answers)


@dataclasses.dataclass(frozen=True)
class LabelNoise:
    """The noise of all of a row's labels. Its columns are randomised separately, and share `epsilon` equally.

    Answers are int32[N] for one task, and [N, tasks] for several.
    """

    task: Task
    epsilon: float

    def __post_init__(self) -> None:
        checks.positive("the label epsilon", self.epsilon)

    @property
    def columns(self) -> list[ColumnNoise]:
        tasks = each_task(self.task)
        return [ColumnNoise(task, costs.share(self.epsilon, len(tasks))) for task in tasks]

    def by_column(self, answers: np.ndarray) -> list[tuple[ColumnNoise, np.ndarray]]:
        return list(zip(self.columns, answers.reshape(len(answers), -1).T, strict=True))

    def draw(self, labels: Sequence[Any], *, insecure_seed: int | None) -> np.ndarray:
        random = HostRandom(insecure_seed)
        if not isinstance(self.task, Several):
            return self.columns[0].draw(random, labels).astype(np.int32)
        each = zip(self.columns, self.task.by_task(labels), strict=True)
        return np.stack([noise.draw(random, column) for noise, column in each], axis=1).astype(np.int32)

    def cost(self, rows: int) -> costs.Cost:
        return costs.Cost(epsilon=float(self.epsilon)).times(rows)

    def added_to(self, record: PrivacyRecord, rows: int = 1) -> PrivacyRecord:
        """The guarantee of the vectors and the answers together, for a record of up to `rows` rows."""
        total = costs.add_up(record.epsilon, self.cost(rows).epsilon)
        mechanism = {**record.mechanism, "label_epsilon": self.epsilon}
        return dataclasses.replace(record, epsilon=total, mechanism=mechanism)

    def objective(self, answers: np.ndarray) -> tuple[Loss, np.ndarray]:
        """A loss and its targets for noisy answers, whose expected minimum is that of the true labels."""
        losses, goals = zip(*(noise.objective(own) for noise, own in self.by_column(answers)), strict=True)
        if not isinstance(self.task, Several):
            return losses[0], goals[0]
        all_present = np.ones(answers.shape, np.float32)
        return JoinedLoss(losses, self.task.widths), np.hstack([*goals, all_present])


def _answer_loss(logits: jax.Array, log_likelihoods: jax.Array) -> jax.Array:
    """Minus the log chance of the answer seen, given its likelihood under each true class."""
    return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + log_likelihoods, axis=-1)
