"""What the rules share in which an example gives several things, such as a gradient and a histogram.

The parts' squared norms share the one clip norm, so a single noisy sum pays for them all.
"""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dp_jax._shared import clip_and_sum
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._core.per_example_rule import PerExampleRule


class Precision(NamedTuple):
    """How well a window measures a mean. It is public, since masked slots count too."""

    slots: Any
    noise: Any  # the standard deviation of the noise in each entry of the mean
    weight: Any  # 1 for a full window. One that was finished early counts in proportion to its precision


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartsRule(PerExampleRule):
    @abc.abstractmethod
    def budget(self, model: PerExampleModel) -> PyTree:
        """A named tuple of each part's share of the squared clip norm. They add up to 1."""

    def norms(self, model: PerExampleModel) -> PyTree:
        """Each part's clip norm."""
        return jax.tree.map(lambda share: self.privacy.clip_norm * math.sqrt(share), self.budget(model))

    def clip_and_sum(self, model: PerExampleModel, contributions: PyTree, keep: jax.Array) -> PyTree:
        return contributions._make(
            clip_and_sum(part, norm, keep) if norm else jax.tree.map(lambda x: jnp.zeros_like(x[0]), part)
            for part, norm in zip(contributions, self.norms(model), strict=True)
        )

    def over_filled_slots(self, state: AdapterState, mean: PyTree) -> tuple[PyTree, Precision]:
        """The mechanism's mean, as one over the window's real length, which may be longer or shorter."""
        window, noise_multiplier = self.privacy.batch_size, self.privacy.noise_multiplier
        slots = jnp.maximum(state.window.filled, 1) if state.window else window

        def variance(slots: Any) -> Any:  # from sampling and from the noise, in squared clip norms
            return 1 / slots + (noise_multiplier / slots) ** 2

        weight = jnp.where(slots < window, variance(window) / variance(slots), 1.0)
        noise = noise_multiplier * self.privacy.clip_norm / slots
        return optax.tree.scale(window / slots, mean), Precision(slots, noise, weight)
