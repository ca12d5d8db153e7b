"""The default for three or more classes with declared shares: hold the predictions near them, and sharpen."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tta_jax._core import parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import entropy_steps, share_offsets
from tta_jax._default.parts_rule import PartsRule


class Parts(NamedTuple):
    gradient: PyTree
    excess: Any  # [K] 1 for the predicted class and 0 for the others, minus an even share


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharesRule(PartsRule):
    shares: np.ndarray

    def _bias(self, params: PyTree) -> Adapted:
        return parameters.head_bias(params, self.shares.size)

    def _excess_scale(self, model: PerExampleModel) -> float:
        """What gives an example's excess the whole of its clip norm."""
        return self.norms(model).excess / math.sqrt(1 - 1 / self.shares.size)

    def budget(self, model: PerExampleModel) -> Parts:
        return Parts(gradient=0.3, excess=0.7) if self._bias(model.params) else Parts(gradient=1, excess=0)

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, share_offsets.Offsets]:
        adapted = self.select(params) | self._bias(params)
        return adapted, optax.EmptyState(), share_offsets.start(self.shares.size)

    def zeros(self, adapted: Adapted) -> Parts:
        return Parts(optax.tree.zeros_like(adapted), jnp.zeros(self.shares.size, jnp.float32))

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Parts, jax.Array]:
        classes = self.shares.size
        gradient, logits = entropy_steps.gradient(model, state, example, classes, self.norms(model).gradient)
        excess = jax.nn.one_hot(logits.argmax(), classes) - 1 / classes
        excess = jnp.where(jnp.isfinite(logits.max()), excess, 0)  # `argmax` would give a NaN a class
        return Parts(gradient, excess * self._excess_scale(model)), logits

    def update(self, model: PerExampleModel, state: AdapterState, mean: Parts) -> AdapterState:
        (mean, precision), classes = self.over_filled_slots(state, mean), self.shares.size
        norm, offsets = self.norms(model).gradient, state.memory
        adapted = entropy_steps.step(model, state, classes, mean.gradient, norm, precision)
        for name, source in self._bias(model.params).items():
            scale, ends = self._excess_scale(model), share_offsets.band(self.shares)
            predicted = (mean.excess - mean.excess.mean()) / scale + 1 / classes
            offsets = share_offsets.step(offsets, ends, predicted, precision.noise / scale, precision.slots)
            adapted[name] = source + offsets.applied
        return optax.tree.cast_like(state.replace(adapted=adapted, memory=offsets), state)
