"""The default for a model with few classes: even out its predictions, and sharpen them within a bound."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tta_jax._core import class_scores, parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import class_offsets, entropy_steps, two_classes
from tta_jax._default.parts_rule import PartsRule, Precision


class Parts(NamedTuple):
    """What one example gives. `class_offsets.statistics` explains the last two."""

    gradient: PyTree
    excess: Any
    evidence: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class BalancingRule(PartsRule):
    classes: int
    balanced: bool

    @property
    def _is_screen(self) -> bool:
        """Whether there are two classes, of which one may be rare."""
        return self.classes == 2 and not self.balanced

    def budget(self, model: PerExampleModel) -> Parts:
        if not parameters.head_bias(model.params, self.classes):  # there is nowhere to apply class offsets
            excess = 0.5 if self._is_screen else 0.0
            return Parts(gradient=1 - excess, excess=excess, evidence=0.0)
        if self.balanced:  # even classes were declared, so they need no evidence
            return Parts(gradient=0.3, excess=0.7, evidence=0.0)
        return Parts(gradient=0.2, excess=0.4, evidence=0.4)

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, class_offsets.Balance]:
        if not (bias := parameters.head_bias(params, self.classes)) and self.balanced:
            warnings.warn(
                f"balanced=True has no effect: no single dense layer has a bias for {self.classes} classes",
                stacklevel=3,
            )
        return self.select(params) | bias, optax.EmptyState(), class_offsets.start(self.classes)

    def zeros(self, adapted: Adapted) -> Parts:
        evidence = None if self.balanced else jnp.zeros((), jnp.float32)
        return Parts(optax.tree.zeros_like(adapted), jnp.zeros(self.classes, jnp.float32), evidence)

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Parts, jax.Array]:
        balance, norms = state.memory, self.norms(model)
        gradient, logits = self.gradient(model, state, example)
        full = class_scores.class_logits(logits)
        excess, evidence = class_offsets.statistics(balance, full - balance.applied)
        parts = Parts(gradient, excess * norms.excess, None if self.balanced else evidence * norms.evidence)
        return parts, logits

    def gradient(
        self, model: PerExampleModel, state: AdapterState, example: PyTree
    ) -> tuple[Adapted, jax.Array]:
        """The part of an example's contribution that moves the normalisation layers, and its logits."""
        # The trial offsets give a boundary that splits a screen's examples evenly, whatever their classes.
        offsets = state.memory.trial - state.memory.applied if self._is_screen else 0.0
        return entropy_steps.gradient(
            model, state, example, self.classes, self.norms(model).gradient, offsets
        )

    def descend(
        self, model: PerExampleModel, state: AdapterState, gradient: Adapted, precision: Precision
    ) -> AdapterState:
        """The state after a step against the noisy mean of `gradient`."""
        # With the classes declared even, the histogram prevents collapse, so the parameters may go further.
        radii = 2 if self.balanced and parameters.head_bias(model.params, self.classes) else 1
        norm = self.norms(model).gradient
        return state.replace(
            adapted=entropy_steps.step(model, state, self.classes, gradient, norm, precision, radii)
        )

    def update(self, model: PerExampleModel, state: AdapterState, mean: Parts) -> AdapterState:
        bias, norms = parameters.head_bias(model.params, self.classes), self.norms(model)
        balance, (mean, precision) = state.memory, self.over_filled_slots(state, mean)
        if bias:
            balance = class_offsets.step(balance, mean.excess / norms.excess, precision.weight)
            sampling = jax.lax.rsqrt(jnp.float32(self.classes * precision.slots))
            deviation = jnp.hypot(precision.noise / norms.excess, sampling) * jnp.sqrt(precision.weight)
            balance = class_offsets.apply_shrunk(balance, deviation)
        if norms.evidence:
            balance = class_offsets.keep_if_safe(
                balance, mean.evidence / norms.evidence, precision.noise / norms.evidence, precision.weight
            )

        gradient = mean.gradient
        if self._is_screen:
            evenness = two_classes.evenness(mean.excess / norms.excess, precision.noise / norms.excess)
            gradient = optax.tree.scale(evenness, gradient)
        moved = self.descend(model, state, gradient, precision)
        biases = {
            name: source + (balance.applied if source.size > 1 else jnp.diff(balance.applied))
            for name, source in bias.items()
        }
        return optax.tree.cast_like(moved.replace(adapted=moved.adapted | biases, memory=balance), state)
