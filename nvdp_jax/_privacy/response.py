"""The "response" mechanism: randomised response (Warner 1965) on the class that the sender predicts.

Either the true answer is kept, or it is drawn again uniformly, whatever it was. The chance of that is set so
that no answer is more than exp(epsilon) times as likely under one input as under another.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import checks
from accounting._shared import costs
from dp_jax._shared import HostRandom
from nvdp_jax._privacy.limits import PureLimits, Sampler, means
from nvdp_jax._privacy.posteriors import Posterior, Sample
from nvdp_jax._tasks import spans


def log_redraw_chance(answers: int, epsilon: float) -> float:
    """The log of the chance that an answer is drawn uniformly, in place of the true one."""
    return math.log(answers) - float(np.logaddexp(epsilon, math.log(answers - 1)))


def respond(random: HostRandom, true: np.ndarray, answers: Sequence[int], epsilon: float) -> np.ndarray:
    """Randomises each row of `true[N, T]` as one answer among all the combinations of its columns.

    Column t has `answers[t]` values. Where `true` is negative, the answer is uniform.
    """
    uniform = (random.uniform(true.shape) * np.asarray(answers)).astype(int)
    redrawn = random.log_uniform((len(true), 1)) < log_redraw_chance(math.prod(answers), epsilon)
    return np.where(redrawn | (true < 0), uniform, true)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Response(PureLimits):
    """Reads a row's mean as each task's logits, end to end, and releases one-hot answers in their place.

    Attributes:
        dim: The length of the released vector. What the tasks leave of it is zero.
        epsilon: The cost of all the answers together.
        classes: How many classes each task has.
    """

    classes: tuple[int, ...]

    def __post_init__(self) -> None:
        checks.store(
            self,
            slots=checks.integer("slots", self.slots),
            dim=checks.integer("dim", self.dim),
            epsilon=checks.positive("epsilon", self.epsilon),
            classes=tuple(checks.integer("a task's classes", count, least=2) for count in self.classes),
        )
        if self.slots != 1 or not 0 < sum(self.classes) <= self.dim:
            raise ValueError(
                f"randomised response releases one vector with a value for each of the {sum(self.classes)} "
                f"classes, so it cannot have slots={self.slots} and dim={self.dim}"
            )

    @property
    def columns(self) -> list[slice]:
        """Where each task lies in a vector."""
        return spans(self.classes)

    @property
    def redraw_chances(self) -> np.ndarray:
        """For each task, the chance that its answer is uniform."""
        return self._redraw_chances(jointly=self._jointly)

    def _redraw_chances(self, *, jointly: bool) -> np.ndarray:
        tasks = len(self.classes)
        if jointly:
            return np.full(tasks, math.exp(log_redraw_chance(math.prod(self.classes), self.epsilon)))
        return np.exp([log_redraw_chance(count, costs.share(self.epsilon, tasks)) for count in self.classes])

    @property
    def _jointly(self) -> bool:
        """Whether one answer for all the tasks is wrong less often than answers that split epsilon."""
        wrong_if_redrawn = 1 - 1 / np.array(self.classes)
        joint, apart = (self._redraw_chances(jointly=way) @ wrong_if_redrawn for way in (True, False))
        return bool(joint <= apart)

    @property
    def _name(self) -> str:
        return "response"

    def _release(self, random: HostRandom, posterior: Posterior) -> Sample:
        true = self._predicted(posterior)
        if self._jointly:
            return self._one_hot(respond(random, true, self.classes, self.epsilon))
        each = costs.share(self.epsilon, len(self.classes))
        answers = [respond(random, true[:, [task]], [count], each) for task, count in enumerate(self.classes)]
        return self._one_hot(np.hstack(answers))

    def _noiseless(self, posterior: Posterior) -> Sample:
        return self._one_hot(self._predicted(posterior))

    def _predicted(self, posterior: Posterior) -> np.ndarray:
        """[N, tasks]: the likeliest classes, or -1 for a row whose mean is zero or not finite."""
        logits = np.asarray(posterior.mean)[:, 0]
        usable = np.isfinite(logits).all(axis=1) & logits.any(axis=1)
        likeliest = np.stack([logits[:, columns].argmax(axis=1) for columns in self.columns], axis=1)
        return np.where(usable[:, None], likeliest, -1)

    def _one_hot(self, answers: np.ndarray) -> Sample:
        z = np.zeros((len(answers), 1, self.dim), np.float32)
        for task, (columns, count) in enumerate(zip(self.columns, self.classes, strict=True)):
            z[:, 0, columns] = answers[:, [task]] == np.arange(count)
        return Sample(jnp.asarray(z))

    def _unbiased(self, z: np.ndarray) -> np.ndarray:
        estimate = np.zeros_like(z)
        for columns, count, redraw in zip(self.columns, self.classes, self.redraw_chances, strict=True):
            estimate[..., columns] = (z[..., columns] - redraw / count) / (1 - redraw)
        return estimate

    # The best classifier is the same at every epsilon, so training reads the logits and adds no noise.

    def _clip(self, posterior: Posterior) -> Posterior:
        return posterior

    def _squash(self, posterior: Posterior) -> Posterior:
        return Posterior(posterior.mean, jnp.zeros_like(posterior.log_std))

    def _sampler(self, *, warm_up: bool = False) -> Sampler:
        return jax.tree_util.Partial(means)
