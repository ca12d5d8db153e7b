"""Labels released by randomised response (Warner 1965), and losses that allow for it."""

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
from nvdp_jax._tasks import Classes, Loss, Task

_MOST_BINS = 64
_CERTAIN = 100.0  # above this epsilon, a wrong answer is too unlikely to change a float32 loss


@dataclasses.dataclass(frozen=True)
class LabelNoise:
    """Gives a label's own answer e^epsilon times as often as each other one: pure epsilon-local DP.

    The answers are the task's classes, or equal bins over its range of scores. Both come from the model,
    never from the rows being released.
    """

    task: Task
    epsilon: float

    def __post_init__(self) -> None:
        checks.positive("the label epsilon", self.epsilon)

    @property
    def answers(self) -> int:
        """How many different answers there are."""
        if isinstance(self.task, Classes):
            return self.task.outputs
        # The error from binning falls as 1 / bins^2, and that from wrong answers grows as bins / e^epsilon.
        return max(2, round(math.exp(min(self.epsilon / 3, math.log(_MOST_BINS)))))

    @property
    def _log_redraw(self) -> float:
        """The log of the chance that an answer is drawn uniformly, in place of the true one."""
        return math.log(self.answers) - float(np.logaddexp(self.epsilon, math.log(self.answers - 1)))

    def draw(self, labels: Sequence[Any], *, insecure_seed: int | None) -> np.ndarray:
        """Each row's answer. A missing or unknown label draws uniformly. Scores are clipped to the range."""
        task, random = self.task, HostRandom(insecure_seed)
        if isinstance(task, Classes):
            place = {label: index for index, label in enumerate(task.labels)}
            true = np.array([place.get(label, -1) for label in labels])
        else:
            edges = np.linspace(task.low, task.high, self.answers + 1)[1:-1]
            true = np.array([-1 if score is None else np.searchsorted(edges, score) for score in labels])
        uniform = (random.uniform(true.shape) * self.answers).astype(int)
        redrawn = random.log_uniform(true.shape) < self._log_redraw
        return np.where(redrawn | (true < 0), uniform, true).astype(np.int32)

    def cost(self, rows: int) -> costs.Cost:
        return costs.Cost(epsilon=float(self.epsilon)).times(rows)

    def added_to(self, record: PrivacyRecord, rows: int = 1) -> PrivacyRecord:
        """The guarantee of the vectors and the answers together, for a record of up to `rows` rows."""
        total = costs.add_up(record.epsilon, self.cost(rows).epsilon)
        mechanism = {**record.mechanism, "label_epsilon": self.epsilon}
        return dataclasses.replace(record, epsilon=total, mechanism=mechanism)

    def objective(self, answers: np.ndarray) -> tuple[Loss, np.ndarray]:
        """A loss and its targets for noisy answers, whose expected minimum is that of the true labels."""
        task = self.task
        if isinstance(task, Classes):
            # An answer's log likelihood, up to a constant: 0 under its own class and -epsilon under another.
            other_classes = np.eye(self.answers, dtype=np.float32)[answers] - 1
            return _answer_loss, np.float32(min(self.epsilon, _CERTAIN)) * other_classes
        # Uniform answers pull the mean towards the middle. Dividing by the chance of a true one undoes that.
        truthful = -math.expm1(self._log_redraw)
        offsets = (answers + 0.5) / self.answers - 0.5
        middle, span = (task.low + task.high) / 2, task.high - task.low
        return task.loss, task.goals(middle + span * offsets / truthful)


def _answer_loss(logits: jax.Array, log_likelihoods: jax.Array) -> jax.Array:
    """Minus the log chance of the answer seen, given its likelihood under each true class."""
    return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + log_likelihoods, axis=-1)
