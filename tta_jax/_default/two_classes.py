"""When entropy steps are safe for a model with two classes, one of which may be rare.

Each example pushes the boundary away from itself, with the same force once its gradient is clipped. If most
examples are on one side, they push it through the rare class. So steps are taken only about a boundary that
splits the window about evenly.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tta_jax._core import class_scores
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default.bounded_rule import BoundedRule
from tta_jax._default.parts_rule import PartsRule

_FULL_STEPS_UP_TO, _NO_STEPS_FROM = 0.1, 0.25  # how far the larger class's share is above a half


def evenness(excess: jax.Array, deviation: Any) -> jax.Array:
    """A factor from 0 to 1 for a window's step.

    `excess` [2] is each class's noisy share minus a half, and `deviation` is that of its noise.
    """
    skew = jnp.abs(excess[1] - excess[0]) / 2 + deviation
    return jnp.clip((_NO_STEPS_FROM - skew) / (_NO_STEPS_FROM - _FULL_STEPS_UP_TO), 0, 1)


class Parts(NamedTuple):
    gradient: PyTree
    excess: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvenBoundedRule(PartsRule):
    """Bounded Tent, whose steps are scaled by `evenness`. Its state is that of `tent`."""

    tent: BoundedRule

    def budget(self, model: PerExampleModel) -> Parts:
        return Parts(gradient=0.5, excess=0.5)

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, PyTree]:
        return self.tent.start(params)

    def zeros(self, adapted: Adapted) -> Parts:
        return Parts(self.tent.zeros(adapted), jnp.zeros(2, jnp.float32))

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Parts, jax.Array]:
        gradient, logits = self.tent.contribution(model, state, example, key)
        if len(probabilities := class_scores.probabilities(logits)) != 2:
            raise ValueError(f"classes=2, but the model has {len(probabilities)}")
        norms = self.norms(model)
        # A weight that `tent` has put on the clipped gradient must hold within this part's smaller norm.
        gradient = optax.tree.scale(norms.gradient / self.privacy.clip_norm, gradient)
        return Parts(gradient, (probabilities - 0.5) * norms.excess), logits

    def update(self, model: PerExampleModel, state: AdapterState, mean: Parts) -> AdapterState:
        norm, (measured, precision) = self.norms(model).excess, self.over_filled_slots(state, mean)
        factor = evenness(measured.excess / norm, precision.noise / norm)
        return self.tent.update(model, state, optax.tree.scale(factor, mean.gradient))
