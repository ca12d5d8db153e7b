"""Private feature re-centring (after arXiv 2510.05635): subtracts the stream's noisy mean.

A linear head carries the features' mean to the logits' mean, so the mean is taken there, for any model.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

import dp_jax
from dp_jax._gradients import clipping
from tta_jax._core.adapter import AdapterState
from tta_jax._core.per_example_model import PerExampleModel


@dataclasses.dataclass(frozen=True)
class RecentringRule:
    privacy: dp_jax.Gaussian
    classes: int
    spread: Any  # the root mean square at which an example's centred logits are clipped

    def start(self, params: Any) -> tuple[Any, optax.OptState, Any]:
        return (
            {},
            optax.EmptyState(),
            {"offset": self.zeros({}), "sum": self.zeros({}), "updates": jnp.zeros(())},
        )

    def zeros(self, adapted: Any) -> jax.Array:
        return jnp.zeros(self.classes)

    def gather(
        self, model: PerExampleModel, state: AdapterState, inputs: Any, mask: jax.Array
    ) -> tuple[Any, ...]:
        logits = jax.lax.map(lambda example: model.logits({}, example), inputs, batch_size=8)
        unit = (logits - logits.mean(axis=1, keepdims=True)) / (self.spread * math.sqrt(self.classes))
        total = clipping.clip_and_sum(unit * self.privacy.clip_norm, self.privacy.clip_norm, mask)
        return total, state.memory, logits - state.memory["offset"]

    def update(self, model: PerExampleModel, state: AdapterState, mean: jax.Array) -> AdapterState:
        total = state.memory["sum"] + mean * math.sqrt(self.classes) / self.privacy.clip_norm
        updates, size = state.memory["updates"] + 1, self.privacy.batch_size
        # The mean is shrunk as in James and Stein's estimator, by its noise and its sampling error.
        error = (self.classes * self.privacy.noise_multiplier**2 / size + 1) / (size * updates)
        trust = 1 - error / jnp.maximum(jnp.mean((total / updates) ** 2), error)
        return state.replace(
            memory={"offset": self.spread * trust * total / updates, "sum": total, "updates": updates}
        )
