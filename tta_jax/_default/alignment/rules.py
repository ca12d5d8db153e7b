"""The rules that take aligning steps: alone, or in place of class balancing's entropy steps."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import optax

from dp_jax._shared import clip_and_sum
from tta_jax._core import parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._core.per_example_rule import PerExampleRule
from tta_jax._default import class_offsets, conditions
from tta_jax._default.alignment.steps import AligningSteps, StepsState
from tta_jax._default.balancing_rule import BalancingRule, Parts
from tta_jax._default.parts_rule import Precision


@dataclasses.dataclass(frozen=True, kw_only=True)
class AligningRule(PerExampleRule):
    """For a model with many classes, a short stream, or noise too large to share the clip norm."""

    steps: AligningSteps
    without_batch_norm: PerExampleRule | None  # if set, it takes over unless the network has batch norm

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, PyTree]:
        if self.without_batch_norm and not parameters.has_batch_norm(params):
            warnings.warn(f"reference has no effect, because {conditions.NEEDS_BATCH_NORM}", stacklevel=3)
            return self.without_batch_norm.start(params)
        adapted = self.select(params)
        return adapted, self.steps.start(params, adapted), None

    def _stand_in(self, state: AdapterState) -> PerExampleRule | None:
        return None if isinstance(state.optimizer, StepsState) else self.without_batch_norm

    def zeros(self, adapted: Adapted) -> Adapted:
        return optax.tree.zeros_like(adapted)

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Adapted, jax.Array]:
        if other := self._stand_in(state):
            return other.contribution(model, state, example, key)
        return self.steps.gradient(model, state, example, self.privacy.clip_norm)

    def clip_and_sum(self, model: PerExampleModel, contributions: Adapted, keep: jax.Array) -> Adapted:
        return clip_and_sum(contributions, self.privacy.clip_norm, keep)

    def update(self, model: PerExampleModel, state: AdapterState, mean: Adapted) -> AdapterState:
        if other := self._stand_in(state):
            return other.update(model, state, mean)
        if state.window:  # a large batch overfills it, and a longer step would be unstable
            mean = optax.tree.scale(jnp.minimum(1, self.privacy.batch_size / state.window.filled), mean)
        return self.steps.descend(model, state, mean, self.privacy, self.privacy.clip_norm)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AligningBalancingRule(BalancingRule):
    """Alignment compares an image with its predicted class, so it cannot undo a bias towards some classes."""

    steps: AligningSteps

    def budget(self, model: PerExampleModel) -> Parts:
        if not parameters.head_bias(model.params, self.classes):
            return Parts(gradient=1.0, excess=0.0, evidence=0.0)
        return Parts(gradient=0.5, excess=0.25, evidence=0.25)

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, class_offsets.Balance]:
        adapted, _, balance = super().start(params)
        bias = parameters.head_bias(params, self.classes)
        moving = {name: value for name, value in adapted.items() if name not in bias}
        return adapted, self.steps.start(params, moving), balance

    def gradient(
        self, model: PerExampleModel, state: AdapterState, example: PyTree
    ) -> tuple[Adapted, jax.Array]:
        return self.steps.gradient(model, state, example, self.norms(model).gradient)

    def descend(
        self, model: PerExampleModel, state: AdapterState, gradient: Adapted, precision: Precision
    ) -> AdapterState:
        gradient = optax.tree.scale(precision.weight, gradient)
        return self.steps.descend(model, state, gradient, self.privacy, self.norms(model).gradient)
