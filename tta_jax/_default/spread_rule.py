"""The default for a multi-label model, and for two classes with declared shares: widen each label's logits.

Most labels are "no" in most images, so lowering their entropy makes them "no" in all. Here each logit is
pushed away from its label's centre in the stream, and not from zero. As many go up as down, so a label's
prevalence has no say. That restores the contrast which a shift takes from the logits.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dp_jax._shared import local_copy
from tta_jax._core import class_scores, parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import label_centres, share_offsets, step_size
from tta_jax._default.parts_rule import PartsRule

GRADIENT_DRIFT = 8.0  # times bounded Tent's limit, since gradients that push both ways mostly cancel
_RADIUS = 0.04
_MAX_PUSH = 0.5  # how far an image's logits may move outwards, on average over its labels
_LEAN = 0.05  # towards "yes", since widening one label can lower another that excludes it


class Parts(NamedTuple):
    gradient: PyTree
    sides: Any  # [labels] from -1 for a logit far below its centre, to 1 for one far above
    decisions: Any  # [labels] 1 for a yes and -1 for a no; None without declared shares


class Memory(NamedTuple):
    """Everything here is computed from noisy statistics alone."""

    centres: label_centres.Centres  # of the logits without their offsets
    offsets: share_offsets.Offsets


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpreadRule(PartsRule):
    """Two classes count as one label, whose logit is the second class's lead."""

    labels: int
    prevalences: np.ndarray | None
    optimizer: optax.GradientTransformation

    def _bias(self, params: PyTree) -> Adapted:
        """The head's bias, if there are shares to steer it by."""
        return {} if self.prevalences is None else parameters.head_bias(params, max(2, self.labels))

    def budget(self, model: PerExampleModel) -> Parts:
        if self._bias(model.params):
            return Parts(gradient=0.2, sides=0.1, decisions=0.7)
        return Parts(gradient=0.7, sides=0.3, decisions=0.0)

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, Memory]:
        adapted = self.select(params) | self._bias(params)
        memory = Memory(label_centres.start(self.labels), share_offsets.start(self.labels))
        return adapted, self.optimizer.init(adapted), memory

    def zeros(self, adapted: Adapted) -> Parts:
        sides, decisions = jnp.zeros((2, self.labels), jnp.float32)
        return Parts(optax.tree.zeros_like(adapted), sides, None if self.prevalences is None else decisions)

    def _log_odds(self, logits: jax.Array) -> jax.Array:
        log_odds = jnp.diff(logits) if self.labels == 1 and len(logits) == 2 else logits
        if len(log_odds) != self.labels:
            raise ValueError(f"classes={max(2, self.labels)}, but the model has {len(logits)}")
        return log_odds

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Parts, jax.Array]:
        bias, norms = {name: state.adapted[name] for name in self._bias(model.params)}, self.norms(model)

        def loss(adapted: Adapted) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            logits = model.logits(adapted | bias, example)  # only the decisions move the head's bias
            log_odds = self._log_odds(logits) - state.memory.offsets.applied
            sides = jax.lax.stop_gradient(label_centres.sides(state.memory.centres, log_odds))
            return -jnp.vdot(sides + (_LEAN if self.labels > 1 else 0), log_odds), (sides, logits)

        gradient, (sides, logits) = jax.grad(loss, has_aux=True)(local_copy(state.adapted, example))
        # A distance between parameters means little across networks of different depths. So each image
        # estimates, to first order, how far its own logits were pushed, and pulls back if that is too far.
        pushed = optax.tree.vdot(gradient, optax.tree.sub(model.source(state.adapted), state.adapted))
        weight = jnp.clip(2 * (1 - pushed / (_MAX_PUSH * self.labels)), -1, 1)
        weight *= jnp.sqrt(jnp.mean(sides**2))  # clipping would give a logit at its centre a full say
        gradient = step_size.clipped_and_weighted(gradient, norms.gradient, weight)

        unit = 1 / math.sqrt(self.labels)
        decisions = jnp.sign(self._log_odds(logits)) * unit * norms.decisions
        parts = Parts(gradient, sides * unit * norms.sides, None if self.prevalences is None else decisions)
        return parts, logits

    def update(self, model: PerExampleModel, state: AdapterState, mean: Parts) -> AdapterState:
        bias, norms = self._bias(model.params), self.norms(model)
        (centres, offsets), (mean, precision) = state.memory, self.over_filled_slots(state, mean)

        scale = math.sqrt(self.labels) / norms.sides
        centres = label_centres.step(centres, scale * mean.sides, precision.weight)
        # Until the centres are found, most images push the same way, as they would under entropy.
        settled = label_centres.settled(scale * mean.sides, scale * precision.noise)
        state = state.descend(self.optimizer, optax.tree.scale(precision.weight * settled, mean.gradient))
        adapted = step_size.within(_RADIUS, state.adapted | bias, model.source(state.adapted))

        if bias and self.prevalences is not None:
            scale = math.sqrt(self.labels) / norms.decisions / 2
            ends, predicted = share_offsets.label_band(self.prevalences), 0.5 + scale * mean.decisions
            offsets = share_offsets.step(offsets, ends, predicted, scale * precision.noise, precision.slots)
        for name, source in bias.items():
            one_for_each = source.size == self.labels
            adapted[name] = source + (
                offsets.applied if one_for_each else class_scores.class_logits(offsets.applied)
            )
        memory = Memory(centres, offsets)
        return optax.tree.cast_like(state.replace(adapted=adapted, memory=memory), state)
